"""Faults of the worker's machine, which must not be taken for faults of the document."""

import errno
import os
import re
import shutil
from pathlib import Path

from app.jobs.failures import JobError
from app.jobs.process import Finished

_NEARLY_FULL_BYTES = 16 * 2**20
_WRITE_FAILED = r"(?m)[:\]] (No space left on device|Disk quota exceeded)$"


def not_installed(what: str, package: str) -> JobError:
    """Not fatal: another worker may have it, and so may this one by the next attempt."""
    return JobError(f"this file needs {what}, which the worker lacks; install Debian's {package}")


def check_machine(scratch: Path, program: str, done: Finished, *, failed: bool) -> None:
    """Raises what is worth a retry. `failed` is for a failure that does not point at the file."""
    # Also after a success, as some programs do not notice that a write has failed.
    if shutil.disk_usage(scratch).free < _NEARLY_FULL_BYTES or re.search(
        _WRITE_FAILED, done.stderr
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if failed:
        what = "was killed, or crashed" if done.code < 0 else "failed"
        raise JobError(
            f"{program} {what} (code {done.code}); see the worker's log"
        ) from RuntimeError(done.output)
