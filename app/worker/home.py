"""The folder that each start of a worker has to itself, and taking over those of dead workers."""

import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from app.disk import make_folders, sync
from app.errors import StartupError

log = logging.getLogger("towline.worker")


class Home:
    """STATE_DIR/workers/<instance> has `scratch`, and `spool-<cluster>` once the web has answered.

    It is locked while its worker lives, so a folder that can be locked is a dead worker's.
    """

    def __init__(self, state_dir: Path, instance: int) -> None:
        self._all = state_dir / "workers"
        self.path = self._all / str(instance)
        self.scratch = self.path / "scratch"
        self._held = contextlib.ExitStack()

    def open(self) -> None:
        """Clears what dead workers had been working on, whether or not the web can be reached."""
        with _blaming_state_dir():
            make_folders(self._all, mode=0o700)
            with _locked(self._all, wait=True):
                for folder in self._of_the_dead():
                    self._remove(folder / "scratch" if _spools(folder) else folder)
                make_folders(self.path, mode=0o700)
                self._held.enter_context(_locked(self.path, wait=False))

    def inherit(self, cluster: str) -> tuple[Path, list[int]]:
        """This worker's spool, with those of this web's dead workers in it; and who they were."""
        spool, dead = self.path / f"spool-{cluster}", []
        with _blaming_state_dir(), _locked(self._all, wait=True):
            make_folders(spool)
            for folder in self._of_the_dead():
                if (theirs := folder / spool.name).is_dir() and folder.name.isdigit():
                    for file in theirs.iterdir():
                        file.rename(spool / file.name)
                    sync(spool)
                    self._remove(folder)
                    dead.append(int(folder.name))
                elif _has_results(folder):
                    log.warning("%s has results for another web, and is left as it is", folder)
        return spool, dead

    def close(self) -> None:
        with self._held, contextlib.suppress(OSError), _locked(self._all, wait=True):
            self._remove(self.scratch if _has_results(self.path) else self.path)

    def _of_the_dead(self) -> Iterator[Path]:
        for folder in list(self._all.iterdir()):
            if folder.is_dir():
                with contextlib.suppress(BlockingIOError), _locked(folder, wait=False):
                    yield folder

    def _remove(self, folder: Path) -> None:
        """Unlike a plain rmtree, this also gets through what a program made read-only."""
        shutil.rmtree(folder, ignore_errors=True)  # First, since a full disk has no room for more.
        if folder.exists():
            with tempfile.TemporaryDirectory(dir=self._all, ignore_cleanup_errors=True) as doomed:
                folder.rename(doomed)


def _spools(home: Path) -> list[Path]:
    return list(home.glob("spool-*"))


def _has_results(home: Path) -> bool:
    return any(home.glob("spool-*/*.json"))


@contextlib.contextmanager
def _blaming_state_dir() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"STATE_DIR: {error}; set it to a folder that you can write") from None


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
