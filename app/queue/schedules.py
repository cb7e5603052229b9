"""Each schedule's next tick, and its last job."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import asyncpg

from app.queue.database import Database
from app.queue.enqueue import JobRow, enqueue


class Timing(NamedTuple):
    cron: str
    timezone: str
    next_at: datetime


async def publish(db: Database, timings: Mapping[str, Timing], *, leads: bool) -> None:
    """A web that does not lead only adds. One that is unchanged keeps a tick that it missed."""
    async with db.transactions.acquire() as connection, connection.transaction():
        await connection.execute("LOCK towline.schedules IN EXCLUSIVE MODE")
        await connection.execute(
            "DELETE FROM towline.schedules WHERE name <> ALL ($1) AND $2", list(timings), leads
        )
        await connection.executemany(
            """
            INSERT INTO towline.schedules AS s VALUES ($1, $2, $3, $4)
            ON CONFLICT (name) DO UPDATE SET cron = $2, timezone = $3, next_at = $4
            WHERE (s.cron, s.timezone) <> ($2, $3) AND $5
            """,
            [(name, *timing, leads) for name, timing in timings.items()],
        )


async def known(db: Database) -> list[asyncpg.Record]:
    """`last_status` is that of the last job, or of the step that its chain has come to."""
    return await db.queries.fetch(
        """
        SELECT s.*, (SELECT status FROM towline.jobs_by_id(
            ARRAY[towline.latest_step(last_job_id)])) AS last_status
        FROM towline.schedules s ORDER BY name
        """
    )


async def tick(db: Database, name: str, due: Timing, next_at: datetime, job: JobRow | None) -> bool:
    """Moves on from the tick that is due, with a job or without. False if another web has."""
    async with db.transactions.acquire() as connection, connection.transaction():
        moved = await connection.fetchval(
            """
            UPDATE towline.schedules
            SET next_at = $5, skipped_at = CASE WHEN $6 THEN next_at ELSE skipped_at END
            WHERE (name, cron, timezone, next_at) = ($1, $2, $3, $4) RETURNING true
            """,
            name,
            *due,
            next_at,
            job is None,
        )
        if moved and job:
            await connection.execute(
                "UPDATE towline.schedules SET last_at = $2, last_job_id = $3 WHERE name = $1",
                name,
                due.next_at,
                (await enqueue(db, [job], connection)).ids[0],
            )
    return bool(moved)
