"""Standard Webhooks signatures, and the secrets that the job files name."""

import base64
import hmac
import os
import re
from collections.abc import Iterable

from app.errors import StartupError

_HOW_TO_MAKE = 'make one with: echo "whsec_$(openssl rand -base64 32)"'


def secret(variable: str, where: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise StartupError(f"{where} names {variable}, which is not set; set it on the web")
    if not value.isprintable():
        raise StartupError(f"{variable} must be one line of text")
    return value


def signing_keys(variable: str, where: str) -> list[bytes]:
    """There may be several, with spaces between, while one replaces another."""
    keys = [one.removeprefix("whsec_").rstrip("=") for one in secret(variable, where).split()]
    if not all(re.fullmatch(r"[A-Za-z0-9+/]+", key) and len(key) % 4 != 1 for key in keys):
        raise StartupError(f"{variable} must be whsec_ and then base64; {_HOW_TO_MAKE}")
    return [base64.b64decode(key + "==") for key in keys]


def signatures(keys: Iterable[bytes], message_id: str, timestamp: str, body: bytes) -> list[str]:
    signed = f"{message_id}.{timestamp}.".encode() + body
    return [f"v1,{base64.b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in keys]
