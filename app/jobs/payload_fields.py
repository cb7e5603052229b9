"""The payload fields that a job type uses: reading them, checking them, and filling them in."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from app.jobs.failures import JobError
from app.validation import explain

PLACEHOLDER = re.compile(r"\{(payload(?:\.[^\s{}.]+)*|(?:in|out)\.[^\s{}]+)\}")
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

    def read(self, payload: Raw) -> dict[str, str]:
        """Each field as text. Raises BadPayload if one is missing or does not match."""
        if self._kind is not None:
            self._check_kind(payload)
        values = {name: _text_of(payload, name) for name in self.names}
        for name, pattern in self.patterns.items():
            value = values[name]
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
        except (KeyError, msgspec.ValidationError):
            raise BadPayload(f"{name} is missing; this job type needs it") from None
    text = str(value, "utf-8")
    if name == "payload":
        return text
    if text == "null":
        raise BadPayload(f"{name} is null; this job type needs a value")
    return msgspec.json.decode(text, type=str) if text.startswith('"') else text
