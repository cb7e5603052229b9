"""Which PHP versions this machine has."""

import glob
import os
import re
import subprocess

# Remi's and Homebrew's older versions are off PATH.
_USUAL_FOLDERS = (
    "/opt/remi/php*/root/usr/bin",
    "/opt/homebrew/opt/php*/bin",
    "/usr/local/opt/php*/bin",
)


def php_version(program: str) -> str | None:
    """Such as "8.3". None if it does not run."""
    code = 'echo PHP_MAJOR_VERSION, ".", PHP_MINOR_VERSION;'
    try:
        done = subprocess.run(
            [program, "-n", "-r", code], stdin=subprocess.DEVNULL, capture_output=True, timeout=10
        )
    except OSError, subprocess.TimeoutExpired:
        return None
    return done.stdout.decode() if re.fullmatch(rb"\d+\.\d+", done.stdout) else None


def installed_php() -> dict[str, str]:
    """Each version's program. A versioned name is best: plain `php` changes with upgrades."""
    folders = [*map(glob.escape, filter(os.path.isabs, os.get_exec_path())), *_USUAL_FOLDERS]
    programs = [
        path
        for folder in folders
        for path in sorted(glob.glob(f"{folder}/php*"))
        if re.fullmatch(r"php(\d\.?\d+)?", os.path.basename(path))
    ]
    found: dict[str, str] = {}
    for program in sorted(programs, key=lambda path: not re.search(r"php@?\d", path)):
        if version := php_version(program):
            found.setdefault(version, program)
    return dict(sorted(found.items()))
