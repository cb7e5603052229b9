"""A TCP relay on loopback, for breaking a link in the middle of what it carries."""

import asyncio
import contextlib
from urllib.parse import urlsplit


class Wire:
    """Set `meddle` to `async (direction, data) -> data`. It may wait, or raise to cut the link."""

    def __init__(self, target):
        self.target = urlsplit(target)
        self.carried = {"up": 0, "down": 0}
        self.meddle = None
        self.url = None  # Its own, once it listens.
        self._links = set()

    def after(self, direction, size, fault):
        """Once, when this many more bytes have gone that way: "cut", "stall" or "flip"."""
        threshold = self.carried[direction] + size

        async def meddle(going, data):
            if going != direction or self.carried[direction] < threshold or len(data) < 2000:
                return data
            self.meddle = None
            if fault == "cut":
                raise ConnectionError
            if fault == "stall":
                await asyncio.Event().wait()
            return data[:-1] + bytes([data[-1] ^ 1])

        self.meddle = meddle

    def cut(self):
        for link in self._links:
            link.cancel()

    async def connect(self):
        return await asyncio.open_connection(self.target.hostname, self.target.port)

    async def carry(self, reader, writer):
        self._links.add(link := asyncio.current_task())
        ends, pipes = [writer], []
        try:
            far_reader, far = await self.connect()
            ends.append(far)
            pipes.append(asyncio.create_task(self._pipe("up", reader, far)))
            pipes.append(asyncio.create_task(self._pipe("down", far_reader, writer)))
            await asyncio.wait(pipes, return_when=asyncio.FIRST_COMPLETED)
        except OSError, asyncio.CancelledError:
            pass
        finally:
            self._links.discard(link)
            for pipe in pipes:
                pipe.cancel()
            for end in ends:
                end.close()

    async def _pipe(self, direction, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if self.meddle:
                    data = await self.meddle(direction, data)
                self.carried[direction] += len(data)
                writer.write(data)
                await writer.drain()


@contextlib.asynccontextmanager
async def listening(made, path=None):
    """Yields the Wire, with its own address as `url`. With a path, it is on that Unix socket."""
    if path:
        server = await asyncio.start_unix_server(made.carry, path)
    else:
        server = await asyncio.start_server(made.carry, "127.0.0.1", 0)
        made.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield made
    finally:
        server.close()
        made.cut()
        await asyncio.sleep(0)


def wire(target):
    return listening(Wire(target))
