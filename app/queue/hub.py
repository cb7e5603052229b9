"""The Laravel hub's own records: what was posted, environments, and which host has which app."""

from collections.abc import Collection
from typing import NamedTuple

import asyncpg

from app.protocol import AppList, AttemptId
from app.queue.database import Database
from app.wire import LARAVEL_JOB, Environment


class Post(NamedTuple):
    """In the order of towline.hub_accept's arguments."""

    key: bytes  # The same for the same uuid in the same app.
    slug: str
    path: str
    queue: str
    name: str
    tries: int
    timeout_s: int
    backoff_s: list[int]
    delay_s: int
    payload: str


async def accept(db: Database, post: Post, window_s: float) -> bool:
    """Whether it made a new job."""
    query = "SELECT towline.hub_accept($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
    return bool(await db.inserts.fetchval(query, *post, window_s))


class Run(NamedTuple):
    slug: str
    path: str
    runs: int  # With this one, since it was posted or retried by hand.
    reposted_for_s: float | None  # What is left of the delay, if it was posted again in this run.
    surely_released: bool  # That post differed from the first, so it was no resend.


async def runs(db: Database, attempts: Collection[AttemptId]) -> dict[AttemptId, Run]:
    rows = await db.functions.fetch(
        "SELECT * FROM towline.hub_runs($1, $2)",
        [job_id for job_id, _ in attempts],
        [token for _, token in attempts],
    )
    return {(job_id, token): Run(*rest) for job_id, token, *rest in rows}


async def backoffs(db: Database, job_ids: Collection[int]) -> dict[int, list[int]]:
    query = "SELECT job_id, backoff_s FROM towline.hub_jobs WHERE job_id = ANY ($1)"
    return {row[0]: row[1] for row in await db.queries.fetch(query, job_ids)}


_UNFINISHED = f"""
    SELECT job_id, 'due' AS state, NULL::timestamptz AS due_at FROM towline.ready
    WHERE type = '{LARAVEL_JOB}' AND ($1::text IS NULL OR seat = towline.seat($1))
    UNION ALL SELECT job_id, 'due', due_at FROM towline.scheduled
    UNION ALL SELECT job_id, 'running', NULL FROM towline.running
"""


async def environments(db: Database, slug: str | None, soon_s: float) -> list[Environment]:
    """A cancelled job counts as running until it has stopped. One due in `soon_s` is due."""
    rows = await db.scans.fetch(
        f"""
        WITH states AS (
            SELECT job_id, CASE WHEN due_at > now() + make_interval(secs => $2) THEN 'delayed'
                                ELSE state END AS state
            FROM ({_UNFINISHED}) live
            UNION ALL SELECT job_id, 'stopping' FROM towline.stopping WHERE until > now()
            UNION ALL SELECT job_id, 'failed'
            FROM towline.finished JOIN towline.hub_jobs USING (job_id)
            JOIN towline.hub_environments USING (slug)
            WHERE status = 'failed' AND finished_at > since AND ($1 IS NULL OR slug = $1)
        )
        SELECT slug, EXISTS (SELECT FROM towline.pauses WHERE scope = 'group' AND name = slug),
               count(*) FILTER (WHERE state = 'due'), count(*) FILTER (WHERE state = 'delayed'),
               count(*) FILTER (
                   WHERE state = 'running' OR state = 'stopping' AND received_at > dropped_at),
               count(*) FILTER (WHERE state = 'failed')
        FROM towline.hub_environments e
        LEFT JOIN (states JOIN towline.hub_jobs USING (job_id)) USING (slug)
        WHERE $1 IS NULL OR slug = $1 GROUP BY e.slug
        HAVING e.in_use OR bool_or(state <> 'stopping') ORDER BY slug
        """,
        slug,
        soon_s,
    )
    return [Environment(*row) for row in rows]


async def note_environment(db: Database, slug: str, *, afresh: bool) -> None:
    """With `afresh`, its earlier failures no longer count."""
    await db.queries.execute(
        """
        INSERT INTO towline.hub_environments AS e VALUES ($1) ON CONFLICT (slug)
        DO UPDATE SET in_use = true, since = CASE WHEN $2 THEN now() ELSE e.since END
        """,
        slug,
        afresh,
    )


async def forget_environment(db: Database, slug: str) -> None:
    await db.scans.execute(
        """
        WITH posts AS (UPDATE towline.hub_jobs SET key = NULL WHERE slug = $1 AND key IS NOT NULL)
        UPDATE towline.hub_environments SET since = now(), dropped_at = now(), in_use = false
        WHERE slug = $1
        """,
        slug,
    )


