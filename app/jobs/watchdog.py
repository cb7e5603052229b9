"""Kills the worker's process groups when the worker dies, even by SIGKILL.

The worker keeps the groups' ids in a file that has no name. The watchdog sleeps on a pipe from the
worker, and reads that file only once the pipe has closed, so a job's start and end never wake it.
"""

import os
import subprocess
import tempfile
from typing import IO

# Its stdout is the file. A service manager may send TERM to every process, and the worker outlasts
# that by its grace period.
_SCRIPT = "trap '' TERM HUP INT; read -r _; read -r groups <&1; kill -s KILL -- $groups"
_ENTRY_BYTES = 12


class Watchdog:
    """Starts with the first child, so a worker that runs none has no extra process."""

    def __init__(self) -> None:
        self._started: tuple[IO[bytes], subprocess.Popen[bytes]] | None = None
        self._free: list[int] = []
        self._entries = 0

    def start(self) -> None:
        if self._started is None:
            table = tempfile.TemporaryFile()  # noqa: SIM115
            process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "towline-watchdog"],
                stdin=subprocess.PIPE,
                stdout=table,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
            self._started = table, process

    def watch(self, group_id: int) -> int:
        """Returns the entry to give to `forget`."""
        if not self._free:
            self._free.append(self._entries)
            self._entries += 1
        entry = self._free.pop()
        self._write(entry, b"-%d" % group_id)
        return entry

    def forget(self, entry: int) -> None:
        self._write(entry, b"")
        self._free.append(entry)

    def close(self) -> None:
        if self._started:
            table, process = self._started
            self._started = None
            process.communicate()
            table.close()

    def _write(self, entry: int, text: bytes) -> None:
        if self._started:
            os.pwrite(self._started[0].fileno(), text.ljust(_ENTRY_BYTES), entry * _ENTRY_BYTES)
