"""Connections to Postgres."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import asyncpg

from app.errors import StartupError
from app.queue.migrate import migrate

log = logging.getLogger("towline.queue")

# Trouble that passes by itself. Anything else is a bug.
UNAVAILABLE = (
    OSError,  # With TimeoutError.
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.TransactionRollbackError,
)
# Background loops ride out all of these: a web that exits helps nobody whose database is unwell.
DATABASE_ERRORS = (*UNAVAILABLE, asyncpg.PostgresError)
CONNECT_TIMEOUT_S = 5
STATEMENT_TIMEOUT_S = 30
PING_EVERY_S = 1
SILENT_AFTER_S = 3
# DISCARD ALL would drop the plans of our own functions too.
_DISCARD = """
    SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; CLOSE ALL; DEALLOCATE ALL;
    UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES; SELECT pg_advisory_unlock_all()
"""
type Connection = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]


@dataclass(frozen=True)
class Database:
    """Separate pools, so that a slow listing cannot hold up an enqueue or a heartbeat."""

    inserts: asyncpg.Pool[asyncpg.Record]  # For new jobs, which then find their statements warm.
    functions: asyncpg.Pool[asyncpg.Record]  # For schema.sql's functions, which pin their plans.
    queries: asyncpg.Pool[asyncpg.Record]  # Plans each statement for the tables as they are now.
    scans: asyncpg.Pool[asyncpg.Record]  # The same, for what takes longer as the tables grow.
    transactions: asyncpg.Pool[asyncpg.Record]  # Held while something else, a store, answers.
    handlers: asyncpg.Pool[asyncpg.Record]  # For ctx.db, so it can starve nothing else.


class _Breaker:
    """Makes statements fail at once while Postgres is silent, as on a stalled link."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url = url
        self._options: dict[str, Any] = options | {"timeout": SILENT_AFTER_S}
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._connecting: set[asyncio.Timeout] = set()
        self._silent = False

    async def connect(self, *arguments: Any, **options: Any) -> Any:
        if self._silent:
            raise ConnectionError("Postgres does not answer")
        async with asyncio.timeout(None) as patience:
            self._connecting.add(patience)
            try:
                self._made.add(connection := await asyncpg.connect(*arguments, **options))
            except asyncpg.PostgresError as error:  # Whatever its code, it means "not now".
                raise ConnectionError(str(error)) from error
            finally:
                self._connecting.discard(patience)
        return connection

    async def watch_forever(self) -> None:
        while True:
            try:
                await self._ping_until_trouble()
            except TimeoutError:
                if not self._silent:
                    log.warning("Postgres has been silent for %g s; answering 503", SILENT_AFTER_S)
                self._silent = True
                for connection in list(self._made):
                    connection.terminate()
                while self._connecting:  # They hold their pools' places, which others wait for.
                    self._connecting.pop().reschedule(0)
            except DATABASE_ERRORS:
                self._silent = False  # A refusal is quick already.
            await asyncio.sleep(PING_EVERY_S / 2)

    async def _ping_until_trouble(self) -> None:
        connection = await asyncpg.connect(self._url, **self._options)
        try:
            while True:
                await connection.execute("SELECT 1", timeout=SILENT_AFTER_S)
                self._silent = False
                await asyncio.sleep(PING_EVERY_S)
        finally:
            connection.terminate()


async def _keep_as_is(connection: object) -> None:
    """We leave no session state behind, so the pool's reset would be a wasted round trip."""


def _clean_up(pooled: bool) -> Callable[[Any], Awaitable[None]]:
    """Users' code may leave session state. Behind PgBouncer the session is no longer ours."""
    return _keep_as_is if pooled else lambda connection: connection.execute(_DISCARD)


@contextlib.asynccontextmanager
async def open_database(url: str, *, pooled: bool = False) -> AsyncIterator[Database]:
    """Connects and migrates. `pooled` is for PgBouncer, which keeps no state for a session."""
    options: dict[str, Any] = {
        "timeout": CONNECT_TIMEOUT_S,
        "statement_cache_size": 0,
        "server_settings": {"application_name": "towline"},
    }
    if not pooled:
        options["server_settings"] |= {
            "jit": "off",
            "tcp_keepalives_idle": "30",  # Or a NAT may drop an idle connection without a word.
            "default_transaction_isolation": "read committed",
        }
    await _prepare(url, options)
    breaker = _Breaker(url, options)
    options |= {"min_size": 0, "command_timeout": STATEMENT_TIMEOUT_S}
    options |= {"connect": breaker.connect, "reset": _keep_as_is}
    cached: dict[str, Any] = options | {"statement_cache_size": 0 if pooled else 100}
    for_handlers: dict[str, Any] = options | {"reset": _clean_up(pooled)}
    database = Database(
        await asyncpg.create_pool(url, max_size=4, **cached),
        await asyncpg.create_pool(url, max_size=6, **cached),
        await asyncpg.create_pool(url, max_size=3, **options),
        await asyncpg.create_pool(url, max_size=3, **options),
        await asyncpg.create_pool(url, max_size=3, **options),
        await asyncpg.create_pool(url, max_size=3, **for_handlers),
    )
    watching = asyncio.create_task(breaker.watch_forever(), name="ping")
    try:
        yield database
    finally:
        watching.cancel()
        for pool in vars(database).values():
            pool.terminate()


async def name_if_ours(url: str) -> str | None:
    """The database's name, if it has Towline's tables. Changes nothing."""
    connection = await connect(url)
    try:
        name: str | None = await connection.fetchval(
            "SELECT current_database() WHERE to_regclass('towline.migrations') IS NOT NULL"
        )
        return name
    finally:
        connection.terminate()


async def connect(url: str, **options: Any) -> asyncpg.Connection[asyncpg.Record]:
    """One connection, to a database that Towline can use."""
    options = {"timeout": CONNECT_TIMEOUT_S, "statement_cache_size": 0, **options}
    try:
        connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(url, **options)
    except ValueError:  # Its text may quote a piece of the password.
        raise StartupError(
            "DATABASE_URL is not a valid Postgres URL; check its port and options, "
            "and percent-encode any @ : / # ? in the password"
        ) from None
    except DATABASE_ERRORS as error:
        raise StartupError(
            f"DATABASE_URL: cannot connect ({error or 'no answer'}); check the URL and that "
            "Postgres is up, and behind PgBouncer set DATABASE_LISTEN_URL too"
        ) from None
    if connection.get_server_version().major < 15:
        problem = "Towline needs Postgres 15 or later; upgrade it"
    elif (encoding := connection.get_settings().server_encoding) != "UTF8":
        problem = f"its encoding is {encoding}; create the database with ENCODING 'UTF8'"
    else:
        return connection
    connection.terminate()
    raise StartupError(f"DATABASE_URL: {problem}")


async def _prepare(url: str, options: dict[str, Any]) -> None:
    connection = await connect(url, **options)
    try:
        for setting in ("fsync", "synchronous_commit"):
            if await connection.fetchval("SELECT current_setting($1)", setting) == "off":
                log.warning("Postgres has %s off, so a crash can lose accepted jobs", setting)
        await migrate(connection)
    except asyncpg.InsufficientPrivilegeError as error:
        raise StartupError(
            f"DATABASE_URL: {error}; use a role that has CREATE on the database, "
            'and that owns the schema "towline" if it exists'
        ) from None
    except UNAVAILABLE as error:
        raise StartupError(f"DATABASE_URL: the connection was lost ({error}); try again") from None
    finally:
        connection.terminate()
