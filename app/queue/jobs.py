"""Looking at jobs, cancelling them and retrying them."""

from collections.abc import Collection, Iterable
from typing import Any

import asyncpg
import msgspec
from msgspec import Raw

from app.queue.database import Database
from app.wire import Child, Job, JobSummary, Progress, Status

LARGEST_ID = 2**63 - 1
MOST_CHILDREN_SHOWN = 100
_SUMMARY = """
    id, type, queue, group_name AS "group", priority, key, name, status, attempts, max_attempts,
    timeout_s AS timeout, created_at, due_at AS run_at, started_at, finished_at, worker, error,
    NULL AS waiting_for, progress
"""
_MATCHES = """
    ($1::text IS NULL OR type = $1) AND ($2::text IS NULL OR queue = $2)
    AND ($3::text IS NULL OR group_name = $3) AND ($6::text IS NULL OR name = $6)
"""
# The stretches of ids that may hold a match, newest first: the blocks that the chore has not
# counted yet, and then those in which it found one, or in which a status has changed since.
_STRETCHES = """
    SELECT greatest(block << 11, counted_to + 1) AS low,
           least((block << 11) + 2047, $4 - 1) AS high
    FROM (SELECT counted_to FROM towline.block_progress LIMIT 1) progress, generate_series(
        (SELECT min(id) FROM towline.jobs WHERE id > counted_to) >> 11,
        least((SELECT max(id) FROM towline.jobs), $4::bigint - 1) >> 11) block
    UNION ALL
    SELECT min(first_id), least(max(last_id), $4 - 1) FROM towline.blocks
    WHERE ($1::text IS NULL OR type = $1) AND ($2::text IS NULL OR queue = $2) AND first_id < $4
      AND ({status} OR block IN (SELECT block FROM towline.changed_blocks))
    GROUP BY block
    ORDER BY high DESC
"""
_IN_STRETCHES = f"""
    SELECT id FROM ({_STRETCHES}) stretches, LATERAL (
        SELECT id FROM towline.jobs WHERE {_MATCHES} AND {{ids}} ORDER BY id DESC LIMIT $5) found
    ORDER BY high DESC LIMIT $5
"""
_ALL = "id BETWEEN low AND high"
_ENDED = "SELECT job_id FROM towline.finished WHERE job_id BETWEEN low AND high"
_NEWEST_IDS: dict[Status | None, str] = {
    None: _IN_STRETCHES.format(status="true", ids=_ALL),
    "queued": _IN_STRETCHES.format(
        status="status IS NULL",
        ids=f"{_ALL} AND id NOT IN ({_ENDED}) AND id NOT IN (SELECT job_id FROM towline.running)",
    ),
    "running": f"""
        SELECT id FROM towline.jobs
        WHERE {_MATCHES} AND id = ANY (ARRAY(SELECT job_id FROM towline.running WHERE job_id < $4))
        ORDER BY id DESC LIMIT $5
    """,
    # IS TRUE keeps this a hash of the stretch, made only if one of its jobs matches.
    "done": _IN_STRETCHES.format(
        status="status = 'done'", ids=f"{_ALL} AND (id IN ({_ENDED} AND status = 'done')) IS TRUE"
    ),
    # A join, so that for a small group or a name Postgres can merge two indexes.
    "failed": _IN_STRETCHES.format(
        status="status = 'failed'", ids=f"{_ALL} AND id IN ({_ENDED} AND status = 'failed')"
    ),
    "cancelled": _IN_STRETCHES.format(
        status="status = 'cancelled'", ids=f"{_ALL} AND id IN ({_ENDED} AND status = 'cancelled')"
    ),
}


