"""Relays that can be stalled, taken down, or made to deliver half of a message."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Iterator
from urllib.parse import urlsplit

from rig.wires import Wire

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Meddle = Callable[[str, bytes], Awaitable[bytes]]


class Link(Wire):
    def __init__(self, name: str, dial: Callable[[], Awaitable[Streams]]) -> None:
        super().__init__("")
        self.name, self._dial, self._down = name, dial, False

    async def connect(self) -> Streams:
        if self._down:
            raise ConnectionRefusedError
        return await self._dial()

    @contextlib.contextmanager
    def down(self) -> Iterator[None]:
        self._down = True
        self.cut()
        try:
            yield
        finally:
            self._down = False

    @contextlib.contextmanager
    def stalled(self, held: Callable[[bytes], bool] = lambda _: True) -> Iterator[None]:
        """What is held arrives afterwards, even if its sender has given up by then."""
        over, before = asyncio.Event(), self.meddle

        async def meddle(direction: str, data: bytes) -> bytes:
            if held(data):
                await over.wait()
            return await before(direction, data) if before else data

        with self._meddling(meddle):
            try:
                yield
            finally:
                over.set()

    @contextlib.contextmanager
    def halving(self, going: str, rng: random.Random) -> Iterator[None]:
        """Every other message that goes this way stops short, and its connection is cut."""
        loop = asyncio.get_running_loop()

        async def meddle(direction: str, data: bytes) -> bytes:
            if direction != going or rng.random() < 0.5:
                return data
            pipe = asyncio.current_task()
            assert pipe
            loop.call_soon(pipe.cancel)  # By then it has written what we return.
            return data[: rng.randrange(len(data))]

        with self._meddling(meddle):
            yield

    @contextlib.contextmanager
    def _meddling(self, meddle: Meddle) -> Iterator[None]:
        before, self.meddle = self.meddle, meddle
        try:
            yield
        finally:
            self.meddle = before


async def dial_any(urls: list[str]) -> Streams:
    """As a load balancer would, with no memory of who went where."""
    for url in map(urlsplit, random.sample(urls, len(urls))):
        with contextlib.suppress(OSError):
            return await asyncio.open_connection(url.hostname, url.port)
    raise ConnectionRefusedError
