"""The watchdog's own process. Its stdin is a pipe from the worker, and its stdout the table."""

import os
import select
import signal
import struct
import time

ENTRY = struct.Struct("qd")  # A process group or 0, and when to kill it or 0.
_LOOK_EVERY_S = 0.25


def boot_clock() -> float:
    """It counts a machine's sleep, as the web's lease does, and nobody can set it."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _entries() -> list[tuple[int, float]]:
    table = os.pread(1, os.fstat(1).st_size, 0)
    return [entry for entry in ENTRY.iter_unpack(table) if entry[0]]


def _kill(group: int) -> None:
    try:  # noqa: SIM105 (importing contextlib would double this program's start)
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass


def main() -> None:
    # A service manager may send TERM to every process, and the worker outlasts that by its grace.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    timed: set[tuple[int, float]] = set()
    killed: set[tuple[int, float]] = set()
    while not select.select([0], [], [], _LOOK_EVERY_S if timed else None)[0] or os.read(0, 4096):
        timed = {entry for entry in _entries() if entry[1]}
        killed &= timed
        for entry in timed - killed:
            if boot_clock() > entry[1]:
                _kill(entry[0])
                killed.add(entry)
    for group, _ in _entries():
        _kill(group)


if __name__ == "__main__":
    main()
