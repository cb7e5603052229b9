"""Proofs of having known the ADMIN_TOKEN. They are signed with it, so nothing is stored."""

import hmac
import secrets
import time
from typing import Literal

Purpose = Literal["cookie", "link"]
LIFETIME_S: dict[Purpose, int] = {"cookie": 14 * 86400, "link": 3600}


def same(given: str, wanted: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, wanted)


def issue(token: str, purpose: Purpose) -> str:
    body = f"{int(time.time()) + LIFETIME_S[purpose]}.{secrets.token_hex(4)}"
    return f"{body}.{_sign(token, purpose, body)}"


def is_good(token: str, purpose: Purpose, given: str) -> bool:
    body, _, signature = given.rpartition(".")
    signed = body.isascii() and same(signature, _sign(token, purpose, body))
    return signed and int(body.partition(".")[0]) > time.time()


def form_key(token: str, cookie: str) -> str:
    """Goes in every form. Another site can have the cookie sent, but cannot learn this."""
    return _sign(token, "form", cookie)


def sign_in_link(url: str, token: str) -> str:
    """A browser sends nothing after the # to a proxy, and its history keeps only a dead pass."""
    return f"{url}/sign-in#{issue(token, 'link')}"


def _sign(token: str, purpose: str, body: str) -> str:
    return hmac.new(token.encode(), f"towline {purpose} {body}".encode(), "sha256").hexdigest()[:32]
