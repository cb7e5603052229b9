"""Parses a TOML file. tomllib says where a mistake is; this adds what it probably is."""

import re
import tomllib
from pathlib import Path
from typing import Any

from app.errors import StartupError

# What the line has, and the fix. The line is not quoted, since it may have a secret.
_SLIPS = (
    (
        r"[\xa0\u200b\u2060\ufeff]",
        "it has a no-break space or an invisible character; type it again",
    ),
    (r"[=\[,{]\s*[\u2018\u2019\u201c\u201d\u201e]", 'it has curly quotes; type plain ones (")'),
    (r"=\s*(?i:true|false|yes|no|on|off)\b", "write true or false, in small letters"),
    (r"=\s*(?i:none|null)\b", "to leave an option unset, leave its line out"),
    (r"^\s*(//|;)", "start a comment with #"),
    (r"^\s*```", "take out the ``` lines"),
    (r"^\s*[\w-]+\s*:", "write name = value, with no colon"),
    (r"^\s*[\w-]+\s*=\s*[\d.]+\s*[A-Za-z]", 'write seconds with no unit, and a size as "2G"'),
    (r"^\s*[\w-]+\s*=\s*\[?\s*[A-Za-z/~]", "put text in quotes"),
    (r"=\s*\{[^}]*$", "keep { ... } on one line"),
)


def parse_toml(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise StartupError(f"{file} is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise StartupError(f"{file} has NUL bytes, as UTF-16 does; save it as UTF-8")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{file} is not valid TOML: {error}{_hint(str(error), text)}") from None


def _hint(error: str, text: str) -> str:
    if "Unescaped" in error or "hex value" in error:
        return "; put a pattern or a path in single quotes: '\\d+'"
    if error.startswith("Cannot"):
        return "; it is there twice, so keep one"
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    return next((f"; {fix}" for slip, fix in _SLIPS if re.search(slip, line)), "")
