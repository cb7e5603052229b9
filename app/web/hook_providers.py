"""How each kind of sender proves itself, and how it marks a request that it has sent before."""

import base64
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Protocol

import msgspec

from app.jobs.sections import Hook
from app.web.http import ApiError
from app.web.signatures import secret, signatures, signing_keys

Headers = Mapping[str, str]  # Their names are in lower case.
TOLERANCE_S = 300


class Provider(Protocol):
    own_headers: tuple[str, ...]  # How the names start of those that are forwarded.

    def verify(self, headers: Headers, body: bytes) -> str | None:
        """Raises ApiError, or returns what a redelivery will have in common with this request."""


def provider_for(name: str, hook: Hook) -> Provider:
    where = f"[hooks.{name}]"
    if hook.verify == "standard-webhooks":
        return StandardWebhooks(signing_keys(hook.secret_env, where))
    key = secret(hook.secret_env, where).encode()
    if hook.verify == "token":
        return Token(key, hook.header)
    return Line(key) if hook.verify == "line" else GitHub(key)


def _refused(header: str) -> ApiError:
    message = f"{header} is missing or wrong; give the sender the secret that this hook has"
    return ApiError(401, "unauthorized", message)


def _check(headers: Headers, name: str, expected: bytes) -> None:
    if not hmac.compare_digest(headers.get(name, "").encode("latin-1"), expected):
        raise _refused(name)


class _LineEvent(msgspec.Struct, gc=False):
    id: str = msgspec.field(name="webhookEventId")


class _LineRequest(msgspec.Struct):
    events: list[_LineEvent]


class Line:
    own_headers: tuple[str, ...] = ("x-line-",)
    _decode = msgspec.json.Decoder(_LineRequest).decode

    def __init__(self, key: bytes) -> None:
        self._key = key

    def verify(self, headers: Headers, body: bytes) -> str | None:
        expected = base64.b64encode(hmac.digest(self._key, body, "sha256"))
        _check(headers, "x-line-signature", expected)
        try:  # A redelivery has other bytes, since it says that it is one.
            return ",".join(sorted(event.id for event in self._decode(body).events)) or None
        except msgspec.DecodeError, UnicodeError, RecursionError:
            return hashlib.sha256(body).hexdigest()


class GitHub:
    own_headers: tuple[str, ...] = ("x-github-", "x-hub-", "user-agent")

    def __init__(self, key: bytes) -> None:
        self._key = key

    def verify(self, headers: Headers, body: bytes) -> str | None:
        expected = b"sha256=" + hmac.digest(self._key, body, "sha256").hex().encode()
        _check(headers, "x-hub-signature-256", expected)
        return headers.get("x-github-delivery")


class StandardWebhooks:
    own_headers: tuple[str, ...] = ("webhook-timestamp", "webhook-signature")

    def __init__(self, keys: list[bytes]) -> None:
        self.keys = keys

    def verify(self, headers: Headers, body: bytes) -> str | None:
        message_id, timestamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
        given = headers.get("webhook-signature", "").encode("latin-1").split()
        expected = signatures(self.keys, message_id, timestamp, body)
        if not any(hmac.compare_digest(one, ours.encode()) for one in given for ours in expected):
            raise _refused("webhook-signature")
        is_time = timestamp.isdecimal() and len(timestamp) < 15
        if not (message_id and is_time and abs(time.time() - int(timestamp)) <= TOLERANCE_S):
            message = "webhook-id is missing, or webhook-timestamp is over five minutes off"
            raise ApiError(401, "unauthorized", f"{message}; check both clocks")
        return message_id


class Token:
    own_headers: tuple[str, ...] = ("idempotency-key",)

    def __init__(self, token: bytes, header: str | None) -> None:
        self._token, self._header = token, header and header.lower()

    def verify(self, headers: Headers, body: bytes) -> str | None:
        if self._header:
            _check(headers, self._header, self._token)
        else:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            bearer = {"authorization": given.strip()} if scheme.lower() == "bearer" else {}
            _check(bearer, "authorization", self._token)
        return headers.get("idempotency-key") or headers.get("webhook-id")
