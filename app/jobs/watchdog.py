"""Kills the worker's process groups when the worker dies, or at a deadline while it is frozen.

The worker keeps the groups in a table, a file that has no name. The watchdog sleeps on a pipe from
the worker, so only a group with a deadline wakes it before that pipe closes.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from typing import IO

from app.jobs import watchdog_program
from app.jobs.watchdog_program import ENTRY
from app.settings import PRIVATE_NAMES

_LOOK_EVERY_S = 0.5


class Watchdog:
    """Starts with the first child, so a worker that runs none has no extra process."""

    def __init__(self) -> None:
        self._table: IO[bytes] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._free: list[int] = []
        self._entries = 0

    def start(self) -> None:
        self._table = self._table or tempfile.TemporaryFile()  # noqa: SIM115
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog_program.__file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self._table,
                stderr=subprocess.DEVNULL,
                env={
                    name: value for name, value in os.environ.items() if name not in PRIVATE_NAMES
                },
                start_new_session=True,
            )

    def watch(self, group_id: int, kill_at: float | None) -> int:
        """Returns the entry to give to `forget`. `kill_at` is on `boot_clock`."""
        if not self._free:
            self._free.append(self._entries)
            self._entries += 1
        entry = self._free.pop()
        self.write(entry, group_id, kill_at)
        return entry

    def forget(self, entry: int) -> None:
        self.write(entry, 0, None)
        self._free.append(entry)

    def write(self, entry: int, group_id: int, kill_at: float | None) -> None:
        if self._table:
            os.pwrite(self._table.fileno(), ENTRY.pack(group_id, kill_at or 0), entry * ENTRY.size)
            if kill_at:
                self._wake()

    def close(self) -> None:
        if self._table and self._process:
            self._process.communicate()
            self._table.close()
            self._table = self._process = None

    async def keep_alive_forever(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            if self._process and self._process.poll() is not None:  # Someone has killed it.
                self._process.communicate()
                self._process = None
                with contextlib.suppress(OSError):  # The next child tries again.
                    self.start()
                    self._wake()

    def _wake(self) -> None:
        if self._process and self._process.stdin:
            os.set_blocking(self._process.stdin.fileno(), False)
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(b"\n")
