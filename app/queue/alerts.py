"""The alerts that are open, and the facts that alerts are about."""

from typing import NamedTuple

from app.queue.database import Database
from app.queue.enqueue import JobRow, enqueue
from app.wire import Alert


async def open_alerts(db: Database) -> list[Alert]:
    rows = await db.queries.fetch("SELECT name, since, text FROM towline.alerts ORDER BY since")
    return [Alert(*row) for row in rows]


async def start(db: Database, name: str, text: str, message: JobRow) -> None:
    query = (
        "INSERT INTO towline.alerts VALUES ($1, now(), $2) ON CONFLICT DO NOTHING RETURNING true"
    )
    await _change(db, message, query, name, text)


async def clear(db: Database, name: str, message: JobRow | None) -> None:
    await _change(db, message, "DELETE FROM towline.alerts WHERE name = $1 RETURNING true", name)


async def _change(db: Database, message: JobRow | None, query: str, *arguments: str) -> None:
    """Only the web whose statement makes the change queues the message."""
    async with db.transactions.acquire() as connection, connection.transaction():
        if await connection.fetchval(query, *arguments) and message:
            await enqueue(db, [message], connection)


class Oldest(NamedTuple):
    job_id: int
    waited_s: float


async def oldest_ready(db: Database) -> Oldest | None:
    """A delay, or the wait for a retry, does not count."""
    row = await db.scans.fetchrow(
        """
        SELECT job_id, date_part('epoch', now() - since) FROM (
            (SELECT job_id, since FROM towline.ready WHERE since IS NOT NULL ORDER BY since LIMIT 1)
            UNION ALL
            SELECT id, created_at FROM towline.jobs
            WHERE id = (SELECT min(job_id) FROM towline.ready WHERE since IS NULL)
        ) oldest ORDER BY since LIMIT 1
        """
    )
    return None if row is None else Oldest(*row)


async def recent_failures(db: Database, window_s: float) -> dict[str, int]:
    """For each type, the commonest first."""
    rows = await db.scans.fetch(
        """
        SELECT (SELECT type FROM towline.jobs WHERE id = job_id), count(*) FROM towline.finished
        WHERE status = 'failed' AND finished_at > now() - make_interval(secs => $1)
        GROUP BY 1 ORDER BY 2 DESC, 1
        """,
        window_s,
    )
    return {row[0]: row[1] for row in rows}
