"""Each app's compiled PHP, kept from one job to the next in opcache's file cache.

Opcache trusts an entry while its source has the same mtime, which a deploy can keep. So one job
fills a new folder, of which only the entries whose sources held still meanwhile are kept. Later
jobs add nothing to it, and get it only if every source still has its inode and its ctime, which
no deploy can set.
"""

import asyncio
import contextlib
import functools
import os
import re
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from app.limits import MIB
from app.streams import in_thread, settled

SETTLE_S = 2.0  # Some disks keep times to the second, and a write sets them before it is done.
MAX_APP_BYTES, MAX_BYTES = 64 * MIB, 512 * MIB
IDLE_S = 3600
# Filling costs about a job's start. It is done again for the files that other jobs load.
FEW_RUNS, MANY_RUNS = 10, 500

_OURS = str(Path(__file__).parent)  # Loaded before it can check the cache, so never from there.
_SETUP = "php"  # The child describes PHP in this file, and removes it if PHP has changed.
# These have this machine's clock, hide no change behind a cache, and set ctime on a rename.
_EXACT_DISKS = {"btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_OFF = ["-dopcache.enable_cli=0"]  # A cache that php.ini sets up would have none of our checks.
_ON = [
    "-dopcache.enable_cli=1",
    "-dopcache.file_cache_only=1",
    "-dopcache.file_cache_consistency_checks=1",
    "-dopcache.validate_timestamps=1",  # For what a job rewrites while it runs.
    "-dopcache.enable_file_override=0",
    "-dopcache.save_comments=1",
    "-dopcache.preload=",
    "-dopcache.jit_buffer_size=0",
]

Stamp = tuple[int, int, int] | None  # None for a file that is not there.


def php_flags(folder: Path, *, fill: bool) -> list[str]:
    quoted = re.sub(r'["$\\]', r"\\\g<0>", str(folder))
    too_new_s = 2 if fill else sys.maxsize // 2  # Opcache stores no file that is younger.
    return [
        *_ON,
        f'-dopcache.file_cache="{quoted}"',
        f"-dopcache.file_update_protection={too_new_s}",
        f"-dtowline.cache={'fill' if fill else 'read'}",
    ]


@dataclass
class _Cache:
    folder: Path
    stamps: dict[str, Stamp]
    size: int
    holders: int = 1  # Its app, and each job on it. PHP does not start without the folder.

    def is_current(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self.stamps.items())

    def let_go(self) -> None:
        self.holders -= 1
        if not self.holders:
            in_thread(shutil.rmtree, self.folder, True)


@dataclass
class _App:
    cache: _Cache | None = None
    used_at: float = 0
    fill_after_runs: int = 0
    fill_after: float = 0
    is_filling: bool = False
    is_new: bool = True
    sealing: asyncio.Task[None] | None = None  # The loop holds tasks only weakly.

    def end_filling(self, cache: _Cache | None) -> None:
        # The first may have come straight after a deploy, when little could be kept.
        self.replace(cache, FEW_RUNS if self.is_new or not cache else MANY_RUNS)
        self.is_filling = self.is_new = False

    def replace(self, cache: _Cache | None, runs: int) -> None:
        if self.cache:
            self.cache.let_go()
        self.cache, self.fill_after_runs = cache, runs
        self.fill_after = time.monotonic() + SETTLE_S


class Caches:
    def __init__(self) -> None:
        self._apps: dict[tuple[str, str], _App] = {}

    @contextlib.asynccontextmanager
    async def flags(
        self, path: str, php: str, scratch: Callable[[], Path]
    ) -> AsyncIterator[list[str]]:
        """For one run of PHP. A cache is kept beside the scratch folder that it was filled in."""
        app = self._app(path, php)
        if app.cache and not app.cache.is_current():
            app.replace(None, FEW_RUNS)
        app.fill_after_runs -= 1
        if folder := self._folder_to_fill(app, path, scratch):
            since, app.is_filling, sealing = time.time() - SETTLE_S, True, None
            try:
                yield php_flags(folder, fill=True)
                with contextlib.suppress(OSError):
                    # Out of reach of anything that the job has forked and left running.
                    kept = folder.rename(folder.parent.with_name(f"opcache-{os.urandom(8).hex()}"))
                    # Not as part of the job, which is over, and must not be stopped now.
                    app.sealing = sealing = asyncio.create_task(_seal(app, kept, path, since))
            finally:
                if not sealing:
                    app.end_filling(None)
        elif cache := app.cache:
            cache.holders += 1
            try:
                yield php_flags(cache.folder, fill=False)
            finally:
                cache.let_go()
        else:
            yield _OFF

    def _app(self, path: str, php: str) -> _App:
        now = time.monotonic()
        for key, app in list(self._apps.items()):
            if now - app.used_at > IDLE_S and not app.is_filling:
                self._apps.pop(key).replace(None, 0)
        app = self._apps.setdefault((path, php), _App())
        app.used_at = now
        return app

    def _folder_to_fill(self, app: _App, path: str, scratch: Callable[[], Path]) -> Path | None:
        if app.is_filling or app.fill_after_runs >= 0 or time.monotonic() < app.fill_after:
            return None
        # Apps take turns, so pushing out the least recent would have every job fill a cache.
        taken = sum(
            MAX_APP_BYTES if other.is_filling else other.cache.size if other.cache else 0
            for other in self._apps.values()
            if other is not app
        )
        with contextlib.suppress(OSError):
            if taken + MAX_APP_BYTES <= MAX_BYTES and _is_on_exact_disk(path, _mounts()):
                (folder := scratch() / "opcache").mkdir()
                return folder
        app.fill_after_runs = FEW_RUNS
        return None


CACHES = Caches()


def _stamp(path: str) -> Stamp:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_ctime_ns, found.st_ino, found.st_dev


async def _seal(app: _App, folder: Path, path: str, since: float) -> None:
    cache, setup = None, str(folder / _SETUP)
    try:
        stamps, size = await settled(in_thread(_sift, folder, path, since))
        cache = _Cache(folder, stamps | {setup: _stamp(setup)}, size)
    except OSError:
        await in_thread(shutil.rmtree, folder, True)
    finally:
        app.end_filling(cache)


def _sift(folder: Path, app: str, since: float) -> tuple[dict[str, Stamp], int]:
    """Keeps the entries whose paths have led to the same bytes from `since` until now."""

    def is_recent(stamp: Stamp) -> bool:
        return stamp is None or stamp[0] >= since * 1e9

    @functools.cache
    def stayed(place: str) -> bool:
        """Moving a folder here changes it and its parent, but none of the files in it."""
        parent = os.path.dirname(place)
        moved = is_recent(_stamp(place)) and is_recent(_stamp(parent))
        return place == parent or (not moved and not os.path.islink(place) and stayed(parent))

    # An entry is <PHP's build id><the source's real path>.bin. Those of a phar match no file.
    sources = {
        entry: re.sub(r"\A/[0-9a-f]{32}(/.*)\.bin\Z|.+", r"\1", entry[len(str(folder)) :])
        for inner, _, names in os.walk(folder)
        for entry in (os.path.join(inner, name) for name in names)
    }
    if sources.pop(str(folder / _SETUP), None) is None:
        raise FileNotFoundError(_SETUP)
    stamps = {source: _stamp(source) for source in sources.values()}  # Before any `stayed`.
    artisan = os.path.join(app, "artisan")  # A new one may be a new app.
    kept, total, mounts = {artisan: stamps.get(artisan) or _stamp(artisan)}, 0, _mounts()
    for entry, source in sources.items():
        stamp, place, size = stamps[source], os.path.dirname(source), os.path.getsize(entry)
        is_sure = not is_recent(stamp) and stayed(place) and _is_on_exact_disk(source, mounts)
        if is_sure and place != _OURS and total + size <= MAX_APP_BYTES:
            kept[source] = stamp
            total += size
        else:
            os.unlink(entry)
    return kept, total


def _mounts() -> dict[str, str]:
    """The kind of disk at each mount point. Raises OSError, except on Linux."""
    lines = os.fsdecode(Path("/proc/self/mounts").read_bytes()).split("\n")[:-1]
    return {
        re.sub(r"\\(\d{3})", lambda octal: chr(int(octal[1], 8)), place): kind
        for _, place, kind, *_ in (line.split(" ") for line in lines)
    }


def _is_on_exact_disk(path: str, mounts: dict[str, str]) -> bool:
    while path not in mounts and path != "/":
        path = os.path.dirname(path)
    return mounts.get(path) in _EXACT_DISKS
