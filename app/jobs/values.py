"""Payloads and results as Python values."""

from typing import Any

import msgspec
from msgspec import Raw

from app.jobs.failures import JobError

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def decode_payload(payload: Raw, kind: Any = None) -> Any:
    """A payload that has a `kind` has been checked against it."""
    if kind is not None:
        return msgspec.json.decode(payload, type=kind)
    try:
        return _decode(payload)
    except msgspec.ValidationError as error:  # Valid JSON has only one way to get here.
        raise JobError("the payload holds a number too large for Python", fatal=True) from error


def encode_result(value: object, what: str = "the result") -> Raw:
    try:
        return Raw(_encode(value))
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        # Running the handler again would repeat its side effects, and return the same.
        problem = "text that is not valid Unicode" if isinstance(error, UnicodeError) else error
        raise JobError(f"{what} cannot be sent as JSON: {problem}", fatal=True) from error
