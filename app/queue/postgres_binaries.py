"""Finds Postgres's programs for the embedded server, or fetches them from conda-forge."""

import asyncio
import fcntl
import glob
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from app.errors import StartupError

log = logging.getLogger(__name__)

OLDEST_MAJOR = 15
FETCHED_MAJOR = 17
# Debian and Homebrew keep the server's programs off PATH.
USUAL_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
)
# Root's own cache folder is out of reach of the user that runs its server.
ROOT_CACHE = Path("/var/cache/towline")
_VERSION = re.compile(r"\(PostgreSQL\) (\d+)")


class RunAs(TypedDict, total=False):
    """The `subprocess` arguments that switch to the server's user; empty to stay as we are."""

    user: int
    group: int
    extra_groups: list[int]


def find_binaries(major: int | None, run_as: RunAs) -> Path:
    """A folder with `postgres` and `initdb`. `major` is that of the data, if there is any yet."""
    for folder in _installed_folders():
        found = _runnable_major(folder, run_as)
        if found is not None and found >= OLDEST_MAJOR and major in (None, found):
            return folder

    major = major or FETCHED_MAJOR
    prefix = _cache_folder() / f"postgresql-{major}"
    try:
        install_from_conda_forge(f"postgresql={major}", prefix)
    except StartupError as error:
        raise StartupError(
            f"The embedded database needs Postgres {major}, and found none that it can run. "
            f"{error} Or install Postgres {major}, or set DATABASE_URL to a server's URL."
        ) from error
    if _runnable_major(prefix / "bin", run_as) != major:
        raise StartupError(
            f"User {run_as.get('user', os.geteuid())} cannot run the Postgres in {prefix}. Check "
            "that this user can reach the folder, or delete it to have it fetched again."
        )
    return prefix / "bin"


def find_client(program: str, major: int) -> Path:
    """pg_dump or pg_restore. An older one refuses the server, and a newer one writes newer SQL."""
    folders = [*_installed_folders(), *_cache_folder().glob("postgresql-*/bin")]
    found = []
    for path in filter(
        None, map(shutil.which, [*(f"{one}/{program}" for one in folders), program])
    ):
        answer = subprocess.run([path, "--version"], capture_output=True, text=True)
        if (version := _VERSION.search(answer.stdout)) and int(version[1]) >= major:
            found.append((int(version[1]), Path(path)))
    if not found:
        raise StartupError(
            f"the server is Postgres {major}, and there is no {program} as new; "
            f"install Debian's postgresql-client-{major}"
        )
    return min(found, key=lambda one: one[0])[1]


def _installed_folders() -> Iterator[Path]:
    if postgres := shutil.which("postgres"):
        yield Path(postgres).resolve().parent
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        if answer.returncode == 0:
            yield Path(answer.stdout.strip())
    for pattern in USUAL_FOLDERS:
        yield from map(Path, sorted(glob.glob(pattern), reverse=True))


def _runnable_major(folder: Path, run_as: RunAs) -> int | None:
    """None unless the folder holds a server that the server's user is able to run."""
    try:
        answer = subprocess.run(
            [folder / "postgres", "--version"], capture_output=True, text=True, cwd="/", **run_as
        )
    except OSError:
        return None
    version = _VERSION.search(answer.stdout)
    return int(version[1]) if version and (folder / "initdb").exists() else None


def _cache_folder() -> Path:
    if os.geteuid() != 0:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "towline"
        return folder.absolute()
    if not ROOT_CACHE.exists():
        ROOT_CACHE.mkdir(parents=True, exist_ok=True)
        ROOT_CACHE.chmod(0o755)  # Whatever the umask.
    return ROOT_CACHE


def install_from_conda_forge(spec: str, prefix: Path) -> None:
    """Install a package and its libraries in `prefix`, unless a whole install is there."""
    # Packages have their prefix written into them, so they cannot be staged and renamed.
    complete = prefix / ".complete"
    if complete.exists():
        return
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if complete.exists():  # Another process did it while we waited.
            return
        shutil.rmtree(prefix, ignore_errors=True)
        asyncio.run(_fetch(spec, prefix))
        # rattler's folders follow the umask, and its files are writable by their group.
        for path in (prefix, *prefix.rglob("*")):
            if not path.is_symlink():
                path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
        complete.touch()


async def _fetch(spec: str, prefix: Path) -> None:
    try:
        import rattler
    except ImportError as error:
        raise StartupError(
            'To have it fetched, install Towline with its "postgres" extra: '
            'run `pip install ".[postgres]"` in a clone.'
        ) from error

    log.info("Fetching %s from conda-forge into %s; this happens once", spec, prefix)
    downloads = prefix / ".downloads"
    try:
        packages = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(packages, prefix, cache_dir=downloads, show_progress=False)
    except Exception as error:  # rattler's errors have no base class of their own.
        raise StartupError(
            f"Fetching {spec} from conda-forge failed ({' '.join(str(error).split())}). "
            "Check the network and the free disk space, and try again."
        ) from error
    finally:
        shutil.rmtree(downloads, ignore_errors=True)
