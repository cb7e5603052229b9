"""The file in which handlers say what they did. All append to it, so its order is that of time."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path


@dataclass(slots=True)
class Run:
    """One call of a handler."""

    id: str
    job_id: int
    type: str
    attempt: int
    worker: str
    began_at: float  # By the wall clock, which Postgres shares.
    first_line: int
    last_line: int
    ended: bool = False


def append(path: str, *words: object) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, f"{' '.join(map(str, words))}\n".encode())
    finally:
        os.close(descriptor)


class Journal:
    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self.runs: dict[str, Run] = {}
        self.by_job: dict[int, list[Run]] = defaultdict(list)
        self._offset = self._lines = 0

    def catch_up(self) -> list[Run]:
        """Reads the new lines, and returns the runs that they begin."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            whole = b"".join(file.read().rpartition(b"\n")[:2])
        self._offset += len(whole)
        begun = []
        for line in whole.decode().splitlines():
            self._lines += 1
            match line.split():
                case ["begin", run_id, job_id, job_type, attempt, worker, at]:
                    facts = int(job_id), job_type, int(attempt), worker, float(at)
                    run = self.runs[run_id] = Run(run_id, *facts, self._lines, self._lines)
                    self.by_job[run.job_id].append(run)
                    begun.append(run)
                case ["alive" | "end" as event, run_id]:
                    self.runs[run_id].last_line = self._lines
                    self.runs[run_id].ended |= event == "end"
                case _:
                    raise ValueError(f"{self.path} has a broken line: {line!r}")
        return begun
