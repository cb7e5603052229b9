"""A web process on a new database, and worker processes for it, all with default settings."""

import asyncio
import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import asyncpg
from rig import TOWLINE

from app.client import Client

HERE = Path(__file__).parent


@dataclass
class Stack:
    client: Client
    db: asyncpg.Connection  # For checking from outside what the roles did.
    environment: dict[str, str]
    web: asyncio.subprocess.Process
    database_url: str

    def worker(
        self, concurrency: int, url: str | None = None
    ) -> contextlib.AbstractAsyncContextManager[asyncio.subprocess.Process]:
        return _role(
            self.environment,
            APP_ROLE="worker",
            WEB_API_BASE=url or self.client.url,
            WORKER_CONCURRENCY=str(concurrency),
        )


@contextlib.asynccontextmanager
async def new_stack(admin_url: str, **web_settings: str) -> AsyncIterator[Stack]:
    name = f"towline_bench_{secrets.token_hex(6)}"
    parts = urlsplit(admin_url)
    url = f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "PATH": os.environ["PATH"],
        "APP_JOBS": f"{HERE / 'jobs.toml'},{HERE / 'jobs.py'}",
        "WORKER_TOKEN": secrets.token_hex(16),
    }
    client = Client(f"http://127.0.0.1:{port}", secrets.token_hex(16))
    async with contextlib.AsyncExitStack() as stack:
        admin = await asyncpg.connect(admin_url)
        stack.push_async_callback(admin.close)
        await admin.execute(f"CREATE DATABASE {name}")
        stack.push_async_callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
        web = {"DATABASE_URL": url, "PORT": str(port), "API_TOKEN": client.token}
        web |= {"REQUIRE_HTTPS": "false", **web_settings}
        environment["STATE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        process = await stack.enter_async_context(_role(environment, **web))
        await stack.enter_async_context(client)
        async with asyncio.timeout(30):
            while not await _answers(client):
                await asyncio.sleep(0.05)
        db = await asyncpg.connect(url)
        stack.push_async_callback(db.close)
        yield Stack(client, db, environment, process, url)


async def _answers(client: Client) -> bool:
    try:
        await client.stats()
    except aiohttp.ClientConnectionError:
        return False
    return True


@contextlib.asynccontextmanager
async def _role(
    environment: dict[str, str], **settings: str
) -> AsyncIterator[asyncio.subprocess.Process]:
    # In an empty folder, so that nobody's .env is read.
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        process = await asyncio.create_subprocess_exec(
            TOWLINE, "run", env=environment | settings, cwd=folder, stderr=log
        )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
            log.seek(0)
            sys.stderr.writelines(line for line in log if " INFO " not in line)
