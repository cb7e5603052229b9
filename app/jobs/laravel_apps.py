"""Laravel apps on this machine: which folders count as one, and what each runs with."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import msgspec

from app.settings import DOTENV_VALUES, SETTING_NAMES

_OUR_FOLDER = Path(__file__).resolve().parents[2]
_SEARCH_DEPTH = 5
_POSTGRES_SECRETS = ("PGPASSWORD", "PGPASSFILE")  # DATABASE_URL may rely on them.
_DOTENV_NAME = re.compile(r"""^[ \t]*(?:export[ \t]+)?["']?([\w.]+)["']?[ \t]*(?:=|$)""", re.M)
_VERSION = re.compile(r"(<=|<|!=|<>)?\s*v?(?<![\d.])(\d+\.\d+)(?:\.(\d+))?")


class BadPath(Exception):
    """Its text leads with the cause, since the client shows only the start of it."""


class NoSuchApp(BadPath):
    pass


def check_text(root: Path | None, path: str, slug: str) -> str:
    """What can be told without the disk. Returns the path in its plain form."""
    if root is None:
        raise BadPath("QUEUE_WORKER_ALLOWED_ROOT is not set on the hub, so no path is allowed")
    plain = PurePosixPath(path)
    if not plain.is_absolute() or ".." in plain.parts or not plain.is_relative_to(root):
        raise BadPath(f"path is outside QUEUE_WORKER_ALLOWED_ROOT: {path}")
    if plain.name != slug:
        raise BadPath(f"slug must be the name of the app's folder, {plain.name}, not {slug}")
    return str(plain)


def check_folder(root: Path | None, path: str, slug: str) -> str:
    """Returns the real path."""
    if root is None:
        return check_text(root, path, slug)
    if not os.path.isdir(real_root := os.path.realpath(root)):
        raise BadPath(f"QUEUE_WORKER_ALLOWED_ROOT does not exist on the hub: {root}")
    try:
        if not os.path.isabs(path):
            raise BadPath(f"path must be absolute: {path}")
        real = Path(os.path.realpath(path, strict=True))
    except FileNotFoundError, NotADirectoryError:
        raise NoSuchApp(f"path does not exist: {path}") from None
    except OSError as error:
        raise BadPath(f"path cannot be resolved ({error.strerror}): {path}") from None
    if not real.is_relative_to(real_root):
        raise BadPath(f"path is outside QUEUE_WORKER_ALLOWED_ROOT: {path}")
    if real in (_OUR_FOLDER, Path.cwd()):
        raise BadPath(f"path is the hub's own folder, not an app's: {path}")
    if not os.path.isfile(real / "artisan"):
        raise BadPath(f"path has no artisan file: {path}")
    return check_text(Path(real_root), str(real), slug)


def is_under(root: Path | None, path: str) -> bool:
    """Whether a real path could be one of this machine's apps."""
    return root is not None and Path(path).is_relative_to(os.path.realpath(root))


def find_apps(folder: str, depth: int = _SEARCH_DEPTH) -> Iterator[str]:
    """Raises OSError if `folder` itself cannot be read, which is not the same as having no apps."""
    with os.scandir(folder) as entries:
        inner = [one.path for one in entries if one.is_dir(follow_symlinks=False)]
    if is_app := os.path.isfile(os.path.join(folder, "artisan")):
        yield folder
    for path in inner if depth and not is_app else ():
        if os.path.basename(path) not in (".git", "node_modules", "vendor"):
            try:
                yield from find_apps(path, depth - 1)
            except OSError:
                continue


def choose_php(app: str, binaries: Mapping[str, str]) -> str:
    """Raises LookupError, with the fix. Never cached: a deploy can change composer.json."""
    try:
        text = Path(app, "composer.json").read_text(encoding="utf-8-sig")
        constraint = msgspec.json.decode(text)["require"]["php"]
        found = _VERSION.findall(constraint)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        problem = getattr(error, "strerror", None) or "it is not valid JSON"
        raise LookupError(f"its composer.json cannot be read: {problem}") from None
    except KeyError, TypeError:
        raise LookupError('its composer.json has no "require": {"php": ...}') from None
    # "<8.3" names 8.3 only to rule it out.
    named = [one for sign, one, patch in found if sign in ("", "<=") or patch.strip("0")]
    for version in named:
        if version in binaries:
            return binaries[version]
    raise LookupError(
        f'its composer.json asks for PHP "{constraint[:100]}", which names no version in '
        f"QUEUE_WORKER_PHP_BINARIES ({', '.join(binaries) or 'it is not set'})"
    )


def child_environment(app: str, secrets: frozenset[str]) -> dict[str, str]:
    """Ours, less what is secret, and what would beat the app's own .env."""
    try:
        theirs = Path(app, ".env").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        theirs = ""
    withheld = {*_DOTENV_NAME.findall(theirs), *DOTENV_VALUES, *SETTING_NAMES, *_POSTGRES_SECRETS}
    withheld |= secrets
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper() == "PATH"
        or not (name in withheld or name.startswith(("QUEUE_WORKER_", "TOWLINE_")))
    }
