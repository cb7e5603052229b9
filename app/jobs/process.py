"""Child processes: each in a process group of its own, none of which outlives its job."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from app.jobs.watchdog import Watchdog
from app.limits import TooLarge

TERM_GRACE_S = 3
_TAIL_BYTES = 16_384
_READ_BYTES = 65_536
_PIPE_MAX_BYTES = 2**20  # The most that an ordinary process can make a pipe hold.
_STDERR_BYTES = 2**20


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
        return (self.head[:_TAIL_BYTES] + b"\n[... cut ...]\n" + tail).decode(errors="replace")


@dataclass
class Finished:
    """A program that has ended."""

    code: int
    _stdout: Capture
    _stderr: Capture

    @property
    def stdout_bytes(self) -> bytes:
        """All of it. If it was too long to keep this raises, so that a part never passes as all."""
        out = self._stdout
        if out.size > out.limit:
            raise TooLarge(
                f"the program printed {out.size:,} bytes, over the limit of {out.limit:,}; "
                "have it write a file, or raise MAX_PAYLOAD_BYTES on the web"
            )
        return bytes(out.head)

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Beyond 1 MiB, only its start and its end."""
        err = self._stderr
        return err.ends() if err.size > err.limit else err.head.decode(errors="replace")

    @property
    def output(self) -> str:
        """The start and end of both streams, to explain a failure."""
        return f"{self._stderr.ends().strip()}\n{self._stdout.ends().strip()}".strip()


class ProcessGroup:
    """A child, and everything that it starts."""

    def __init__(self, leader: asyncio.subprocess.Process, watchdog: Watchdog) -> None:
        self.leader = leader
        self._watchdog = watchdog
        self._entry: int | None = watchdog.watch(leader.pid)

    @classmethod
    async def start(cls, argv: Sequence[str], watchdog: Watchdog, **how: Any) -> "ProcessGroup":
        async def spawn() -> ProcessGroup:
            leader = await asyncio.create_subprocess_exec(*argv, start_new_session=True, **how)
            return cls(leader, watchdog)

        watchdog.start()
        # Cancelled halfway, asyncio would kill the child alone, and never tell us its id.
        spawning = asyncio.ensure_future(spawn())
        try:
            return await asyncio.shield(spawning)
        except asyncio.CancelledError:
            with contextlib.suppress(OSError):
                await (await spawning).stop()
            raise

    async def stop(self) -> None:
        """Gives the leader a moment to clean up, then kills the group."""
        try:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.leader.wait(), TERM_GRACE_S)
        finally:
            self.kill()
        await self.leader.wait()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        if self._entry is not None:
            self._watchdog.forget(self._entry)
            self._entry = None

    def _signal(self, number: int) -> None:
        if self._entry is not None:
            # macOS answers "not permitted" for a group of zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.leader.pid, number)


class _Pipe:
    """A real pipe. uvloop's own are sockets, which a child cannot open as /dev/stdout."""

    def __init__(self, ours: int, theirs: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.ours, self.theirs = ours, theirs
        os.set_blocking(ours, False)


class _Output(_Pipe):
    def __init__(self, limit: int) -> None:
        super().__init__(*os.pipe())
        self.capture = Capture(limit)
        self.loop.add_reader(self.ours, self._read)

    def _read(self) -> int:
        try:
            chunk = os.read(self.ours, _READ_BYTES)
        except BlockingIOError:
            return 0
        self.capture.add(chunk)
        return len(chunk)

    def close(self) -> None:
        """Takes what is already in the pipe. Its end may never come: anyone can hold it open."""
        self.loop.remove_reader(self.ours)
        left = _PIPE_MAX_BYTES
        while left > 0 and (size := self._read()):
            left -= size
        os.close(self.ours)
        os.close(self.theirs)  # Held until now, so that the child's exit wakes no reader.


class _Input(_Pipe):
    def __init__(self, data: bytes) -> None:
        super().__init__(*reversed(os.pipe()))
        self._left = memoryview(data)
        self.loop.add_writer(self.ours, self._write)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._left = self._left[os.write(self.ours, self._left) :]
        if not self._left:
            self._end()

    def _end(self) -> None:
        self._left = memoryview(b"")
        self.loop.remove_writer(self.ours)
        os.close(self.ours)

    def close(self) -> None:
        if self._left:
            self._end()
        os.close(self.theirs)


async def run_program(
    argv: Sequence[str],
    *,
    stdin: bytes,
    env: Mapping[str, str],
    cwd: str,
    max_stdout_bytes: int,
    watchdog: Watchdog,
) -> Finished:
    """Runs a program to its end. Whatever it leaves running is killed, on cancellation too."""
    pipes: list[_Input | _Output] = []
    try:
        pipes.append(out := _Output(max_stdout_bytes))
        pipes.append(err := _Output(_STDERR_BYTES))
        if stdin:
            pipes.append(_Input(stdin))
        group = await ProcessGroup.start(
            argv,
            watchdog,
            stdin=pipes[-1].theirs if stdin else asyncio.subprocess.DEVNULL,
            stdout=out.theirs,
            stderr=err.theirs,
            env=env,
            cwd=cwd,
        )
        try:
            code = await group.leader.wait()
        except asyncio.CancelledError:
            await group.stop()
            raise
        group.kill()
    finally:
        for pipe in pipes:
            pipe.close()
    return Finished(code, out.capture, err.capture)
