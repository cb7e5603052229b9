"""Both roles in one process, on loopback: for `towline dev` and for tests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from app.jobs.registry import load_registry
from app.settings import WebSettings, WorkerSettings
from app.web.server import serving
from app.worker.worker import Worker

_LOOPBACK = {
    "HOST": "127.0.0.1",
    "REQUIRE_HTTPS": "false",
    "TLS_CERT": "",
    "TLS_KEY": "",
}


class Roles(NamedTuple):
    url: str
    worker: Worker
    working: asyncio.Task[None]


@contextlib.asynccontextmanager
async def running_both(environment: Mapping[str, str]) -> AsyncIterator[Roles]:
    """The worker still reaches the web by HTTP. It stops first, so that it can report."""
    environment = {**environment, **_LOOPBACK}
    settings = WebSettings.read(environment)
    registry = load_registry(settings.app_jobs)
    async with serving(settings, registry) as url:
        worker = Worker(WorkerSettings.read({**environment, "WEB_API_BASE": url}), registry)
        working = asyncio.create_task(worker.run(), name="worker")
        try:
            connected = asyncio.create_task(worker.connected.wait())
            await asyncio.wait([connected, working], return_when=asyncio.FIRST_COMPLETED)
            connected.cancel()
            if working.done():
                working.result()
            yield Roles(url, worker, working)
        finally:
            worker.stop()
            await working