async def cancel_environment(db: Database, slug: str, why: str, limit: int) -> list[asyncpg.Record]:
    """As jobs.cancel gives, for each job."""
    return await db.scans.fetch(
        f"""
        SELECT c.* FROM (
            SELECT job_id FROM ({_UNFINISHED}) live JOIN towline.hub_jobs USING (job_id)
            WHERE slug = $1 ORDER BY job_id LIMIT $3
        ) doomed, towline.cancel(job_id, $2) c
        """,
        slug,
        why,
        limit,
    )


async def record_apps(db: Database, apps: AppList, lease_s: float) -> None:
    """An app's absence counts only for as long as its host has been online without a break."""
    await db.queries.execute(
        """
        WITH worker AS (UPDATE towline.workers SET host = $2 WHERE instance = $1),
        lacking AS (
            UPDATE towline.hub_apps SET checked_at = now(), missing_since = CASE
                WHEN checked_at > now() - make_interval(secs => $5)
                THEN coalesce(missing_since, now()) ELSE now() END
            WHERE host = $2 AND path <> ALL ($4)
        )
        INSERT INTO towline.hub_apps AS a SELECT DISTINCT $2, path, $3 FROM unnest($4::text[]) path
        ON CONFLICT (host, path) DO UPDATE SET checked_at = now(), missing_since = NULL,
            present_since = CASE WHEN a.missing_since IS NULL THEN a.present_since ELSE now() END
        """,
        apps.instance,
        apps.host,
        apps.worker,
        apps.paths,
        lease_s,
    )


async def cancel_for_vanished_apps(db: Database, after_s: float, why: str, limit: int) -> int:
    """Jobs this old whose app every host that ever had it has lacked for this long."""
    cancelled: int = await db.scans.fetchval(
        f"""
        WITH vanished AS (
            SELECT path, min(checked_at) - make_interval(secs => $2) AS posted_before,
                   max(present_since) AS present_since
            FROM towline.hub_apps GROUP BY path
            HAVING bool_and(
                coalesce(checked_at - missing_since >= make_interval(secs => $2), false))
        )
        SELECT count(*) FROM (
            SELECT job_id, slug FROM ({_UNFINISHED}) live
            JOIN towline.hub_jobs USING (job_id) JOIN vanished USING (path)
            JOIN towline.hub_environments USING (slug)
            -- After a drop the slug may be another host's, which has not been heard from yet.
            WHERE state <> 'running' AND received_at < posted_before AND present_since > dropped_at
            ORDER BY job_id LIMIT $4
        ) doomed, towline.cancel(job_id, slug || $3)
        """,
        None,
        after_s,
        why,
        limit,
    )
    return cancelled


async def without_a_host(
    db: Database, job_ids: Collection[int], lease_s: float
) -> dict[int, str | None]:
    """Those whose app no online host has, each with the last host that had it, if any did."""
    rows = await db.queries.fetch(
        """
        SELECT job_id, (array_agg(worker ORDER BY missing_since DESC, checked_at DESC))[1]
        FROM towline.hub_jobs LEFT JOIN towline.hub_apps USING (path) WHERE job_id = ANY ($1)
        GROUP BY job_id HAVING NOT bool_or(coalesce(
            missing_since IS NULL AND checked_at > now() - make_interval(secs => $2), false))
        """,
        job_ids,
        lease_s,
    )
    return {row[0]: row[1] for row in rows}


async def forget_old(db: Database, window_s: float, limit: int) -> int:
    """Posts whose jobs are gone and whose window is over, and what nothing refers to any more."""
    forgotten: int = await db.scans.fetchval(
        """
        WITH posts AS (
            DELETE FROM towline.hub_jobs WHERE job_id = ANY (ARRAY(
                SELECT job_id FROM towline.hub_jobs
                WHERE received_at < now() - make_interval(secs => $1)
                  AND NOT EXISTS (SELECT FROM towline.jobs WHERE id = job_id) LIMIT $2))
            RETURNING 1
        ), environments AS (
            DELETE FROM towline.hub_environments e WHERE since < now() - interval '1 day'
              AND NOT EXISTS (SELECT FROM towline.hub_jobs WHERE slug = e.slug)
              AND NOT EXISTS (SELECT FROM towline.pauses WHERE scope = 'group' AND name = slug)
        ), apps AS (
            DELETE FROM towline.hub_apps WHERE checked_at - missing_since > interval '7 days'
        )
        SELECT count(*) FROM posts
        """,
        window_s,
        limit,
    )
    return forgotten
