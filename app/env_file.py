"""Reads a .env file. Where it could be taken for something else than was meant, it is refused."""

import os
import pwd
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from app.errors import StartupError

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]")
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
# Those that a shell, or Laravel, would fill in. A $ elsewhere may be part of a password.
_EXPANSION = re.compile(r"\$\{\w+(:?-[^}]*)?\}|\A\$\(.*\)\Z|\A`.*`\Z|(\A|,)\$[A-Z_]+(/|\Z)")
_WRAPPED = re.compile(r"""(["']).*\1""")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e\u00ab"


def read_env_file(path: Path, settings: Collection[str]) -> dict[str, str]:
    """Skips no line, unlike dotenv's own loader. `settings` are the names whose values we read."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            from dotenv.parser import parse_stream  # Only here, to keep an idle worker small.

            lines = list(parse_stream(file))
    except FileNotFoundError:
        if (misnamed := Path(f"{path}.txt")).exists():
            raise StartupError(f"{misnamed} is not read; rename it to {path.name}") from None
        return {}
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8; save it as UTF-8") from None
    except OSError as error:
        raise StartupError(
            f"{path}: {error.strerror}; it must be a file that you can read"
        ) from None
    if any("\0" in line.original.string for line in lines):
        raise StartupError(f"{path} has NUL bytes, as UTF-16 does; save it as UTF-8")
    names, values = {line.key for line in lines}, {}
    for key, value, (text, first_line), is_broken in lines:
        problem = None
        if is_broken or (key and value is None):
            problem = "write NAME=value, and close any quotes"
        elif key and value is not None:
            values[key] = value
            if stray := _NOT_IN_A_NAME.search(key):
                problem = f"the name has {stray[0]!a} in it; write NAME=value"
            elif key.upper() in settings and key.upper() not in names:
                problem = f"{key} would be ignored; write it in capitals: {key.upper()}"
            elif key in settings:
                problem = _doubt_about(key, value, is_literal=bool(_SINGLE_QUOTED.match(text)))
        if problem:
            number = first_line + text[: len(text) - len(text.lstrip())].count("\n")
            raise StartupError(f"{path}, line {number}: {problem}")
    return values


def _doubt_about(name: str, value: str, *, is_literal: bool) -> str | None:
    if value.startswith(tuple(_CURLY_QUOTES)):
        return f'{name} has curly quotes; type plain ones ("), or none'
    if re.search(r"[\x00-\x1f]", value.strip()):
        return (
            f"{name} has a line break, a tab or a \\ escape; put it on one line, in single quotes"
        )
    if re.search("[\xa0\u200b\u2060\ufeff]", value.strip()):
        return f"{name} has an invisible character or a no-break space; type it again"
    if not is_literal and _EXPANSION.search(value):
        return f"{name} would not be filled in; write its value out, or put it in single quotes"
    return None


def check_inherited(environment: Mapping[str, str], settings: Collection[str]) -> None:
    """Other readers of .env leave in a value what we would have taken off."""
    fix = "take that out of the file, or let Towline read .env itself"
    for name in sorted(set(settings).intersection(environment)):
        value = environment[name].strip()
        if _WRAPPED.fullmatch(value):
            raise StartupError(
                f"{name} has quotes in it, as docker's --env-file leaves them; {fix}"
            )
        if re.search(r"\s#\s", value):
            raise StartupError(f"{name} has a comment in it, as EnvironmentFile= leaves one; {fix}")


def refuse_root_in_anothers_folder(path: Path = Path(".env")) -> None:
    """What root made there, the service could not write."""
    if os.geteuid() == 0 and path.exists() and (owner := path.stat().st_uid):
        user = next((one.pw_name for one in pwd.getpwall() if one.pw_uid == owner), f"'#{owner}'")
        raise StartupError(f"{path} belongs to {user}; run this as that user, with: sudo -u {user}")
