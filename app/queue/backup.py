"""A database to a file and back, by Postgres's own programs."""

import asyncio
import os
import re
import tempfile
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from app.disk import sync
from app.errors import StartupError
from app.queue import census, maintenance
from app.queue.database import open_database
from app.queue.postgres_binaries import find_client
from app.queue.visit import visiting

_MAGIC = b"PGDMP"


async def dump(url: str, file: Path) -> None:
    """The whole database, in one snapshot. The file appears only once it is whole."""
    async with visiting(url) as db:
        if not await census.has_towline(db):
            raise StartupError("DATABASE_URL: this database has no Towline tables; check the URL")
        program = find_client("pg_dump", db.get_server_version().major)
    descriptor, unfinished = tempfile.mkstemp(dir=file.parent, prefix=f".{file.name}.")
    try:
        with open(descriptor, "wb") as output:
            await _run(program, url, "--format=custom", stdout=output)
            os.fsync(descriptor)
        os.rename(unfinished, file)
    finally:
        Path(unfinished).unlink(missing_ok=True)
    sync(file.parent)


def is_dump(file: IO[bytes]) -> bool:
    return os.pread(file.fileno(), len(_MAGIC), 0) == _MAGIC


async def load(url: str, file: IO[bytes]) -> None:
    """All or nothing, and only into a database that has no table."""
    async with visiting(url) as db:
        if tables := await census.relations(db):
            raise StartupError(
                f"the database is not empty (it has {min(tables)}); stop the web, and set "
                "DATABASE_URL to a new database, or move the embedded STATE_DIR/postgres aside"
            )
        program = find_client("pg_restore", db.get_server_version().major)
        options = "--single-transaction", "--no-owner", "--no-privileges"
        await _run(program, url, *options, stdin=file)
        # With no privileges restored, anyone could call a function that runs as its owner.
        await db.execute(
            """
            DO $$ BEGIN
                REVOKE ALL ON FUNCTION towline.enqueue FROM PUBLIC;
            EXCEPTION WHEN undefined_function OR invalid_schema_name THEN -- An older dump.
            END $$
            """
        )
        await db.execute("ANALYZE")  # A dump has no statistics.


async def hold_back(url: str, skip_ids: int) -> dict[str, int]:
    """Keeps a database that is behind the world from acting on it. Counts its unfinished jobs."""
    async with open_database(url, pooled=True) as db:
        await maintenance.put_down(db, None)
    async with visiting(url) as visit:
        # Producers still hold the ids that were given out after the backup.
        await visit.execute(
            "SELECT setval('towline.jobs_id_seq', nextval('towline.jobs_id_seq') + $1)", skip_ids
        )
        # The web makes them again, from their next ticks. The missed ones may well have run.
        await visit.execute("DELETE FROM towline.schedules")
        rows = await visit.fetch(
            """
            SELECT type, count(*) FROM towline.jobs j
            WHERE NOT EXISTS (SELECT FROM towline.finished WHERE job_id = j.id)
            GROUP BY type ORDER BY type
            """
        )
    return {row["type"]: row["count"] for row in rows}


async def _run(
    program: Path,
    url: str,
    *options: str,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
) -> None:
    environment = dict(os.environ)
    # Every user of the machine can read a program's arguments.
    for pattern in (r"\A(\w+://[^:@/]*):([^@/]*)(?=@)", r"([?&])password=([^&]*)&?"):
        if found := re.search(pattern, url):
            environment["PGPASSWORD"] = unquote(found[2])
            url = re.sub(pattern, r"\1", url).rstrip("?&")
    child = await asyncio.create_subprocess_exec(
        *(str(program), "--no-password", "--dbname", url, *options),
        stdin=stdin,
        stdout=stdout,
        stderr=asyncio.subprocess.PIPE,
        env=environment,
    )
    said = (await child.communicate())[1].decode(errors="replace").strip()
    if child.returncode:
        raise StartupError(f"{program.name} failed, and nothing was kept:\n{said[:2000]}")
