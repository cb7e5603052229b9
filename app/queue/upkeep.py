"""Statements for the chores and the health check. Any number of web processes may run them."""

from app.queue.database import Database

FORGET_WORKERS_DAYS = 7


async def promote(db: Database, limit: int) -> tuple[list[str], float | None]:
    """The types of the jobs that fell due, and the seconds until the next one does."""
    row = await db.functions.fetchrow("SELECT * FROM towline.promote($1)", limit)
    assert row
    return row["ready_types"] or [], row["next_due_s"]


async def vacuum_hot_tables(db: Database) -> None:
    await db.scans.execute(
        "VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON) towline.ready, towline.running, towline.scheduled"
    )


async def fold_tallies(db: Database) -> None:
    await db.queries.execute(
        """
        WITH folded AS (
            DELETE FROM towline.tallies
            WHERE ctid = ANY (ARRAY(SELECT ctid FROM towline.tallies FOR UPDATE SKIP LOCKED))
              AND (SELECT count(*) FROM towline.tallies) > 100
            RETURNING status, jobs
        )
        INSERT INTO towline.tallies SELECT status, sum(jobs) FROM folded GROUP BY status
        """
    )


async def prune(
    db: Database, after_id: int, limit: int, keep_s: float, keep_failed_s: float
) -> int | None:
    """Removes old finished jobs among the next `limit`. Returns the id to go on from, if any."""
    query = "SELECT towline.prune($1, $2, $3, $4)"
    next_id: int | None = await db.scans.fetchval(query, after_id, limit, keep_s, keep_failed_s)
    return next_id


async def forget_old_workers(db: Database) -> None:
    await db.queries.execute(
        "DELETE FROM towline.workers WHERE seen_at < now() - make_interval(days => $1)",
        FORGET_WORKERS_DAYS,
    )


async def ping(db: Database) -> None:
    await db.functions.execute("SELECT 1", timeout=2)
