"""Checks of the web's database."""

import asyncio
from collections.abc import AsyncIterator, Iterator

from app.doctor.findings import Finding, failed, ok, refused, warning
from app.errors import StartupError
from app.queue import health
from app.queue.embedded import url_if_running
from app.queue.migrate import MIGRATIONS
from app.queue.visit import Visit, visiting
from app.setting_values import EMBEDDED
from app.settings import WebSettings

NOTIFY_WITHIN_S = 2
ANSWER_WITHIN_S = 15
CONNECTIONS = 24


class DatabaseChecks:
    def __init__(self, settings: WebSettings) -> None:
        self._settings = settings
        self.cluster: str | None = None  # Once it is known.

    async def run(self) -> AsyncIterator[Finding]:
        url: str | None = self._settings.database_url
        found: list[Finding] = []
        try:
            if url == EMBEDDED:
                url = url_if_running(self._settings.state_dir / "postgres")
            if url is None:
                detail = "the embedded Postgres is not running"
                yield failed("database", detail, "start the web, which runs it: towline run")
                return
            async with visiting(url) as db, asyncio.timeout(ANSWER_WITHIN_S):
                state = await health.health(db)
                found += [await self._schema(db, state), *_risks(state)]
                found.append(await self._notify(db, url))
        except StartupError as error:
            found.append(refused("database", error))
        for finding in found:
            yield finding

    async def _schema(self, db: Visit, state: health.Health) -> Finding:
        if state.read_only:
            return failed("database", "it is read-only", "set DATABASE_URL to the primary's URL")
        if not state.may_migrate:
            fix = 'use a role that has CREATE on the database, and owns the schema "towline"'
            return failed("database", "this role cannot make or change Towline's tables", fix)
        server = f"Postgres {db.get_server_version().major}"
        if not state.is_set_up:
            return ok("database", f"{server}; the web makes its tables when it starts")
        version, self.cluster = await health.version_and_cluster(db)
        newest = max(int(file.name.partition("_")[0]) for file in MIGRATIONS.glob("*.sql"))
        detail = f"its schema is at version {version}, and this Towline's at {newest}"
        if version > newest:
            return failed("database", detail, "upgrade Towline")
        if version < newest:
            return warning("database", detail, "back it up, and restart the web, which migrates it")
        return ok("database", f"{server}, and its schema is up to date")

    async def _notify(self, db: Visit, url: str) -> Finding:
        fix = "set DATABASE_LISTEN_URL to a URL of the same database that goes past the pooler"
        try:
            async with visiting(self._settings.database_listen_url or url) as listener:
                if await health.notify_arrives(db, listener, NOTIFY_WITHIN_S):
                    return ok("notify", "it arrives")
        except StartupError as error:
            return refused("notify", str(error).replace("DATABASE_URL", "DATABASE_LISTEN_URL", 1))
        return failed("notify", "it does not arrive, as behind PgBouncer", fix)


def _risks(state: health.Health) -> Iterator[Finding]:
    for setting in state.not_durable:
        detail = f"{setting} is off, so a crash can lose accepted jobs"
        yield warning("database", detail, f"set {setting} = on")
    if state.max_connections < CONNECTIONS:
        detail = f"it allows {state.max_connections} connections, and a web uses {CONNECTIONS}"
        yield warning("database", detail, "raise that limit, or put PgBouncer in between")
