"""Storing new jobs."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import asyncpg
import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple

from app.protocol import ClaimedJob
from app.queue.attempts import Claim
from app.queue.database import Connection, Database

FileGone = asyncpg.ForeignKeyViolationError  # The only foreign key is from inputs to files.


class StepRow(Struct):
    """A checked step of a chain, as towline.follow reads it. It is stored, so fields must stay."""

    type: str
    queue: str | None
    max_attempts: int
    timeout_s: float
    payload: str
    takes_result: bool  # Then the payload is cut off at the place for the result.
    takes: dict[str, str]  # For an input, the name of a file of the step before.
    takes_outputs: bool  # All of them, under their own names.
    files: str | None = None


class Link(Struct, omit_defaults=True):
    """A row of towline.links."""

    notify: str | None = None
    steps: list[StepRow] | None = None
    parent_id: int | None = None


class JobRow(Struct, gc=False):
    """A checked job with its defaults filled in. In the order of towline.store_jobs's arguments."""

    type: str
    queue: str
    priority: int
    max_attempts: int
    timeout_s: float
    group: str | None = None
    key: str | None = None
    meta: str | None = None
    delay_s: float | None = None
    run_at: datetime | None = None
    files: str | None = None
    name: str | None = None
    link: Link | None = None
    payload: str = "{}"


class Stored(NamedTuple):
    ids: list[int]
    duplicates: list[int]  # Positions, from 0, of the jobs whose key was taken.
    any_delayed: bool = False


_STORE = f"SELECT * FROM towline.store_jobs({', '.join(f'${n}' for n in range(1, 16))})"
_STORE_WITH_RECEIPTS = f"""
    WITH stored AS MATERIALIZED ({_STORE}), noted AS (
        INSERT INTO towline.receipts (duplicate, key, ids)
        SELECT coalesce(low = ANY (duplicates), false), key, ids[low:high]
        FROM stored, unnest($16::text[], $17::integer[], $18::integer[]) posts (key, low, high)
    )
    SELECT * FROM stored
"""
Post = tuple[str, int, int]  # A receipt's key, and the positions from 1 of its first and last jobs.


async def enqueue(
    db: Database,
    jobs: Sequence[JobRow],
    transaction: Connection | None = None,
    posts: Sequence[Post] = (),
) -> Stored:
    """One commit. Only within a transaction does it wait for a key that another holds."""
    columns = list(zip(*map(astuple, jobs), strict=True))
    # Most columns hold one value throughout, and asyncpg is slow to encode an array's elements.
    always = [one[:1] if one.count(one[0]) == len(one) else one for one in columns[:5]]
    optional = [one if any(one) else None for one in columns[5:12]]
    links = None
    if any(columns[12]):
        links = [link and msgspec.json.encode(link).decode() for link in columns[12]]
    row = await (transaction or db.inserts).fetchrow(
        _STORE_WITH_RECEIPTS if posts else _STORE,
        *always,
        *optional,
        links,
        columns[13],
        transaction is not None,
        *zip(*posts, strict=True),
    )
    assert row
    return Stored(row["ids"], [i - 1 for i in row["duplicates"] or ()], any(optional[3:5]))


async def key_is_taken(db: Database, job: JobRow) -> bool:
    query = "SELECT true FROM towline.jobs WHERE type = $1 AND key = $2"
    return bool(await db.queries.fetchval(query, job.type, job.key))


# A plain statement, not a function: on an idle system each step runs from a cold cache.
_HAND_OFF = """
    WITH job AS (
        INSERT INTO towline.jobs (
            type, queue, priority, max_attempts, timeout_s, group_name, key, meta, payload, name)
        SELECT $1::text, $2::text, $3, $4, $5::float8, $6::text, $7, $8, $9, $15
        WHERE NOT EXISTS (
            SELECT FROM towline.pauses
            WHERE name = CASE scope WHEN 'type' THEN $1 WHEN 'queue' THEN $2 ELSE $6 END)
          AND set_config('lock_timeout', '20ms', true) <> ''
        ON CONFLICT (type, key) WHERE key IS NOT NULL DO NOTHING
        RETURNING id
    ), noted AS (
        INSERT INTO towline.receipts (key, ids) SELECT $16, ARRAY[id] FROM job WHERE $16::text <> ''
    )
    INSERT INTO towline.running
    SELECT id, $10, $11, $12, now(), now() + make_interval(secs => $5 + $14), 1, $13 FROM job
    RETURNING job_id
"""


async def hand_off(
    connection: Connection, job: JobRow, claim: Claim, receipt_key: str | None = None
) -> ClaimedJob | None:
    """Stores a plain job that is due as claimed. Does nothing if it is paused or a repeat."""
    job_id = await connection.fetchval(
        _HAND_OFF, *astuple(job)[:8], job.payload, *claim.holder, job.name, receipt_key
    )
    if job_id is None:
        return None
    return ClaimedJob(
        job_id, claim.token, job.type, 1, job.timeout_s, job.queue, job.group, Raw(job.payload)
    )
