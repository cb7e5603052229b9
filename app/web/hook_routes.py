"""POST /hooks/{name}: a signed request from outside becomes a job, or a delivery."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from aiohttp import web
from msgspec import Raw, structs

from app.jobs.registry import Registry
from app.jobs.sections import Hook
from app.limits import Limits, OverLimit
from app.queue.enqueue import JobRow
from app.web.gate import Route
from app.web.hook_providers import Provider, StandardWebhooks, provider_for
from app.web.http import ApiError, answer, read_body
from app.web.intake import Intake
from app.web.messages import Message, delivery
from app.web.sections import job_of_hook
from app.wire import Accepted

_CREDENTIALS = ("authorization", "proxy-authorization", "cookie")
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Raw).decode


class _Door(NamedTuple):
    name: str
    hook: Hook
    job: JobRow | None
    provider: Provider


class HookRoutes:
    def __init__(
        self,
        registry: Registry,
        limits: Limits,
        intake: Intake,
        check_https: Callable[[web.Request], None],
    ) -> None:
        self._registry, self._limits = registry, limits
        self._intake, self._check_https = intake, check_https
        self._doors = {
            name: _Door(
                name, hook, job_of_hook(name, hook, registry, limits), provider_for(name, hook)
            )
            for name, hook in registry.hooks.items()
        }

    @property
    def signing_keys(self) -> dict[str, list[bytes]]:
        """Of the hooks whose signatures go stale, and have to be made anew to be forwarded."""
        providers = {name: door.provider for name, door in self._doors.items()}
        return {name: p.keys for name, p in providers.items() if isinstance(p, StandardWebhooks)}

    def routes(self) -> list[Route]:
        return [Route("POST", "/hooks/{name}", self.receive, None)]

    async def receive(self, request: web.Request) -> web.Response:
        self._check_https(request)
        if not (door := self._doors.get(request.match_info["name"])):
            raise ApiError(404, "not_found", "there is no hook of this name in the web's APP_JOBS")
        body = await read_body(request, self._limits.payload_bytes, "MAX_PAYLOAD_BYTES")
        headers = {
            name.decode("latin-1").lower(): value.decode("latin-1")
            for name, value in request.raw_headers
        }
        same_as = door.provider.verify(headers, body)
        for name in (*_CREDENTIALS, (door.hook.header or "").lower()):
            headers.pop(name, None)
        if door.job:
            row = structs.replace(door.job, payload=self._payload(headers, body))
        else:
            row = self._forwarding(door, headers, body, same_as)
        if same_as:
            if len(same_as) > 100 or not same_as.isprintable():
                same_as = hashlib.sha256(same_as.encode()).hexdigest()
            row.key = f"hook:{door.name}:{same_as}"
        (job_id,), duplicate = await self._intake.accept([row], len(body))
        return answer(Accepted(job_id, duplicate))

    def _payload(self, headers: dict[str, str], body: bytes) -> str:
        """Whatever a sender has signed is kept, even if it is not the JSON that it should be."""
        try:
            text = body.decode().removeprefix("\ufeff")
        except UnicodeError:
            return _encode({"headers": headers, "body": None, "body_base64": body}).decode()
        value: Raw | str
        try:
            self._limits.check(value := _decode(text), "the body")
        except msgspec.DecodeError, RecursionError, OverLimit:
            value = text
        return _encode({"headers": headers, "body": value}).decode()

    def _forwarding(
        self, door: _Door, headers: dict[str, str], body: bytes, same_as: str | None
    ) -> JobRow:
        starts = ("content-type", *door.provider.own_headers)
        message = Message(headers={k: v for k, v in headers.items() if k.startswith(starts)})
        try:
            message.text = body.decode()
        except UnicodeError:
            message.base64 = body
        if isinstance(door.provider, StandardWebhooks) and same_as:
            message.id, message.signed_for = same_as, door.name
        return delivery(self._registry, door.hook.forward or "", message, door.name)
