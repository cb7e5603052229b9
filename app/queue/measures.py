"""What /metrics shows. It all comes from the database, so that every web gives the same."""

from typing import NamedTuple

from app.queue.database import Database


class Unfinished(NamedTuple):
    type: str
    queue: str
    jobs: int


async def ready(db: Database) -> list[Unfinished]:
    query = "SELECT type, queue, count(*) FROM towline.ready GROUP BY type, queue"
    return [Unfinished(*row) for row in await db.scans.fetch(query)]


async def running(db: Database) -> list[Unfinished]:
    rows = await db.scans.fetch(
        """
        SELECT type, queue, count(*) FROM towline.running,
            LATERAL (SELECT type, queue FROM towline.jobs WHERE id = job_id LIMIT 1) job
        GROUP BY type, queue
        """
    )
    return [Unfinished(*row) for row in rows]


async def scheduled(db: Database) -> int:
    count: int = await db.scans.fetchval("SELECT count(*) FROM towline.scheduled")
    return count


async def endings(db: Database) -> dict[str, tuple[int, int]]:
    """For each status: how many jobs have ever ended with it, and how many of them are kept."""
    rows = await db.scans.fetch(
        """
        SELECT status::text, coalesce(sum(jobs) FILTER (WHERE jobs > 0), 0), sum(jobs)
        FROM towline.tallies GROUP BY status
        """
    )
    found = {status: (int(ever), int(kept)) for status, ever, kept in rows}
    return {status: found.get(status, (0, 0)) for status in ("done", "failed", "cancelled")}


async def size_bytes(db: Database) -> int:
    size: int = await db.scans.fetchval(
        """
        SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
        WHERE relnamespace = 'towline'::regnamespace AND relkind = 'r'
        """
    )
    return size


async def schema_version(db: Database) -> int:
    version: int = await db.scans.fetchval("SELECT max(version) FROM towline.migrations")
    return version
