"""`ctx.db`: a handler's transaction, which its job's completion joins."""

import asyncio
import contextlib
from typing import Any

from app.jobs.failures import JobError
from app.queue.database import DATABASE_ERRORS, Connection, Database

LONGEST_S = 30  # An open transaction holds back vacuum, on which claims depend.
_ROLL_BACK_WITHIN_S = 5


def _terminate(connection: Connection) -> None:
    with contextlib.suppress(*DATABASE_ERRORS):  # It may be closed already.
        connection.terminate()


class HandlersTransaction:
    def __init__(self, db: Database) -> None:
        self._pool = db.handlers
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()  # A handler may gather its queries.
        self._timer: asyncio.TimerHandle | None = None
        self._broken: str | None = None

    @property
    def has_begun(self) -> bool:
        return self._connection is not None

    async def execute(self, query: str, *arguments: object) -> str:
        return str(await self._call("execute", query, *arguments))

    async def executemany(self, query: str, rows: Any) -> None:
        await self._call("executemany", query, rows)

    async def fetch(self, query: str, *arguments: object) -> list[Any]:
        return list(await self._call("fetch", query, *arguments))

    async def fetchrow(self, query: str, *arguments: object) -> Any:
        return await self._call("fetchrow", query, *arguments)

    async def fetchval(self, query: str, *arguments: object) -> Any:
        return await self._call("fetchval", query, *arguments)

    async def _call(self, method: str, *arguments: object) -> Any:
        async with self._turn:
            connection = await self.connection()
            try:
                answer = await getattr(connection, method)(*arguments)
            except DATABASE_ERRORS:
                if self._broken:
                    raise JobError(self._broken) from None
                raise
            if not connection.is_in_transaction():
                self._broken = "ctx.db commits with its job; leave out COMMIT and ROLLBACK"
                raise JobError(self._broken, fatal=True)
            return answer

    async def connection(self) -> Connection:
        if self._broken:
            await asyncio.sleep(0.05)  # A handler that tries again for ever must not block the web.
            raise JobError(self._broken)
        if self._connection is None:
            connection = await self._pool.acquire()
            if self._broken:  # Its job has ended meanwhile, so nothing else would give it back.
                await self._pool.release(connection)
                raise JobError(self._broken)
            self._connection = connection
            self._timer = asyncio.get_running_loop().call_later(LONGEST_S, self._cut_short)
            await self._connection.execute(
                # Postgres keeps the time too, so that a frozen web holds no locks for long.
                f"""
                BEGIN ISOLATION LEVEL READ COMMITTED;
                SET LOCAL statement_timeout = '{LONGEST_S + 0.1}s';
                SET LOCAL idle_in_transaction_session_timeout = '{LONGEST_S + 0.1}s'
                """
            )
        return self._connection

    def _cut_short(self) -> None:
        self._broken = f"ctx.db was open for over {LONGEST_S} s; do slow work before its first use"
        if self._connection:
            _terminate(self._connection)

    async def commit(self) -> None:
        await (await self.connection()).execute("COMMIT")

    async def close(self, *, for_good: bool = True) -> None:
        """Rolls back whatever has not been committed."""
        connection, self._connection = self._connection, None
        if self._timer:
            self._timer.cancel()
        if for_good:
            self._broken = "this job has ended, and its transaction with it"
        if connection:
            try:
                if connection.is_in_transaction():
                    await connection.execute("ROLLBACK", timeout=_ROLL_BACK_WITHIN_S)
            except DATABASE_ERRORS:
                _terminate(connection)
            finally:
                with contextlib.suppress(*DATABASE_ERRORS):
                    await self._pool.release(connection)
