"""The slips that people make when they type JSON, each with its fix."""

import re

CURLY_QUOTES = 'these are curly quotes; type straight ones (")'
_SLIPS = {
    r"True|False|None|TRUE|FALSE|NULL|Null": "write true, false and null in lower case",
    "'": "JSON takes double quotes, not single ones",
    "[\u2018-\u201f]": CURLY_QUOTES,
    "[\u00a0\u2000-\u200b\u202f\u3000\ufeff]": "this is not an ordinary space; type it again",
    "`": "remove the ``` lines around it",
    r"//|/\*|#": "JSON has no comments",
    r",?\s*[]}]": "a value is missing, or there is a comma too many",
    r"\\": "write each backslash in a text twice",
    r"[^\W\d]": "put names and texts in double quotes, and in a shell the whole in single ones",
}
_STRAY = re.compile(r"(?:invalid character|object keys must be strings) \(byte (\d+)\)")


def slip_at(rest: str) -> str | None:
    """`rest` starts where the parser stopped."""
    return next((fix for start, fix in _SLIPS.items() if re.match(start, rest)), None)


def with_slip(problem: str, text: str) -> str:
    """Adds the fix to msgspec's complaint about a stray character."""
    if not (stray := _STRAY.fullmatch(problem)):
        return problem
    rest = text.encode()[int(stray[1]) :][:16].decode(errors="ignore")
    return f"{problem}; {fix}" if (fix := slip_at(rest)) else problem
