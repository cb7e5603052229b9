"""Checks for both roles: the .env file and the disk."""

import difflib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from app.disk import spare_bytes
from app.doctor.findings import Finding, failed, ok, warning
from app.limits import GIB
from app.settings import DOTENV_VALUES, SETTING_NAMES

_NEAR = 0.88  # WORKER_CONCURENCY is a slip, and DB_HOST is somebody else's.


def check_dotenv(environment: Mapping[str, str]) -> Iterator[Finding]:
    if DOTENV_VALUES and os.stat(".env").st_mode & 0o006:
        yield warning(".env", "every user of this machine can read it", "chmod 600 .env")
    for name, value in DOTENV_VALUES.items():
        if name not in SETTING_NAMES and name != "SSL_CERT_FILE":
            for meant in difflib.get_close_matches(
                name, SETTING_NAMES - set(DOTENV_VALUES), 1, _NEAR
            ):
                yield warning(".env", f"{name} is not a setting", f"did you mean {meant}?")
        elif environment[name] != value and name != "APP_ROLE":
            detail = f"the environment has another {name}, which wins"
            yield warning(".env", detail, f"unset {name}, or take it out of .env")
    if (authority := environment.get("SSL_CERT_FILE")) and not os.access(authority, os.R_OK):
        detail = f"SSL_CERT_FILE is {authority}, which cannot be read"  # OpenSSL does not say.
        yield warning("settings", detail, "give the path of the authority's PEM file")


def check_disk(setting: str, folder: Path) -> Finding:
    there = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
    try:
        tempfile.TemporaryFile(dir=there).close()
    except OSError as error:
        fix = f"give it to this user, or set {setting} to a folder that you can write"
        return failed("disk", f"{there} cannot be written: {error.strerror}", fix)
    detail = f"{shutil.disk_usage(there).free / GIB:.1f} GiB free for {folder}"
    fix = f"make room, or set {setting} to a folder on a larger disk"
    if (spare := spare_bytes(there)) <= 0:
        return failed("disk", f"full: {detail}", fix)
    return warning("disk", f"only {detail}", fix) if spare < GIB else ok("disk", detail)
