"""An attempt's private folder, and the files in it."""

import os
import re
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

from app.jobs.failures import JobError
from app.wire import FILE_ROLE, MAX_FILES

_EXTENSION = re.compile(r"(\.tar)?\.[A-Za-z0-9]{1,10}\Z")


class Output(NamedTuple):
    path: Path
    name: str  # What a download calls it.


class Scratch:
    """A file's own name never reaches the disk, but for an extension of letters and digits."""

    def __init__(self, parent: Path, job_id: int) -> None:
        parent.mkdir(mode=0o700, exist_ok=True)
        self._folder = tempfile.TemporaryDirectory(
            prefix=f"{job_id}-", dir=parent, ignore_cleanup_errors=True
        )
        self.path = Path(self._folder.name)
        self.inputs: dict[str, Path] = {}
        self.outputs: dict[str, Output] = {}

    def add_input(self, role: str, name: str) -> Path:
        self.inputs[role] = self._place("in", len(self.inputs), role, name)
        return self.inputs[role]

    def add_output(self, role: str, name: str) -> Path:
        if role not in self.outputs and len(self.outputs) == MAX_FILES:
            raise JobError(
                f"a job may have {MAX_FILES} outputs; put more in an archive", fatal=True
            )
        number = list(self.outputs).index(role) if role in self.outputs else len(self.outputs)
        shown = name.encode(errors="replace").decode().replace("\0", "_")[-1000:] or role
        self.outputs[role] = Output(self._place("out", number, role, shown), shown)
        return self.outputs[role].path

    def keep_written_outputs(self) -> None:
        """A link does not count: it could name any file that the worker can read."""
        self.outputs = {role: one for role, one in self.outputs.items() if _is_plain(one.path)}

    def remove(self) -> None:
        self._folder.cleanup()

    def _place(self, side: str, number: int, role: str, name: str) -> Path:
        if not re.fullmatch(FILE_ROLE, role):
            raise JobError("a file's role must be up to 64 letters, digits, _ and -", fatal=True)
        (self.path / side).mkdir(exist_ok=True)
        extension = found[0] if (found := _EXTENSION.search(name)) else ""
        return self.path / side / f"{number}-{role}{extension}"  # Some disks ignore case.


def _is_plain(path: Path) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode) and not path.parent.is_symlink()
    except OSError:
        return False
