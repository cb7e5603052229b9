"""The payload fields that a job type uses: reading them, checking them, and filling them in."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw

from app.jobs.failures import JobError
from app.validation import explain

PLACEHOLDER = re.compile(r"\{(payload(?:\.[^\s{}.]+)*|(?:in|out)\.[^\s{}]+)\}")
PREVIOUS = "previous"  # In a step of a chain, the field that has the result of the one before.
MAX_ARGUMENT_BYTES = 100_000  # Linux refuses to start a program with an argument over 128 KiB.
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


class BadPayload(JobError):
    """Names the field, never its value."""

    def __init__(self, message: str) -> None:
        super().__init__(message, fatal=True)


class PayloadFields:
    """Fields are named as in placeholders: "payload", "payload.size", "payload.page.width"."""

    def __init__(self, placeholders: Sequence[str], params: Mapping[str, str], kind: Any) -> None:
        self._kind = kind
        keys = {name: name.removeprefix("payload.") for name in placeholders}
        keys |= {f"payload.{key}": key for key in params if key not in keys.values()}
        self.names = list(keys)
        self.has_checks = bool(keys) or kind is not None
        self.patterns = {
            name: re.compile(params[key]) for name, key in keys.items() if key in params
        }

    @cached_property
    def _declared(self) -> dict[str, bool] | None:
        """For a payload type that has fields: whether each is required."""
        info = None if self._kind is None else msgspec.inspect.type_info(self._kind)
        fields = getattr(info, "fields", None)
        return None if fields is None else {one.encode_name: one.required for one in fields}

    @property
    def allows_previous(self) -> bool:
        return self._kind is None or PREVIOUS in (self._declared or ())

    def read(self, payload: Raw, *, before_previous: bool = False) -> dict[str, str]:
        """Each field as text. Raises BadPayload if one is missing or does not match.

        `before_previous` passes over whatever depends on the result of an earlier step.
        """
        names = self.names
        if before_previous:
            names = [name for name in names if name.split(".")[1:2] not in ([], [PREVIOUS])]
        if self._kind is not None and not (before_previous and (self._declared or {})[PREVIOUS]):
            self._check_kind(payload)
        values = {name: _text_of(payload, name) for name in names}
        for name, value in values.items():
            if not (pattern := self.patterns.get(name)):
                continue
            if len(value.encode()) > MAX_ARGUMENT_BYTES or "\0" in value:
                raise BadPayload(
                    f"{name} must be at most {MAX_ARGUMENT_BYTES:,} bytes, without NUL"
                )
            if not pattern.fullmatch(value):
                raise BadPayload(f"{name} must match the pattern {pattern.pattern} as a whole")
        return values

    def _check_kind(self, payload: Raw) -> None:
        try:
            msgspec.json.decode(payload, type=self._kind)
        except msgspec.ValidationError as error:
            problem = explain(error, self._kind, whole="")
            raise BadPayload(f"payload{'.' if problem[0] not in ' :[' else ''}{problem}") from None


def fill(template: str, values: Mapping[str, str]) -> str:
    """One pass, so that a value which looks like a placeholder stays as it is."""
    return PLACEHOLDER.sub(lambda match: values[match[1]], template)


def _text_of(payload: Raw, name: str) -> str:
    """A string field's own text; any other value, and the whole payload, as the JSON it came as."""
    value = payload
    for key in name.split(".")[1:]:
        try:
            value = _decode_object(value)[key]
        except KeyError, msgspec.ValidationError:
            raise BadPayload(f"{name} is missing; this job type needs it") from None
    text = str(value, "utf-8")
    if name == "payload":
        return text
    if text == "null":
        raise BadPayload(f"{name} is null; this job type needs a value")
    return msgspec.json.decode(text, type=str) if text.startswith('"') else text