async def get(db: Database, job_id: int) -> Job | None:
    row = await db.functions.fetchrow(
        """
        SELECT facts, meta, payload, result, (
            SELECT json_agg(child) FROM (SELECT id, type, status FROM towline.jobs_by_id(ARRAY(
                SELECT job_id FROM towline.links WHERE parent_id = $1 ORDER BY job_id LIMIT $2))
            ) child)
        FROM towline.describe(ARRAY[$1::bigint])
        """,
        job_id,
        MOST_CHILDREN_SHOWN,
    )
    if row is None:
        return None
    facts, meta, payload, result, children = row
    empty = dict.fromkeys(["meta", "payload", "result"])
    job = msgspec.convert(msgspec.json.decode(facts) | empty, Job)
    job.meta, job.payload, job.result = Raw(meta or "null"), Raw(payload), Raw(result or "null")
    job.children = msgspec.json.decode(children or "[]", type=list[Child])
    return job


async def latest_step(db: Database, job_id: int) -> asyncpg.Record | None:
    """The `id`, `type` and `status` of the job that its chain has come to, or else its own."""
    query = "SELECT id, type, status FROM towline.jobs_by_id(ARRAY[towline.latest_step($1)])"
    return await db.functions.fetchrow(query, job_id)


async def why_put_off(db: Database, job_ids: Collection[int]) -> dict[int, str]:
    """For each delayed job: "stopping" while a cancelled run may go on, or its last outcome."""
    rows = await db.queries.fetch(
        """
        SELECT id, coalesce(
            (SELECT 'stopping' FROM towline.stopping WHERE job_id = id AND until > now()),
            (SELECT outcome::text FROM towline.past_attempts WHERE job_id = id
             ORDER BY finished_at DESC LIMIT 1))
        FROM unnest($1::bigint[]) id
        """,
        job_ids,
    )
    return {row[0]: row[1] for row in rows}


def _summary(columns: Iterable[Any]) -> JobSummary:
    *plain, progress = columns
    plain.append(progress and msgspec.json.decode(progress, type=Progress))
    return JobSummary(*plain)


async def summaries(db: Database, job_ids: Collection[int]) -> list[JobSummary]:
    rows = await db.functions.fetch(f"SELECT {_SUMMARY} FROM towline.jobs_by_id($1)", job_ids)
    return [_summary(row) for row in rows]


async def newest(
    db: Database,
    *,
    status: Status | None,
    type: str | None,
    queue: str | None,
    group: str | None,
    name: str | None,
    before_id: int,
    limit: int,
) -> list[JobSummary]:
    rows = await db.scans.fetch(
        f"SELECT {_SUMMARY} FROM towline.jobs_by_id(ARRAY({_NEWEST_IDS[status]}))",
        type,
        queue,
        group,
        before_id,
        limit,
        name,
    )
    return [_summary(row) for row in rows]


async def statuses(db: Database, job_ids: Collection[int]) -> dict[int, Status]:
    rows = await db.functions.fetch("SELECT id, status FROM towline.jobs_by_id($1)", job_ids)
    return {job_id: status for job_id, status in rows}  # noqa: C416


async def cancel(db: Database, job_id: int) -> asyncpg.Record:
    """The job's `status` afterwards, and the `instance` of the worker that has to stop it."""
    row = await db.functions.fetchrow("SELECT * FROM towline.cancel($1, NULL)", job_id)
    assert row
    return row


async def retry(db: Database, job_id: int, *, even_if_done: bool = False) -> list[str] | None:
    """The types that are now ready, or None if the job cannot be retried."""
    query = "SELECT towline.retry($1, $2)"
    types: list[str] | None = await db.functions.fetchval(query, job_id, even_if_done)
    return types


async def counts(db: Database) -> dict[Status, int]:
    row = await db.scans.fetchrow(
        """
        SELECT (SELECT count(*) FROM towline.ready) + (SELECT count(*) FROM towline.scheduled)
                   AS queued,
               (SELECT count(*) FROM towline.running) AS running,
               sum(jobs) FILTER (WHERE status = 'done') AS done,
               sum(jobs) FILTER (WHERE status = 'failed') AS failed,
               sum(jobs) FILTER (WHERE status = 'cancelled') AS cancelled
        FROM towline.tallies
        """
    )
    assert row
    return {status: int(row[status] or 0) for status in _NEWEST_IDS if status}
