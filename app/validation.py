"""Turns msgspec's complaints into messages that name the field and the fix."""

import re
import typing
from typing import Any

import msgspec

from app.errors import did_you_mean

_COMPLAINT = re.compile(r"(?P<what>.*?)(?: - at (?:`key` in )?`\$(?P<path>[^`]*)`)?", re.DOTALL)
_FIELD = re.compile(
    r"Object (?P<kind>contains unknown|missing required) field `(?P<name>.*)`", re.S
)


def explain(error: msgspec.ValidationError, expected: Any, *, whole: str) -> str:
    """`expected` is the type that was being decoded, and `whole` is what to call its root."""
    complaint = _COMPLAINT.fullmatch(str(error))
    assert complaint
    what, path = complaint["what"], (complaint["path"] or "").removeprefix(".")
    for name in re.findall(r"(?:^|\.)(\w+)", path):
        expected = _fields(expected).get(name)
    prefix = f"{path}." if path else ""

    if field := _FIELD.fullmatch(what):
        name = field["name"][:200]
        if field["kind"] == "contains unknown":
            return f"{prefix}{name} is not known; {did_you_mean(name, _fields(expected))}"
        description = _description(_fields(expected).get(name))
        return f"{prefix}{name} is missing" + (f"; it must be {description}" if description else "")
    if description := _description(expected):
        return f"{path or whole} must be {description}"
    return f"{path or whole}: {what[:1].lower()}{what[1:300]}"


def _fields(annotation: Any) -> dict[str, Any]:
    """The fields of the first struct within an annotation."""
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(annotation)}
    return next(filter(None, map(_fields, typing.get_args(annotation))), {})


def _description(annotation: Any) -> str | None:
    """The description on an annotation itself, or on an option of it."""
    if typing.get_origin(annotation) is typing.Annotated:
        return next(filter(None, (meta.description for meta in annotation.__metadata__)), None)
    if typing.get_origin(annotation) is typing.Union:
        return next(filter(None, map(_description, typing.get_args(annotation))), None)
    return None
