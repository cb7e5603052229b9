"""How a command reaches a web's database, whether or not that web is running. It never migrates."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import asyncpg

from app.errors import StartupError
from app.queue.database import DATABASE_ERRORS, connect
from app.queue.embedded import embedded_postgres, url_if_running
from app.setting_values import EMBEDDED
from app.settings import WebSettings

type Visit = asyncpg.Connection[asyncpg.Record]


@contextlib.asynccontextmanager
async def database_url(settings: WebSettings, *, create: bool = False) -> AsyncIterator[str]:
    """A direct URL. An embedded server that is not running is run for the while."""
    folder = settings.state_dir / "postgres"
    if settings.database_url != EMBEDDED:
        yield settings.database_listen_url or settings.database_url
    elif url := url_if_running(folder):
        yield url
    elif create or (folder / "data").exists():
        with contextlib.ExitStack() as stack:
            yield await asyncio.to_thread(stack.enter_context, embedded_postgres(folder))
    else:
        raise StartupError(
            f"there is no embedded Postgres in {folder}; "
            "run this as the web's user, in the folder that has its .env"
        )


@contextlib.asynccontextmanager
async def visiting(url: str) -> AsyncIterator[Visit]:
    connection = await connect(url)
    try:
        yield connection
    except DATABASE_ERRORS as error:
        raise StartupError(f"Postgres: {str(error) or 'no answer'}") from None
    finally:
        connection.terminate()
