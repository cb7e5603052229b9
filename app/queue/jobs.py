"""Looking at jobs, cancelling them and retrying them."""

from collections.abc import Collection, Iterable
from typing import Any

import asyncpg
import msgspec
from msgspec import Raw

from app.queue.attempts import decode_files
from app.queue.database import Database
from app.wire import File, Job, JobSummary, PastAttempt, Progress, Status

_SUMMARY = """
    id, type, queue, group_name AS "group", priority, key, name, status, attempts, max_attempts,
    timeout_s AS timeout, created_at, due_at AS run_at, started_at, finished_at, worker, error,
    NULL AS waiting_for, progress
"""
_MATCHES = """
    ($1::text IS NULL OR type = $1) AND ($2::text IS NULL OR queue = $2)
    AND ($3::text IS NULL OR group_name = $3) AND ($6::text IS NULL OR name = $6)
"""
_IN_TABLE = f"""
    SELECT job_id FROM towline.{{}} JOIN towline.jobs ON id = job_id
    WHERE {_MATCHES} AND job_id < $4 {{}} ORDER BY job_id DESC LIMIT $5
"""
_NEWEST_IDS: dict[Status | None, str] = {
    None: f"SELECT id FROM towline.jobs WHERE {_MATCHES} AND id < $4 ORDER BY id DESC LIMIT $5",
    "queued": f"""
        ({_IN_TABLE.format("scheduled", "")})
        UNION ALL
        (SELECT job_id FROM towline.ready
         WHERE ($1 IS NULL OR type = $1) AND ($2 IS NULL OR queue = $2)
           AND ($3 IS NULL OR seat = towline.seat($3)) AND job_id < $4
           AND ($6 IS NULL OR (SELECT name FROM towline.jobs WHERE id = job_id) = $6)
         ORDER BY job_id DESC LIMIT $5)
        ORDER BY job_id DESC LIMIT $5
    """,
    "running": _IN_TABLE.format("running", ""),
    "done": _IN_TABLE.format("finished", "AND status = 'done'"),
    "failed": _IN_TABLE.format("finished", "AND status = 'failed'"),
    "cancelled": _IN_TABLE.format("finished", "AND status = 'cancelled'"),
}


async def get(db: Database, job_id: int) -> Job | None:
    row = await db.functions.fetchrow(
        f"""
        SELECT {_SUMMARY}, meta, payload, result, towline.history(id), towline.outputs(id), files
        FROM towline.jobs_by_id(ARRAY[$1::bigint])
        """,
        job_id,
    )
    if row is None:
        return None
    *summary, meta, payload, result, history, outputs, files = row
    given = decode_files(files or "{}")
    return Job(
        **msgspec.structs.asdict(_summary(summary)),
        meta=Raw(meta or "null"),
        payload=Raw(payload),
        result=Raw(result or "null"),
        history=msgspec.json.decode(history, type=list[PastAttempt]),
        files=msgspec.json.decode(outputs, type=dict[str, File]),
        inputs=given.inputs,
        save_to=given.save_to,
    )


def _summary(columns: Iterable[Any]) -> JobSummary:
    *plain, progress = columns
    plain.append(progress and msgspec.json.decode(progress, type=Progress))
    return JobSummary(*plain)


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


async def retry(db: Database, job_id: int) -> list[str] | None:
    """The types that are now ready, or None if the job cannot be retried."""
    types: list[str] | None = await db.functions.fetchval("SELECT towline.retry($1)", job_id)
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
