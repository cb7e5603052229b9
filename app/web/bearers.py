"""Whose a token is, and what it may touch."""

import asyncio
import hashlib
import hmac
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from app.queue import tokens
from app.queue.attempts import new_token
from app.queue.database import Database
from app.queue.tokens import StoredToken
from app.settings import WebSettings
from app.web.admin import TOKEN_PREFIX
from app.web.hints import Hints
from app.web.http import ApiError
from app.web.maintenance import digest
from app.web.mirror import Mirror
from app.wire import DELIVERY_PREFIX

# A named token opens the same doors as the setting of its kind. No setting gives a READ_TOKEN.
TokenKind = Literal["API_TOKEN", "ADMIN_TOKEN", "WORKER_TOKEN", "READ_TOKEN"]
_KINDS: dict[str, TokenKind] = {
    "producer": "API_TOKEN",
    "worker": "WORKER_TOKEN",
    "reader": "READ_TOKEN",
}
LOOK_AGAIN_AFTER_S = 0.25  # However many unknown tokens come, they cause one query in this time.
_RANDOM_BITS = 31  # Of a named worker's attempt tokens. The other 32 are its mark.


@dataclass(eq=False)
class Bearer:
    kind: TokenKind
    name: str | None = None  # None for a token from the settings.
    types: frozenset[str] | None = None
    queues: frozenset[str] | None = None
    seal: bytes = b""
    marks_of_others: Container[int] = frozenset()
    connections: list[asyncio.BaseTransport] = field(default_factory=list)  # With requests open.

    def __post_init__(self) -> None:
        self.is_limited = self.types is not None or self.queues is not None
        self.mark = _mark(self.seal) if self.seal else None

    def __str__(self) -> str:
        return f'the token "{self.name}"' if self.name else f"the {self.kind}"

    def allows(self, job_type: str, queue: str) -> bool:
        if self.queues is not None and queue not in self.queues:
            return False
        if self.types is not None:
            return job_type in self.types
        # A delivery holds a job of any queue, so a limited token has only those that it names.
        return self.queues is None or not job_type.startswith(DELIVERY_PREFIX)

    def out_of_limits(self, what: str) -> ApiError:
        limits = " and ".join(
            f"the {scope} {', '.join(sorted(names)[:30])}"
            for scope, names in (("types", self.types), ("queues", self.queues))
            if names
        )
        return ApiError(403, "forbidden", f"{what}: {self} is limited to {limits}")

    def queues_among(self, asked: list[str] | None) -> list[str] | None:
        if self.queues is None:
            return asked
        return sorted(self.queues if asked is None else self.queues.intersection(asked))

    def types_among[T](self, asked: dict[str, T]) -> dict[str, T]:
        if self.types is None:
            return asked
        return {name: value for name, value in asked.items() if name in self.types}

    def instance(self, own: int) -> int:
        """What a worker's instance is stored as. No other token can name it."""
        if not self.seal:
            return own
        return int.from_bytes(hashlib.blake2b(own.to_bytes(8), key=self.seal).digest()[:8]) >> 1

    def attempt_token(self) -> int:
        """For a new claim. It says whose the attempt is, so no table has to."""
        if self.mark is not None:
            return self.mark << _RANDOM_BITS | new_token() >> (63 - _RANDOM_BITS)
        while not self.owns(token := new_token()):
            pass
        return token

    def owns(self, attempt_token: int) -> bool:
        mark = attempt_token >> _RANDOM_BITS
        return mark not in self.marks_of_others if self.mark is None else mark == self.mark

    def owns_all(self, attempt_tokens: Iterable[int]) -> bool:
        """Costs nothing for each attempt, until there are named workers."""
        if self.mark is None and not self.marks_of_others:
            return True
        return all(map(self.owns, set(attempt_tokens)))


BEARER = web.RequestKey("bearer", Bearer)


class Bearers(Mirror[dict[bytes, Bearer]]):
    """The tokens of the settings, and the named ones by their hashes."""

    def __init__(self, db: Database, settings: WebSettings, hints: Hints) -> None:
        super().__init__(self._read_and_cut_off, {}, hints)
        self._db = db
        given: dict[TokenKind, str | None] = {
            "API_TOKEN": settings.api_token,
            "WORKER_TOKEN": settings.worker_token,
            "ADMIN_TOKEN": settings.admin_token,
        }
        self._of_settings = [(token, Bearer(kind)) for kind, token in given.items() if token]

    def of_settings(self, token: str) -> Bearer | None:
        for known, bearer in self._of_settings:
            if hmac.compare_digest(token, known):
                return bearer
        return None

    async def named(self, token: str) -> Bearer | None:
        """Looks up the hash, so the time that it takes says nothing of any token."""
        if not token.startswith(TOKEN_PREFIX):
            return None
        key = digest(token)
        return (await self.current()).get(key) or (await self.current(LOOK_AGAIN_AFTER_S)).get(key)

    async def _read_and_cut_off(self) -> dict[bytes, Bearer]:
        stored = await tokens.stored(self._db)
        live = {
            one.sha256: self.value.get(one.sha256) or _bearer(one)
            for one in stored
            if not one.info.revoked_at
        }
        for revoked in self.value.keys() - live.keys():
            for connection in self.value[revoked].connections:
                connection.close()  # Ends a parked claim, a heartbeat and a download alike.
        marks = {_mark(one.seal.bytes) for one in stored if one.info.kind == "worker"}
        for _, bearer in self._of_settings:
            bearer.marks_of_others = marks
        return live


def _mark(seal: bytes) -> int:
    return int.from_bytes(seal[:4])


def _bearer(stored: StoredToken) -> Bearer:
    info = stored.info
    types, queues = (None if one is None else frozenset(one) for one in (info.types, info.queues))
    return Bearer(_KINDS[info.kind], info.name, types, queues, stored.seal.bytes)
