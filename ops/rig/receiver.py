"""A destination on loopback: it keeps what it is sent, and answers as it is told."""

import contextlib
import json
from dataclasses import dataclass

from aiohttp import web

SECRET = "whsec_dG93bGluZS10ZXN0cy1vbmx5LXNlY3JldC0zMmJ5"


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    body: bytes
    taken: bool = False  # For an `answer` to note that it gave a 2xx.

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def id(self):
        return self.headers["webhook-id"]


class Receiver:
    """`answer` is an async function of the request. The default gives 204."""

    def __init__(self):
        self.received: list[Received] = []
        self.answer = None
        self.port = 0
        self._runner = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/in"

    async def start(self):
        """After a stop, on the same port."""
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        if self._runner:
            await self._runner.cleanup()
            self._runner = None

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.received.append(Received(request.path, headers, await request.content.read()))
        return await self.answer(request) if self.answer else web.Response(status=204)


@contextlib.asynccontextmanager
async def receiving():
    receiver = Receiver()
    await receiver.start()
    try:
        yield receiver
    finally:
        await receiver.stop()
