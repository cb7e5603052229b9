"""The batch protocol that our own worker speaks."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from app import protocol
from app.jobs.registry import Registry
from app.limits import Limits, OverLimit
from app.protocol import (
    NULL,
    AppList,
    ClaimedJob,
    ClaimRequest,
    Dismissal,
    Heartbeat,
    HeartbeatAnswer,
    ProgressRequest,
    ReportAnswer,
    ReportRequest,
    Start,
)
from app.queue import attempts, losses
from app.queue.attempts import Claim
from app.queue.database import Database
from app.web.claims import Claims
from app.web.gate import Route
from app.web.heartbeats import Heartbeats
from app.web.hints import Hints
from app.web.http import ENVELOPE_BYTES, ApiError, LateAnswer, Shape, answer, read_text
from app.web.hub import Hub
from app.web.outcomes import Outcomes
from app.wire import LARAVEL_JOB, MAX_WAIT_S

T = TypeVar("T")


class _Versioned(Struct):
    protocol: int


_CLAIM, _REPORTS, _HEARTBEAT = Shape(ClaimRequest), Shape(ReportRequest), Shape(Heartbeat)
_PROGRESS, _DISMISSAL = Shape(ProgressRequest), Shape(Dismissal)
_START, _APPS = Shape(Start), Shape(AppList)


@dataclass
class WorkerRoutes:
    db: Database
    registry: Registry
    limits: Limits
    lease_s: float
    claims: Claims
    outcomes: Outcomes
    heartbeats: Heartbeats
    hints: Hints
    hub: Hub
    cluster: str

    def __post_init__(self) -> None:
        self._once = {name for name, one in self.registry.items() if not one.options.rerun}
        self._on_web = {name for name, job_type in self.registry.items() if job_type.on_web}

    def routes(self) -> list[Route]:
        handlers = {
            "/worker/claims": self.claim_batch,
            "/worker/dismiss": self.dismiss,
            "/worker/apps": self.apps,
            "/worker/start": self.start,
            "/worker/reports": self.report_batch,
            "/worker/heartbeat": self.heartbeat,
            "/worker/progress": self.progress_batch,
        }
        return [Route("POST", path, call, ("WORKER_TOKEN",)) for path, call in handlers.items()]

    async def claim_batch(self, request: web.Request) -> web.StreamResponse:
        ask = _versioned(_CLAIM, await read_text(request))
        for name in self._on_web.intersection(ask.costs):
            del ask.costs[name]
        claim = Claim(
            ask.worker,
            ask.instance,
            ask.number,
            ask.costs,
            ask.queues,
            ask.budget,
            protocol.MAX_CLAIM_JOBS,
        )
        if LARAVEL_JOB in ask.costs and (self.hub.is_remote or self.hub.per_app):
            claim.hub_rules = self.hub.is_remote, self.hub.per_app
        late = LateAnswer(request)
        return await late.of(self.take(request, claim, ask.wait, late.send_headers))

    async def start(self, request: web.Request) -> web.Response:
        ask = _versioned(_START, await read_text(request))
        return answer(await losses.begin(self.db, ask.attempt, alone=ask.alone, once=ask.once))

    async def apps(self, request: web.Request) -> web.Response:
        text = await read_text(request, protocol.MAX_HEARTBEAT_BYTES)
        await self.hub.record_apps(_versioned(_APPS, text))
        return answer({"ok": True})

    async def dismiss(self, request: web.Request) -> web.Response:
        ask = _versioned(_DISMISSAL, await read_text(request))
        self.hints.send("dismiss", [str(ask.instance)])
        return answer({"ok": True})

    async def report_batch(self, request: web.Request) -> web.Response:
        max_bytes = max(self.limits.batch_bytes, self.limits.payload_bytes + ENVELOPE_BYTES)
        batch = _versioned(_REPORTS, await read_text(request, max_bytes, "MAX_BATCH_BYTES"))
        for report in batch.reports:
            if report.result != NULL:
                try:
                    self.limits.check(report.result, "the result")
                except OverLimit as error:  # That job fails; its neighbours don't.
                    report.outcome, report.error, report.fatal = "failed", str(error), True
        return answer(ReportAnswer(await self.outcomes.record(batch.reports)))

    async def heartbeat(self, request: web.Request) -> web.Response:
        beat = _versioned(_HEARTBEAT, await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        stop = await self.heartbeats.answer(beat, min(beat.wait, MAX_WAIT_S, self.lease_s / 3))
        return answer(
            HeartbeatAnswer(stop, self.lease_s, self.limits, self.cluster, self.hub.is_remote)
        )

    async def progress_batch(self, request: web.Request) -> web.Response:
        batch = _versioned(_PROGRESS, await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        await attempts.record_progress(self.db, dict(batch.updates))
        return answer({"ok": True})

    async def take(
        self,
        request: web.Request,
        claim: Claim,
        wait_s: float,
        before_parking: Callable[[], Awaitable[None]] | None = None,
    ) -> list[ClaimedJob]:
        def poller_gone() -> bool:
            return request.transport is None or request.transport.is_closing()

        jobs = await self.claims.take(claim, min(wait_s, MAX_WAIT_S), poller_gone, before_parking)
        if jobs and poller_gone():
            await self.outcomes.put_back((job.job_id, job.token) for job in jobs)
            return []
        if self._once:
            for job in jobs:
                job.once = job.type in self._once
        return jobs


def _versioned(shape: Shape[T], text: str) -> T:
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
