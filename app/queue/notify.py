"""LISTEN and NOTIFY."""

import asyncio
from collections.abc import Callable

import asyncpg

from app.queue.database import CONNECT_TIMEOUT_S, Database
from app.tasks import wait_for

CHANNEL = "towline"
MAX_MESSAGE_BYTES = 7999
PING_EVERY_S = 10


async def notify(db: Database, message: str) -> None:
    await db.functions.execute("SELECT pg_notify($1, $2)", CHANNEL, message)


async def listen(url: str, on_listening: Callable[[], None], hear: Callable[[str], None]) -> None:
    """Runs until the connection is lost, then raises."""
    connection = await asyncpg.connect(
        url,
        timeout=CONNECT_TIMEOUT_S,
        command_timeout=CONNECT_TIMEOUT_S,
        server_settings={"application_name": "towline listener"},
    )
    try:
        closed = asyncio.Event()
        connection.add_termination_listener(lambda _: closed.set())
        await connection.add_listener(CHANNEL, lambda _, __, ___, message: hear(str(message)))
        on_listening()
        while not await wait_for(closed, PING_EVERY_S):
            await connection.execute("SELECT 1")  # A stalled link gives no other sign.
        raise ConnectionError("the connection was closed")
    finally:
        connection.terminate()
