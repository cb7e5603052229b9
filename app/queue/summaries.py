"""Summaries of the history: how many jobs each type and queue has, and what ended when."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from app.queue.database import Database
from app.wire import DELIVERY_PREFIX, JobSummary, Status

STEPS_S = (60, 30 * 60, 3 * 3600)
KEPT_STEPS = 60
_FRESH_BLOCKS = 8  # A reader counts this many changed blocks itself, and as many new ones.
_LANES_SEEN = 200  # For each type and queue.


async def fold_finished(db: Database, max_rows: int, max_looks: int) -> tuple[int, int]:
    """How many rows of newly_finished it took, and how many jobs they had."""
    query = "SELECT * FROM towline.fold_finished($1, $2, $3, $4)"
    row = await db.scans.fetchrow(query, max_rows, max_looks, STEPS_S, KEPT_STEPS)
    assert row
    return row[0], row[1]


async def count_blocks(db: Database, max_blocks: int) -> tuple[int, int]:
    """How many blocks it counted, and how many ids have been taken since the last time."""
    row = await db.scans.fetchrow("SELECT * FROM towline.count_blocks($1)", max_blocks)
    assert row
    return row[0], row[1]


class Count(NamedTuple):
    type: str
    queue: str
    status: Status
    jobs: int


class Census(NamedTuple):
    counts: list[Count]
    behind: bool  # Jobs have come or ended faster than they could be counted.


async def census(db: Database) -> Census:
    row = await db.scans.fetchrow(
        """
        WITH progress AS (
            SELECT (SELECT min(id) FROM towline.jobs WHERE id > counted_to) >> 11 AS next
            FROM towline.block_progress LIMIT 1
        ), changed AS MATERIALIZED (
            SELECT block FROM towline.changed_blocks
        ), fresh AS MATERIALIZED (
            (SELECT block FROM changed ORDER BY block DESC LIMIT $1::integer)
            UNION SELECT generate_series(next, next + $1 - 1) FROM progress
        ), counted AS (
            SELECT type, queue, status, sum(jobs) AS jobs FROM towline.blocks
            WHERE block <> ALL (ARRAY(SELECT block FROM fresh)) GROUP BY 1, 2, 3
            UNION ALL SELECT type, queue, status, jobs
            FROM fresh, towline.count_block(fresh.block, 9223372036854775807)
        ), held AS (
            SELECT type, queue, count(*) AS jobs FROM towline.running,
                LATERAL (SELECT type, queue FROM towline.jobs WHERE id = job_id LIMIT 1) j
            GROUP BY 1, 2
        )
        SELECT ARRAY(
            SELECT (type, queue, status, sum(jobs)::bigint) FROM (
                SELECT type, queue, coalesce(status::text, 'queued') AS status, jobs FROM counted
                UNION ALL SELECT type, queue, 'queued', -jobs FROM held
                UNION ALL SELECT type, queue, 'running', jobs FROM held) parts
            GROUP BY type, queue, status HAVING sum(jobs) > 0),
            (SELECT count(*) FROM changed) > $1 OR coalesce(
                (SELECT max(id) >> 11 FROM towline.jobs) >= (SELECT next + $1 FROM progress), false)
        """,
        _FRESH_BLOCKS,
    )
    assert row
    return Census([Count(*count) for count in row[0]], row[1])


class Front(NamedTuple):
    """The job that has waited longest, among the first in their lanes of one type and queue.

    Paused groups have a front of their own, so that they hide no other wait.
    """

    type: str
    queue: str
    job_id: int
    since: datetime


async def fronts(db: Database, pairs: Collection[tuple[str, str]]) -> list[Front]:
    rows = await db.scans.fetch(
        """
        WITH RECURSIVE walk AS (
            SELECT type COLLATE "C", queue COLLATE "C", -1::smallint AS priority, 0::bigint AS seat,
                   NULL::bigint AS job_id, 0 AS lanes
            FROM unnest($1::text[], $2::text[]) pair (type, queue)
            UNION ALL
            SELECT next.*, lanes + 1 FROM walk w, LATERAL (
                SELECT type, queue, priority, seat, job_id FROM towline.ready
                WHERE (type, queue, priority, seat, job_id)
                    > (w.type, w.queue, w.priority, w.seat + 1, 0)
                ORDER BY type, queue, priority, seat, job_id LIMIT 1) next
            WHERE lanes < $3 AND (next.type, next.queue) = (w.type, w.queue)
        )
        SELECT DISTINCT ON (type, queue, paused) type, queue, job_id,
               (SELECT since FROM towline.waits WHERE id = job_id) AS since
        FROM walk, LATERAL (SELECT EXISTS (
            SELECT FROM towline.pauses WHERE scope = 'group' AND towline.seat(name) = seat
        )) its_group (paused)
        WHERE job_id IS NOT NULL ORDER BY type, queue, paused, since
        """,
        [job_type for job_type, _ in pairs],
        [queue for _, queue in pairs],
        _LANES_SEEN,
    )
    return [Front(*row) for row in rows]


async def waiting_since(db: Database, job_id: int) -> datetime | None:
    query = "SELECT since FROM towline.waits WHERE id = $1"
    since: datetime | None = await db.queries.fetchval(query, job_id)
    return since


class Tally(NamedTuple):
    starts_at: datetime
    measure: str  # A status, "wait" or "run".
    bucket: int
    jobs: int


def bucket_s(bucket: int) -> float:
    return float(2 ** (bucket / 4) / 1000)


async def activity(
    db: Database, step_s: int, since: datetime, type: str | None, queue: str | None
) -> list[Tally]:
    rows = await db.scans.fetch(
        """
        SELECT starts_at, measure, bucket, sum(jobs)::bigint FROM towline.activity
        WHERE step_s = $1 AND starts_at >= $2
          AND ($3::text IS NULL OR type = $3) AND ($4::text IS NULL OR queue = $4)
        GROUP BY 1, 2, 3
        """,
        step_s,
        since,
        type,
        queue,
    )
    return [Tally(*row) for row in rows]


class Ended(NamedTuple):
    starts_at: datetime
    type: str
    queue: str
    status: Status
    jobs: int


async def ended(db: Database, step_s: int, since: datetime) -> list[Ended]:
    """Jobs done and failed, by type and queue."""
    rows = await db.scans.fetch(
        """
        SELECT starts_at, type, queue, measure, jobs FROM towline.activity
        WHERE step_s = $1 AND starts_at >= $2 AND measure IN ('done', 'failed')
        """,
        step_s,
        since,
    )
    return [Ended(*row) for row in rows]


async def still_failed(db: Database, since: datetime, at_most: int) -> Counter[str]:
    """By type, the latest jobs that have failed and have not been retried."""
    rows = await db.scans.fetch(
        """
        SELECT (SELECT type FROM towline.jobs WHERE id = job_id), count(*) FROM (
            SELECT job_id FROM towline.finished WHERE status = 'failed' AND finished_at > $1
            ORDER BY finished_at DESC LIMIT $2) latest
        GROUP BY 1 ORDER BY 1
        """,
        since,
        at_most,
    )
    return Counter({row[0]: row[1] for row in rows})


async def running_ids(db: Database, each: int) -> list[int]:
    """The jobs that each worker has held for longest."""
    rows = await db.queries.fetch(
        """
        SELECT unnest((array_agg(job_id ORDER BY started_at, job_id))[:$1])
        FROM towline.running GROUP BY worker
        """,
        each,
    )
    return [row[0] for row in rows]


async def last_words(db: Database, jobs: Collection[JobSummary]) -> dict[int, str]:
    """The last error of each job that waits for a retry, and the status of each delivery made."""
    rows = await db.queries.fetch(
        """
        SELECT id, (SELECT left(error, 240) FROM towline.past_attempts WHERE job_id = id
                    ORDER BY finished_at DESC LIMIT 1)
        FROM unnest($1::bigint[]) id
        UNION ALL SELECT job_id, 'HTTP ' || (result::json ->> 'status')
        FROM towline.finished WHERE job_id = ANY ($2)
        """,
        [job.id for job in jobs if job.status == "queued" and job.attempts],
        [job.id for job in jobs if job.status == "done" and job.type.startswith(DELIVERY_PREFIX)],
    )
    return {job_id: words for job_id, words in rows if words}
