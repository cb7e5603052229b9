"""Kills the worker's process groups when the worker dies, even by SIGKILL.

The worker keeps the groups' ids in a file that has no name. The watchdog, which is this module run
as a script, sleeps on a pipe from the worker and reads that file only once the pipe has closed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from typing import IO

_ENTRY_BYTES = 4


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
                [sys.executable, "-I", "-S", __file__, str(table.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[table.fileno()],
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
        self._write(entry, group_id)
        return entry

    def forget(self, entry: int) -> None:
        self._write(entry, 0)
        self._free.append(entry)

    def close(self) -> None:
        if self._started:
            table, process = self._started
            process.communicate()
            table.close()
            self._started = None

    def _write(self, entry: int, group_id: int) -> None:
        if self._started:
            data = group_id.to_bytes(_ENTRY_BYTES, sys.byteorder)
            os.pwrite(self._started[0].fileno(), data, entry * _ENTRY_BYTES)


def _watch(table: int) -> None:
    # A service manager may signal every process at once, and the worker may outlast that.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.buffer.read()
    for group_id in memoryview(os.pread(table, os.fstat(table).st_size, 0)).cast("i"):
        if group_id:
            with contextlib.suppress(OSError):
                os.killpg(group_id, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
