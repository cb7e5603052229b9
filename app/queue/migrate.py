"""Brings a database up to date from the numbered files in migrations/."""

import logging
from pathlib import Path

import asyncpg

from app.errors import StartupError

log = logging.getLogger("towline.queue")
MIGRATIONS = Path(__file__).with_name("migrations")
_LOCK = int.from_bytes(b"towline")


def migration_files() -> dict[int, Path]:
    return {int(file.name.partition("_")[0]): file for file in MIGRATIONS.glob("*.sql")}


async def migrate(connection: asyncpg.Connection[asyncpg.Record]) -> None:
    """All or nothing, under a lock, so that web processes may start together."""
    files = migration_files()
    async with connection.transaction(isolation="read_committed"):
        await connection.execute("SELECT pg_advisory_xact_lock($1)", _LOCK)
        current = 0
        if await connection.fetchval(
            "SELECT true FROM pg_tables WHERE schemaname = 'towline' AND tablename = 'migrations'"
        ):
            current = await connection.fetchval("SELECT max(version) FROM towline.migrations")
        if current > max(files):
            raise StartupError(
                f"DATABASE_URL: the database is at version {current}, and this Towline knows "
                f"only {max(files)}; upgrade Towline"
            )
        for version in sorted(number for number in files if number > current):
            await connection.execute(files[version].read_text(encoding="utf-8"))
            await connection.execute("INSERT INTO towline.migrations VALUES ($1)", version)
            log.info("applied migration %s", files[version].stem)
