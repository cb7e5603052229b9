"""A child's streams. Real pipes: uvloop's own are sockets, which cannot be opened as /dev/stdout.

We hold the child's end too, until it has ended. Its exit then wakes no reader and breaks no writer.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable

from app.jobs.live_output import Transcript

_TAIL_BYTES = 16_384
_READ_BYTES = 65_536
_PIPE_MAX_BYTES = 2**20  # The most that an ordinary process can make a pipe hold.


class Capture:
    """The start and the end of a stream, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self.head = bytearray()
        self.tail = b""

    def add(self, chunk: bytes) -> None:
        room = max(self.limit - self.size, 0)
        self.size += len(chunk)
        self.head += chunk[:room]
        if len(chunk) > room:
            self.tail = (self.tail + chunk[room:])[-_TAIL_BYTES:]

    def ends(self) -> str:
        if self.size <= 2 * _TAIL_BYTES:
            return (self.head + self.tail).decode(errors="replace")
        tail = (self.head[-_TAIL_BYTES:] + self.tail)[-_TAIL_BYTES:]
        return (self.head[:_TAIL_BYTES] + b"\n[... truncated ...]\n" + tail).decode(
            errors="replace"
        )


class Lines:
    """Passes on a stream line by line. The callback's first error is raised at the end."""

    def __init__(self, callback: Callable[[str], object]) -> None:
        self._callback = callback
        self._unfinished = b""
        self.error: Exception | None = None

    def add(self, chunk: bytes) -> None:
        *lines, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[:_READ_BYTES]
        for line in lines:
            if not self.error:
                try:
                    self._callback(line.removesuffix(b"\r").decode(errors="replace"))
                except Exception as error:
                    self.error = error

    def end(self) -> None:
        if self._unfinished:
            self.add(b"\n")
        if self.error:
            raise self.error


class Output:
    def __init__(
        self, limit: int, lines: Lines | None = None, live: Transcript | None = None
    ) -> None:
        self._lines, self._live = lines, live.stream() if live else None
        self._ours, self.theirs = os.pipe()
        os.set_blocking(self._ours, False)
        self._watched = False
        self.capture = Capture(limit)

    def watch(self) -> None:
        self._watched = True
        asyncio.get_running_loop().add_reader(self._ours, self._read)

    def close(self) -> None:
        """Takes what is already in the pipe. Its end may never come: anyone can hold it open."""
        if self._watched:
            asyncio.get_running_loop().remove_reader(self._ours)
        os.close(self.theirs)
        left = _PIPE_MAX_BYTES
        while left > 0 and (size := self._read()):
            left -= size
        os.close(self._ours)
        if self._live:
            self._live(b"")

    def _read(self) -> int:
        try:
            chunk = os.read(self._ours, _READ_BYTES)
        except BlockingIOError:
            return 0
        if chunk:
            self.capture.add(chunk)
            if self._lines:
                self._lines.add(chunk)
            if self._live:
                self._live(chunk)
        return len(chunk)


class Input:
    def __init__(self, data: bytes) -> None:
        self.theirs, self._ours = os.pipe()
        os.set_blocking(self._ours, False)
        self._watched = False
        self._left = memoryview(data)
        self._write()

    def watch(self) -> None:
        if self._left:
            self._watched = True
            asyncio.get_running_loop().add_writer(self._ours, self._write)

    def close(self) -> None:
        if self._left:
            self._end()
        os.close(self.theirs)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._left = self._left[os.write(self._ours, self._left) :]
        if not self._left:
            self._end()

    def _end(self) -> None:
        if self._watched:
            asyncio.get_running_loop().remove_writer(self._ours)
        os.close(self._ours)
