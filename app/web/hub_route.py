"""POST /api/jobs: the route that Laravel apps post to. It has the original hub's own shape."""

import asyncio
import hmac
from dataclasses import dataclass

from aiohttp import web

from app.queue import hub
from app.queue.database import UNAVAILABLE, Database
from app.settings import WebSettings
from app.streams import in_thread
from app.tasks import reconnect_delays
from app.web.gate import Gate, Route, as_api_error
from app.web.hints import Hints
from app.web.http import ApiError, answer, read_text
from app.web.hub_posts import Rejected, read_post
from app.wire import LARAVEL_JOB

RIDE_OUT_S = 4  # The client gives up after 5 s, and never sends again after an error.


@dataclass
class HubRoute:
    db: Database
    settings: WebSettings
    hints: Hints
    gate: Gate

    def routes(self) -> list[Route]:
        path = f"{self.settings.queue_worker_route_prefix}/jobs"
        return [Route("*", path + end, self.post, None) for end in ("", "/")]

    async def post(self, request: web.Request) -> web.Response:
        try:
            return answer({"id": await self._accept(request)}, 202)
        except Rejected as rejected:
            first, *others = rejected.errors.values()
            more = f" (and {len(others)} more error{'s' * (len(others) > 1)})" if others else ""
            errors = {field: [text] for field, text in rejected.errors.items()}
            return answer({"message": first + more, "errors": errors}, 422)
        except Exception as error:
            refusal = as_api_error(request, error)
            response = answer({"message": str(refusal)}, refusal.status)
            response.headers.update(refusal.headers or {})
            return response

    async def _accept(self, request: web.Request) -> str:
        deadline = asyncio.get_running_loop().time() + RIDE_OUT_S
        self._admit(request)
        try:
            # The client escapes what is not ASCII, which can make a body three times its payload.
            text = await read_text(
                request, 4 * self.settings.max_payload_bytes, "MAX_PAYLOAD_BYTES"
            )
        except ApiError as error:
            if error.code != "bad_json":
                raise
            text = ""
        job_uuid, post = await in_thread(read_post, text, self.settings)
        if await self._store(post, deadline):
            self.hints.send("ready", [LARAVEL_JOB])
            if post.delay_s:
                self.hints.send("scheduled")
        return job_uuid

    def _admit(self, request: web.Request) -> None:
        settings = self.settings
        if request.method != "POST":
            raise ApiError(405, "wrong_method", "this path takes POST", {"Allow": "POST"})
        if stranger := self.gate.outsider(request, settings.queue_worker_allowed_ips):
            raise ApiError(403, "forbidden", f"{stranger} is not in QUEUE_WORKER_ALLOWED_IPS")
        wanted = settings.queue_worker_require_https
        if settings.require_https if wanted is None else wanted:
            self.gate.insist_on_https(request)
        if not settings.queue_worker_token:
            raise ApiError(403, "forbidden", "QUEUE_WORKER_TOKEN is not set on the hub")
        given = request.headers.get("X-Laravel-Queue-Token", "")
        if not (given.isascii() and hmac.compare_digest(given, settings.queue_worker_token)):
            message = "the token is missing or wrong; set QUEUE_CONSUMER_TOKEN to the hub's"
            raise ApiError(403, "forbidden", message)

    async def _store(self, post: hub.Post, deadline: float) -> bool:
        """Safe to repeat, since a post is known by its key."""
        window_s, delays = (
            self.settings.queue_worker_dedup_window_hours * 3600,
            reconnect_delays(0.3),
        )
        tried = False
        try:
            # However long the body took to come, the database gets a moment.
            async with asyncio.timeout_at(max(deadline, asyncio.get_running_loop().time() + 1)):
                while True:
                    try:
                        return await hub.accept(self.db, post, window_s) or tried
                    except UNAVAILABLE:
                        tried = True
                        await asyncio.sleep(next(delays))
        except TimeoutError:
            message = f"the hub's database was unavailable for {RIDE_OUT_S} s; dispatch it again"
            raise ApiError(503, "unavailable", message, {"Retry-After": "1"}) from None
