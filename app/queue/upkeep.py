"""Statements for the chores and the health check. Any number of web processes may run them."""

from datetime import datetime

from app.queue.database import Database

FORGET_WORKERS_DAYS = 7


async def promote(db: Database, limit: int) -> tuple[list[str], float | None]:
    """The types of the jobs that fell due, and the seconds until the next one does."""
    row = await db.functions.fetchrow("SELECT * FROM towline.promote($1)", limit)
    assert row
    return row["ready_types"] or [], row["next_due_s"]


async def vacuum_hot_tables(db: Database) -> None:
    await db.scans.execute(
        "VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON) towline.ready, towline.running, "
        "towline.scheduled, towline.newly_finished"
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
        INSERT INTO towline.tallies SELECT status, sum(jobs) FROM folded
        GROUP BY status, jobs > 0 -- Removals stay apart, so /metrics has totals that only grow.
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


async def forget_old_stops(db: Database) -> None:
    await db.queries.execute("DELETE FROM towline.stopping WHERE until < now()")


async def cluster_id(db: Database) -> str:
    return str(await db.queries.fetchval("SELECT id FROM towline.cluster"))


async def lead(db: Database, candidate: int, term_s: float) -> bool:
    """Takes or renews the lead, unless another web has it. A term of 0 gives it up."""
    leads = await db.queries.fetchval(
        """
        UPDATE towline.cluster SET leader = $1, leads_until = now() + make_interval(secs => $2)
        WHERE leader = $1 OR leads_until <= now() RETURNING true
        """,
        candidate,
        term_s,
    )
    return bool(leads)


async def vacuum_blocker(db: Database) -> tuple[str, str] | None:
    """Whatever holds the oldest snapshot: in words, and that snapshot's transaction id."""
    row = await db.scans.fetchrow(
        """
        SELECT who, xid::text FROM (
            SELECT format('process %s (user %s, application "%s")', pid, usename, application_name),
                   unnest(ARRAY[backend_xid, backend_xmin])
            FROM pg_stat_activity
            WHERE (datname = current_database() OR datname IS NULL) AND pid <> pg_backend_pid()
              AND application_name <> 'towline' AND usename IS NOT NULL
            UNION ALL SELECT format('the prepared transaction %L', gid), transaction
            FROM pg_prepared_xacts
            UNION ALL SELECT format('the replication slot %L', slot_name), xmin
            FROM pg_replication_slots
        ) holders (who, xid)
        WHERE xid IS NOT NULL ORDER BY age(xid) DESC LIMIT 1
        """
    )
    return None if row is None else (row[0], row[1])


async def now(db: Database) -> datetime:
    moment: datetime = await db.functions.fetchval("SELECT now()")
    return moment


async def ping(db: Database) -> None:
    await db.functions.execute("SELECT 1", timeout=2)
