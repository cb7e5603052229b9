"""Confines a program that reads an untrusted file: what it may see, and how it is started.

It reads the system's programs, libraries and fonts, writes only its scratch folder, and has no
network. The kernel enforces that: through sandbox_linux.py on Linux, and sandbox-exec on macOS.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

_LAUNCHER = str(Path(__file__).with_name("sandbox_linux.py"))
# Never a whole prefix: applications and their settings live in /usr/src, /usr/local and /opt too.
_IN_A_PREFIX = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "pyvenv.cfg"),
    *("etc/fonts", "fonts", "var/cache/fontconfig"),
    *("program", "presets"),  # LibreOffice's own packages.
)
_SYSTEM = (
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/locale.alias", "/etc/papersize"),
    *("/etc/libreoffice", "/var/lib/libreoffice", "/var/spool/libreoffice"),
    *("/dev/zero", "/dev/random", "/dev/urandom"),
    *("/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu", "/nix/store"),
    *("/System/Library", "/System/Volumes/Preboot/Cryptexes", "/Library/Fonts"),
    *("/private/var/db/dyld", "/private/var/db/timezone"),
)
_MACOS_RULES = """
(version 1)
(deny default)
(allow process-fork process-exec sysctl-read file-read-metadata)
(allow signal (target same-sandbox))
(allow mach-lookup (global-name-prefix "com.apple.fonts" "com.apple.FontObjectsServer"))
(allow file-read* (literal "/"))
(allow file-read* file-write* (literal "/dev/null") (subpath (param "SCRATCH")))
(deny file-write-create (vnode-type SYMLINK))
(allow file-write* network-bind (regex #"^/private/tmp/OSL_PIPE_"))
"""


def confined(argv: Sequence[str], scratch: Path) -> list[str]:
    """The command that runs `argv` confined. `argv[0]` is the program's absolute path."""
    scratch = scratch.resolve()
    readable = _readable(Path(argv[0]), scratch)
    if sys.platform == "darwin":
        names = {f"READ{number}": path for number, path in enumerate(readable)}
        rules = "".join(f'(allow file-read* (subpath (param "{name}")))' for name in names)
        values = [f"-D{name}={path}" for name, path in {"SCRATCH": scratch, **names}.items()]
        return ["/usr/bin/sandbox-exec", *values, "-p", _MACOS_RULES + rules, *argv]
    return [sys.executable, "-I", "-S", _LAUNCHER, str(scratch), *readable, "--", *argv]


@functools.cache
def why_unavailable() -> str | None:
    """Tries it, since a container or a boot option can take away what the kernel has."""
    with tempfile.TemporaryDirectory() as scratch:
        argv = confined(["/bin/sh", "-c", ":"], Path(scratch))
        try:
            tried = subprocess.run(argv, cwd=scratch, env={}, capture_output=True, text=True)
        except OSError as error:
            return f"the sandbox cannot start: {error}"
    if tried.returncode:
        return tried.stderr.strip() or f"the sandbox cannot start: exit code {tried.returncode}"
    return None


def _readable(program: Path, scratch: Path) -> list[str]:
    home = Path(os.path.realpath(os.path.expanduser("~")))
    private = (home, home / ".local", Path.cwd(), scratch)
    return [
        str(part) for path in _installed(program, private[:-1]) for part in _without(path, private)
    ]


@functools.lru_cache(maxsize=64)
def _installed(program: Path, private: tuple[Path, ...]) -> set[Path]:
    """The system's files, and those that were installed with this program."""
    real = program.resolve()
    own = {path.parent.parent.resolve() for path in (program, real)}.difference(private)
    prefixes = {Path("/"), Path("/usr"), Path("/usr/local"), *own}
    paths: list[str | Path] = [real, *_SYSTEM, os.environ.get("TESSDATA_PREFIX", "")]
    if str(program) == sys.executable:
        prefixes.add(Path(sys.base_prefix))
        paths += [path for path in sys.path if path.endswith("-packages")]
    paths += [prefix / name for prefix in prefixes for name in _IN_A_PREFIX]
    # Homebrew keeps each library beside the program's own prefix, and a macOS app is one bundle.
    paths += [path for path in real.parents if path.name == "Cellar" or path.suffix == ".app"]
    return {Path(path).resolve() for path in paths if os.path.exists(path)}


def _without(path: Path, private: Sequence[Path]) -> Iterator[Path]:
    """A rule has no exceptions, so a folder that holds a private one is given entry by entry."""
    inside = f"{path}/"
    closed = {
        f"{it}/"[len(inside) :].split("/")[0] for it in private if f"{it}/".startswith(inside)
    }
    if not closed:
        yield path
    elif "" not in closed:
        yield from (it for it in path.iterdir() if it.name not in closed and not it.is_symlink())
