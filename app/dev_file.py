"""The file by which other commands find a running `towline dev`."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from app.settings import Settings

_NAME = "dev-web.json"
_SHARED = ("DATABASE_URL", "API_TOKEN", "ADMIN_TOKEN", "WORKER_TOKEN")


class RunningDev(msgspec.Struct):
    url: str
    folder: bytes  # Where it was started.
    settings: dict[str, str]

    @property
    def is_here(self) -> bool:
        return self.folder == os.getcwdb()


@contextlib.contextmanager
def announcing_dev(state_dir: Path, url: str, environment: Mapping[str, str]) -> Iterator[None]:
    """The lock shows that the port is still its own."""
    dev = RunningDev(url, os.getcwdb(), {name: environment[name].strip() for name in _SHARED})
    descriptor, name = tempfile.mkstemp(dir=state_dir)
    with open(descriptor, "wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(msgspec.json.encode(dev))
        os.replace(name, state_dir / _NAME)
        try:
            yield
        finally:
            file.truncate(0)


def running_dev(state_dir: Path) -> RunningDev | None:
    with contextlib.suppress(OSError, msgspec.DecodeError), (state_dir / _NAME).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return msgspec.json.decode(file.read(), type=RunningDev)
    return None


def beside_dev(environment: Mapping[str, str]) -> Mapping[str, str]:
    """With the settings of a `towline dev` in this folder, unless a database or a web is named."""
    if any(environment.get(name, "").strip() for name in ("DATABASE_URL", "WEB_API_BASE")):
        return environment
    dev = running_dev(Settings.read(environment).state_dir)
    if not (dev and dev.is_here):
        return environment
    return {**environment, **dev.settings, "WEB_API_BASE": dev.url, "REQUIRE_HTTPS": "false"}
