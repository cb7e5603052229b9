"""What a whole database holds, the user's own tables too. It only reads."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from app.queue.visit import Visit


class Wanted(NamedTuple):
    """A file that the store must have. Of a user's own, only the key is known."""

    key: str
    size: int | None
    sha256: str | None


async def relations(db: Visit) -> dict[str, str]:
    """Tables, filled materialized views and sequences: each quoted name, with its kind."""
    rows = await db.fetch(
        """
        SELECT format('%I.%I', nspname, relname), relkind::text
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'm', 'S') AND relispopulated
          AND nspname <> 'information_schema' AND nspname !~ '^pg_'
          AND NOT EXISTS ( -- An extension makes its own, and a dump leaves them out.
              SELECT FROM pg_depend
              WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
        ORDER BY 1
        """
    )
    return {row[0]: row[1] for row in rows}


async def counts(db: Visit) -> dict[str, int]:
    """Each table's rows, and each sequence's last value, in one snapshot."""
    found = {}
    async with db.transaction(isolation="repeatable_read", readonly=True):
        # A policy that hides rows then gives an error, and not a smaller count.
        await db.execute("SET LOCAL row_security = off; SET LOCAL statement_timeout = 0")
        for name, kind in (await relations(db)).items():
            what = "last_value - (NOT is_called)::integer" if kind == "S" else "count(*)"
            found[name] = await db.fetchval(f"SELECT {what} FROM ONLY {name}")
    return found


async def identity(db: Visit) -> object:
    """The same for two URLs only if they lead to one database."""
    return await db.fetchval("SELECT (pg_postmaster_start_time(), current_database()::text)")


async def has_towline(db: Visit) -> bool:
    return bool(await db.fetchval("SELECT to_regclass('towline.files') IS NOT NULL"))


async def wanted_files(db: Visit) -> AsyncIterator[Wanted]:
    """Our own, and those of the user's that unfinished jobs are going to read."""
    query = """
        SELECT key, size, sha256 FROM towline.files WHERE ours AND upload IS NULL
        UNION ALL
        SELECT DISTINCT input.value ->> 'key', NULL::bigint, NULL
        FROM towline.jobs j, json_each(j.files::json -> 'inputs') input
        WHERE j.files IS NOT NULL AND input.value ->> 'key' IS NOT NULL
          AND input.value ->> 'id' IS NULL
          AND NOT EXISTS (SELECT FROM towline.finished WHERE job_id = j.id)
        """
    async with db.transaction(readonly=True):
        async for row in db.cursor(query, prefetch=1000):
            yield Wanted(*row)
