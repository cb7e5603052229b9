"""Checks of the web's database."""

import asyncio
from collections.abc import Iterator

from app.doctor.findings import Finding, failed, ok, refused, warning
from app.errors import StartupError
from app.queue import health
from app.queue.embedded import url_if_running
from app.queue.migrate import migration_files
from app.queue.visit import Visit, visiting
from app.setting_values import EMBEDDED
from app.settings import WebSettings

NOTIFY_WITHIN_S = 2
ANSWER_WITHIN_S = 15
CONNECTIONS = 24


async def check_database(settings: WebSettings) -> tuple[list[Finding], str | None]:
    """Also gives the id of its cluster, if Towline's tables are there."""
    found: list[Finding] = []
    url: str | None = settings.database_url
    version = cluster = None
    try:
        if url == EMBEDDED:
            url = url_if_running(settings.state_dir / "postgres")
        if url is None:
            detail = "the embedded Postgres is not running"
            return [failed("database", detail, "start the web, which runs it: towline run")], None
        async with visiting(url) as db, asyncio.timeout(ANSWER_WITHIN_S):
            state = await health.health(db)
            if state.is_set_up and state.may_migrate:
                version, cluster = await health.version_and_cluster(db)
            found += [_schema(db, state, version), *_risks(state)]
            found.append(await _notify(db, settings.database_listen_url or url))
    except StartupError as error:
        found.append(refused("database", error))
    return found, cluster


def _schema(db: Visit, state: health.Health, version: int | None) -> Finding:
    if state.read_only:
        return failed("database", "it is read-only", "set DATABASE_URL to the primary's URL")
    if not state.may_migrate:
        fix = 'use a role that has CREATE on the database, and owns the schema "towline"'
        return failed("database", "this role cannot make or change Towline's tables", fix)
    server = f"Postgres {db.get_server_version().major}"
    if version is None:
        return ok("database", f"{server}; the web makes its tables when it starts")
    newest = max(migration_files())
    detail = f"its schema is at version {version}, and this Towline's at {newest}"
    if version > newest:
        return failed("database", detail, "upgrade Towline")
    if version < newest:
        return warning("database", detail, "back it up, and restart the web, which migrates it")
    return ok("database", f"{server}, and its schema is up to date")


async def _notify(db: Visit, listen_url: str) -> Finding:
    try:
        async with visiting(listen_url) as listener:
            if await health.notify_arrives(db, listener, NOTIFY_WITHIN_S):
                return ok("notify", "it arrives")
    except StartupError as error:
        return refused("notify", str(error).replace("DATABASE_URL", "DATABASE_LISTEN_URL", 1))
    fix = "set DATABASE_LISTEN_URL to a URL of the same database that goes past the pooler"
    return failed("notify", "it does not arrive, as behind PgBouncer", fix)


def _risks(state: health.Health) -> Iterator[Finding]:
    for setting in state.not_durable:
        detail = f"{setting} is off, so a crash can lose accepted jobs"
        yield warning("database", detail, f"set {setting} = on")
    if state.max_connections < CONNECTIONS:
        detail = f"it allows {state.max_connections} connections, and a web uses {CONNECTIONS}"
        yield warning("database", detail, "raise that limit, or put PgBouncer in between")
