"""Moving bytes between a file and the event loop. Disk and hashing run in threads, alongside."""

import asyncio
import hashlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from app.limits import MIB

PIECE_BYTES = 2 * MIB
_LEAST_PART_BYTES = 8 * MIB
_MOST_PARTS = 10_000  # S3's limit.
_threads = ThreadPoolExecutor(16, "disk")  # Handlers can fill the loop's own for hours.


def part_bytes(size: int) -> int:
    """The size of each part but the last, for an upload of this size."""
    return max(_LEAST_PART_BYTES, -(-size // _MOST_PARTS))


def part_spans(size: int, each: int) -> list[range]:
    """An empty file has one part too."""
    return [range(start, min(start + each, size)) for start in range(0, size or 1, each)]


async def settled[T](work: asyncio.Future[T]) -> T:
    """A thread cannot be cancelled, so a cancel waits for it: its file is about to be closed."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.wait([work])
        work.exception()
        raise


def in_thread[T](call: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_threads, call, *arguments)


class HashingWriter:
    """Appends to a file. `size` and `sha256` are of exactly what it holds, after an error too."""

    def __init__(self, file: IO[bytes], also: Callable[[bytes], None] | None = None) -> None:
        self._file, self._also = file, also
        self._hash = hashlib.sha256()
        self.size = 0

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def start_over(self) -> None:
        if self.size:  # After a truncate, ext4 writes the whole file out when it is closed.
            self._file.seek(0)
            self._file.truncate()
        self._hash, self.size = hashlib.sha256(), 0

    async def take(self, chunks: AsyncIterable[bytes]) -> None:
        batch: list[bytes] = []
        size, writing = 0, None
        try:
            async for chunk in chunks:
                batch.append(chunk)
                size += len(chunk)
                if size >= PIECE_BYTES:
                    if writing:
                        await settled(writing)
                    writing, batch, size = in_thread(self._write, batch), [], 0
        finally:
            if writing:
                await settled(writing)
            await settled(in_thread(self._write, batch))

    def _write(self, batch: list[bytes]) -> None:
        for chunk in batch:
            self._file.write(chunk)
            self._hash.update(chunk)
            self.size += len(chunk)
            if self._also:
                self._also(chunk)
        self._file.flush()


async def read_span(file: IO[bytes], span: range) -> AsyncGenerator[bytes]:
    """Stops early if the file is shorter."""
    start = span.start
    while start < span.stop:
        size = min(PIECE_BYTES, span.stop - start)
        if not (piece := await settled(in_thread(os.pread, file.fileno(), size, start))):
            return
        yield piece
        start += len(piece)
