"""Storing new jobs."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import asyncpg
from msgspec import Raw, Struct
from msgspec.structs import astuple

from app.protocol import ClaimedJob
from app.queue.attempts import Claim
from app.queue.database import Connection, Database

FileGone = asyncpg.ForeignKeyViolationError  # The only foreign key is from inputs to files.


class JobRow(Struct, gc=False):
    """A checked job with its defaults filled in. In the order of towline.enqueue's arguments."""

    type: str
    queue: str
    priority: int
    max_attempts: int
    timeout_s: float
    group: str | None
    key: str | None
    meta: str | None
    delay_s: float | None
    run_at: datetime | None
    files: str | None
    name: str | None
    payload: str


class Stored(NamedTuple):
    ids: list[int]
    duplicates: list[int]  # Positions, from 0, of the jobs whose key was taken.
    any_delayed: bool = False


async def enqueue(db: Database, jobs: Sequence[JobRow]) -> Stored:
    """One commit."""
    columns = list(zip(*map(astuple, jobs), strict=True))
    # Most columns hold one value throughout, and asyncpg is slow to encode an array's elements.
    always = [one[:1] if one.count(one[0]) == len(one) else one for one in columns[:5]]
    optional = [one if any(one) else None for one in columns[5:12]]
    row = await db.inserts.fetchrow(
        "SELECT * FROM towline.enqueue($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
        *always,
        *optional,
        columns[12],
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
    )
    INSERT INTO towline.running
    SELECT id, $10, $11, $12, now(), now() + make_interval(secs => $5 + $14), 1, $13 FROM job
    RETURNING job_id
"""


async def hand_off(connection: Connection, job: JobRow, claim: Claim) -> ClaimedJob | None:
    """Stores a job, due and without files, as claimed. Does nothing if it is paused or a repeat."""
    job_id = await connection.fetchval(
        _HAND_OFF, *astuple(job)[:8], job.payload, *claim.holder, job.name
    )
    if job_id is None:
        return None
    return ClaimedJob(
        job_id, claim.token, job.type, 1, job.timeout_s, job.queue, job.group, Raw(job.payload)
    )
