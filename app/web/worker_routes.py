"""The batch protocol that our own worker speaks."""

import contextlib
import re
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
    AttemptId,
    ClaimedJob,
    ClaimRequest,
    Dismissal,
    Heartbeat,
    HeartbeatAnswer,
    ProgressRequest,
    ReportAnswer,
    ReportRequest,
    Start,
    StartAnswer,
)
from app.queue import attempts, losses
from app.queue.attempts import Claim
from app.queue.database import Database
from app.web.bearers import BEARER, Bearer
from app.web.claims import Claims
from app.web.gate import Route
from app.web.heartbeats import Heartbeats, instance_for_name
from app.web.hints import Hints
from app.web.http import ENVELOPE_BYTES, ApiError, LateAnswer, Shape, answer, read_text
from app.web.hub import Hub
from app.web.outcomes import Outcomes
from app.wire import DELIVERY_PREFIX, LARAVEL_JOB, MAX_WAIT_S

T = TypeVar("T")
_WEB_SIDE = re.compile(f"{DELIVERY_PREFIX}.+|.+:on_(done|failed)")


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
        # A delivery or a decision stays the web's once it has left the job files.
        gone = filter(_WEB_SIDE.fullmatch, ask.costs.keys() - self.registry.keys())
        for name in self._on_web.intersection(ask.costs).union(gone):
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
        if not request[BEARER].owns(ask.attempt[1]):
            return answer(StartAnswer(held=False))
        return answer(await losses.begin(self.db, ask.attempt, alone=ask.alone, once=ask.once))

    async def apps(self, request: web.Request) -> web.Response:
        text = await read_text(request, protocol.MAX_HEARTBEAT_BYTES)
        apps, bearer = _versioned(_APPS, text), request[BEARER]
        if bearer.types is None or LARAVEL_JOB in bearer.types:
            apps.instance = bearer.instance(apps.instance)
            if bearer.name:  # Or it could say that another host's apps are gone.
                apps.host = f"{apps.host}\t{bearer.name}"
            await self.hub.record_apps(apps)
        return answer({"ok": True})

    async def dismiss(self, request: web.Request) -> web.Response:
        ask = _versioned(_DISMISSAL, await read_text(request))
        self.hints.send("dismiss", [str(request[BEARER].instance(ask.instance))])
        return answer({"ok": True})

    async def report_batch(self, request: web.Request) -> web.Response:
        max_bytes = max(self.limits.batch_bytes, self.limits.payload_bytes + ENVELOPE_BYTES)
        batch = _versioned(_REPORTS, await read_text(request, max_bytes, "MAX_BATCH_BYTES"))
        bearer, foreign = request[BEARER], []
        if not bearer.owns_all(report.token for report in batch.reports):
            foreign = [
                (one.job_id, one.token) for one in batch.reports if not bearer.owns(one.token)
            ]
            batch.reports = [one for one in batch.reports if bearer.owns(one.token)]
        for report in batch.reports:
            if report.result != NULL:
                try:
                    self.limits.check(report.result, "the result")
                except OverLimit as error:  # That job fails; its neighbours don't.
                    report.outcome, report.error, report.fatal = "failed", str(error), True
        return answer(ReportAnswer(await self.outcomes.record(batch.reports) + foreign))

    async def heartbeat(self, request: web.Request) -> web.Response:
        beat = _versioned(_HEARTBEAT, await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        foreign = _keep_to_own(beat, bearer := request[BEARER])
        wait_s = 0 if foreign else min(beat.wait, MAX_WAIT_S, self.lease_s / 3)
        stop = await self.heartbeats.answer(beat, wait_s) + foreign
        # It names the spool, which a worker with another token must leave for this one to deliver.
        cluster = f"{self.cluster}-{bearer.name}" if bearer.name else self.cluster
        return answer(HeartbeatAnswer(stop, self.lease_s, self.limits, cluster, self.hub.is_remote))

    async def progress_batch(self, request: web.Request) -> web.Response:
        batch = _versioned(_PROGRESS, await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        own = {one: said for one, said in batch.updates if request[BEARER].owns(one[1])}
        await attempts.record_progress(self.db, own)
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

        bearer = request[BEARER]
        claim.instance = bearer.instance(claim.instance)
        claim.costs, claim.queues = (
            bearer.types_among(claim.costs),
            bearer.queues_among(claim.queues),
        )
        if not bearer.owns(claim.token):
            claim.token = bearer.attempt_token()
        jobs = await self.claims.take(claim, min(wait_s, MAX_WAIT_S), poller_gone, before_parking)
        if jobs and poller_gone():
            await self.outcomes.put_back((job.job_id, job.token) for job in jobs)
            return []
        if self._once:
            for job in jobs:
                job.once = job.type in self._once
        return jobs


def _keep_to_own(beat: Heartbeat, bearer: Bearer) -> list[AttemptId]:
    """Makes a heartbeat speak only for its token. Returns the others' attempts that it named."""
    own = instance_for_name(beat.worker) if beat.instance is None else beat.instance
    beat.instance = bearer.instance(own)
    beat.predecessors = [bearer.instance(dead) for dead in beat.predecessors]
    beat.definitions = bearer.types_among(beat.definitions)
    beat.queues = bearer.queues_among(beat.queues)
    if beat.holdings is None:
        return []
    held = beat.holdings.attempts
    beat.holdings.attempts = [one for one in held if bearer.owns(one[1])]
    return [one for one in held if not bearer.owns(one[1])]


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
