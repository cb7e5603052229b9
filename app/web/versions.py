"""Reading a worker's request, which says what version of the protocol it speaks."""

import contextlib

import msgspec
from msgspec import Struct

from app import protocol
from app.web.http import ApiError, Shape


class _Versioned(Struct):
    protocol: int


def versioned[T](shape: Shape[T], text: str) -> T:
    """Another version's request may have another shape, and should still be told the cause."""
    try:
        request = shape.of_json(text)
    except ApiError:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            _check_version(msgspec.json.decode(text, type=_Versioned).protocol)
        raise
    _check_version(getattr(request, "protocol"))  # noqa: B009
    return request


def _check_version(version: int) -> None:
    if not protocol.OLDEST_VERSION <= version <= protocol.VERSION:
        older = "worker" if version < protocol.VERSION else "web"
        message = (
            f"the worker speaks protocol {version} and the web {protocol.VERSION}; "
            f"upgrade the {older}"
        )
        raise ApiError(422, "wrong_protocol", message)
