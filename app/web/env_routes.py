"""The routes under /v1/envs, with which CI holds, awaits and drops a Laravel app's jobs."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from app.queue import hub, pauses
from app.queue.database import Database
from app.web.gate import Route, TokenKind, Traffic
from app.web.hints import Hints
from app.web.http import ApiError, Shape, answer, invalid
from app.web.hub import Hub
from app.wire import Environment, Name

_LOOK_EVERY_S = 0.1
_STOP_WITHIN_S = 10
_BATCH = 1000


class Patience(Struct, forbid_unknown_fields=True):
    timeout: Annotated[
        float, Meta(ge=0, le=86400, description="a number of seconds, up to a day")
    ] = 300


_PATIENCE = Shape(Patience)


@dataclass
class EnvRoutes:
    db: Database
    decisions: Hub
    hints: Hints
    traffic: Traffic

    def routes(self) -> list[Route]:
        table = [
            ("GET", "", self.list_all),
            ("GET", "/{slug}", self.show),
            ("POST", "/{slug}/hold", self.hold),
            ("POST", "/{slug}/resume", self.resume),
            ("GET", "/{slug}/wait", self.wait),
            ("POST", "/{slug}/wait", self.wait),
            ("POST", "/{slug}/drop", self.drop),
            ("DELETE", "/{slug}", self.drop),
        ]
        tokens: tuple[TokenKind, ...] = ("API_TOKEN", "ADMIN_TOKEN")
        return [Route(method, f"/v1/envs{end}", call, tokens) for method, end, call in table]

    async def list_all(self, request: web.Request) -> web.Response:
        return answer({"envs": await self.decisions.environments()})

    async def show(self, request: web.Request) -> web.Response:
        return answer(await self._now(_slug(request)))

    async def hold(self, request: web.Request) -> web.Response:
        slug, timeout_s = _slug(request), _PATIENCE.of_query(request).timeout
        await hub.note_environment(self.db, slug, afresh=False)
        await pauses.pause(self.db, "group", slug)
        env = await self._until(request, lambda env: not env.running, timeout_s)
        if env.running:
            raise ApiError(408, "timeout", f"{slug} is held, and still has {env.running} running")
        return answer(env)

    async def resume(self, request: web.Request) -> web.Response:
        await hub.note_environment(self.db, slug := _slug(request), afresh=True)
        await pauses.resume(self.db, "group", slug)
        self.hints.send("ready")
        return answer(await self._now(slug))

    async def wait(self, request: web.Request) -> web.Response:
        timeout_s = _PATIENCE.of_query(request).timeout
        env = await self._until(request, lambda env: not (env.due or env.running), timeout_s)
        if env.due or env.running:
            held = ", and is held" if env.held else ""
            message = f"{env.slug} still has {env.due} due and {env.running} running{held}"
            raise ApiError(408, "timeout", message)
        if env.failed:
            message = f"{env.failed} of the jobs of {env.slug} failed since its last resume"
            raise ApiError(409, "jobs_failed", message)
        return answer(env)

    async def drop(self, request: web.Request) -> web.Response:
        slug = _slug(request)
        await pauses.pause(self.db, "group", slug)
        cancelled = await self._cancel_all(slug)
        # A child that is being stopped may yet post the next link of a chain.
        await self._until(request, lambda env: not env.running, _STOP_WITHIN_S)
        cancelled += await self._cancel_all(slug)
        await hub.forget_environment(self.db, slug)
        await pauses.resume(self.db, "group", slug)
        self.hints.send("ready")
        return answer({"slug": slug, "cancelled": cancelled})

    async def _cancel_all(self, slug: str) -> int:
        count, why = 0, f"{slug}: the environment was dropped"
        while rows := await hub.cancel_environment(self.db, slug, why, _BATCH):
            count += sum(row["status"] == "cancelled" for row in rows)
            self.hints.send("ended")
            self.hints.send("stop", {str(row["instance"]) for row in rows if row["instance"]})
        return count

    async def _now(self, slug: str) -> Environment:
        found = await self.decisions.environments(slug)
        return found[0] if found else Environment(slug, False, 0, 0, 0, 0)

    async def _until(
        self, request: web.Request, is_over: Callable[[Environment], bool], timeout_s: float
    ) -> Environment:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while True:
            started, env = loop.time(), await self._now(_slug(request))
            left_s = deadline - loop.time()
            if is_over(env) or left_s <= 0 or self.traffic.closing or request.transport is None:
                return env
            await asyncio.sleep(min(max(_LOOK_EVERY_S, 10 * (loop.time() - started)), left_s))


def _slug(request: web.Request) -> str:
    try:
        slug: str = msgspec.convert(request.match_info["slug"], Name)
        slug.encode()
    except msgspec.ValidationError, UnicodeError:
        raise invalid("a slug must be 1 to 200 printable characters") from None
    return slug
