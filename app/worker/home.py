"""The folder that each start of a worker has to itself, under STATE_DIR."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from app.disk import make_folders
from app.errors import StartupError


class Home:
    """It is locked while its worker lives, so a folder that can be locked is a dead worker's."""

    def __init__(self, state_dir: Path, instance: int) -> None:
        self._all = state_dir / "workers"
        self.path = self._all / str(instance)
        self.scratch = self.path / "scratch"
        self._held = contextlib.ExitStack()

    def open(self) -> None:
        try:
            make_folders(self._all, mode=0o700)
            with _locked(self._all, wait=True):
                for folder in list(self._all.iterdir()):
                    with contextlib.suppress(BlockingIOError), _locked(folder, wait=False):
                        self._remove(folder)
                make_folders(self.path, mode=0o700)
                self._held.enter_context(_locked(self.path, wait=False))
        except OSError as error:
            raise StartupError(
                f"STATE_DIR: {error}; set it to a folder that you can write"
            ) from None

    def close(self) -> None:
        with self._held, _locked(self._all, wait=True):
            self._remove(self.path)

    def _remove(self, folder: Path) -> None:
        """Unlike rmtree, this also gets through what a program made read-only."""
        with tempfile.TemporaryDirectory(dir=self._all, ignore_cleanup_errors=True) as doomed:
            folder.rename(doomed)


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
