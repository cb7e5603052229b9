"""Child processes: each in a process group of its own, none of which outlives its job."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from app.jobs.live_output import Transcript
from app.jobs.pipes import Capture, Input, Lines, Output
from app.jobs.watchdog import Watchdog
from app.jobs.watchdog_program import boot_clock
from app.limits import MIB, TooLarge

TERM_GRACE_S = 3
_STDERR_BYTES = MIB
_WATCH_PIPES_AFTER_S = 0.008


@dataclass
class Finished:
    """A program that has ended."""

    code: int
    _stdout: Capture
    _stderr: Capture
    timed_out: bool = False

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


def keep_inherited_descriptors_to_ourselves() -> None:
    """uvloop ignores close_fds, so a lock or a pipe that we were started with would leak."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):  # The listing's own is closed by now.
                os.set_inheritable(descriptor, False)


@functools.cache
def _dev_null() -> int:
    return os.open(os.devnull, os.O_RDONLY)


class ProcessGroup:
    """A child, and everything that it starts."""

    def __init__(
        self, leader: asyncio.subprocess.Process, watchdog: Watchdog, kill_at: float | None
    ) -> None:
        self.leader = leader
        self._watchdog = watchdog
        self._entry: int | None = watchdog.watch(leader.pid, kill_at)

    @classmethod
    async def start(
        cls, argv: Sequence[str], watchdog: Watchdog, kill_at: float | None = None, **how: Any
    ) -> ProcessGroup:
        async def spawn() -> ProcessGroup:
            leader = await asyncio.create_subprocess_exec(*argv, start_new_session=True, **how)
            return cls(leader, watchdog, kill_at)

        if kill_at and boot_clock() > kill_at:  # The worker was frozen, or its machine asleep.
            raise TimeoutError
        watchdog.start()
        # Cancelled halfway, asyncio would kill the child alone, and never tell us its id.
        spawning = asyncio.ensure_future(spawn())
        try:
            return await asyncio.shield(spawning)
        except asyncio.CancelledError:
            with contextlib.suppress(OSError):
                await (await spawning).stop()
            raise

    def set_deadline(self, kill_at: float | None) -> None:
        if self._entry is not None:
            self._watchdog.write(self._entry, self.leader.pid, kill_at)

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


async def run_program(
    argv: Sequence[str],
    *,
    stdin: bytes,
    env: Mapping[str, str],
    cwd: str,
    max_stdout_bytes: int,
    watchdog: Watchdog,
    kill_at: float | None = None,
    timeout_s: float | None = None,
    on_line: Callable[[str], object] | None = None,
    live: Transcript | None = None,
) -> Finished:
    """Runs a program to its end. Whatever it leaves running is killed, on cancellation too."""
    pipes: list[Input | Output] = []
    lines, timed_out = Lines(on_line) if on_line else None, False

    def watch_pipes() -> None:
        for pipe in pipes:
            pipe.watch()

    # Watching costs twenty system calls, which a program that is over by then doesn't need.
    timer = asyncio.get_running_loop().call_later(_WATCH_PIPES_AFTER_S, watch_pipes)
    try:
        pipes.append(out := Output(max_stdout_bytes, lines, live))
        pipes.append(err := Output(_STDERR_BYTES, live=live))
        if stdin:
            pipes.append(Input(stdin))
        group = await ProcessGroup.start(
            argv,
            watchdog,
            kill_at,
            stdin=pipes[-1].theirs if stdin else _dev_null(),
            stdout=out.theirs,
            stderr=err.theirs,
            env=env,
            cwd=cwd,
        )
        try:
            exiting = group.leader.wait()
            await (exiting if timeout_s is None else asyncio.wait_for(exiting, timeout_s))
        except TimeoutError:
            timed_out = True
            await group.stop()
        except asyncio.CancelledError:
            await group.stop()
            raise
        group.kill()
    finally:
        timer.cancel()
        for pipe in pipes:
            pipe.close()
    if lines:
        lines.end()
    assert group.leader.returncode is not None
    return Finished(group.leader.returncode, out.capture, err.capture, timed_out)
