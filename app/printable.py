"""Users' text, made safe to show in a terminal."""

import re

# What a terminal would obey, what would reorder the text around it, and what has no UTF-8.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep: str = "") -> str:
    """With each control character written out as JSON would escape it."""
    return _CONTROLS.sub(lambda c: c[0] if c[0] in keep else f"\\u{ord(c[0]):04x}", text)
