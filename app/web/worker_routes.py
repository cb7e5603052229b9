"""The batch protocol that our own worker speaks."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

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
from app.web.http import ENVELOPE_BYTES, LateAnswer, Shape, answer, read_text
from app.web.hub import Hub
from app.web.outcomes import Outcomes
from app.web.versions import versioned
from app.wire import DELIVERY_PREFIX, LARAVEL_JOB, MAX_WAIT_S, is_decision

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
        self._for_workers = {name for name, one in self.registry.items() if not one.on_web}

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
        ask = versioned(_CLAIM, await read_text(request))
        # A delivery or a decision stays the web's once it has left the job files.
        for name in ask.costs.keys() - self._for_workers:
            if name in self.registry or name.startswith(DELIVERY_PREFIX) or is_decision(name):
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
        ask = versioned(_START, await read_text(request))
        if not request[BEARER].owns(ask.attempt[1]):
            return answer(StartAnswer(held=False))
        return answer(await losses.begin(self.db, ask.attempt, alone=ask.alone, once=ask.once))

    async def apps(self, request: web.Request) -> web.Response:
        text = await read_text(request, protocol.MAX_HEARTBEAT_BYTES)
        apps, bearer = versioned(_APPS, text), request[BEARER]
        if bearer.types is None or LARAVEL_JOB in bearer.types:
            apps.instance = bearer.instance(apps.instance)
            if bearer.name:  # Or it could say that another host's apps are gone.
                apps.host = f"{apps.host}\t{bearer.name}"
            await self.hub.record_apps(apps)
        return answer({"ok": True})

    async def dismiss(self, request: web.Request) -> web.Response:
        ask = versioned(_DISMISSAL, await read_text(request))
        self.hints.send("dismiss", [str(request[BEARER].instance(ask.instance))])
        return answer({"ok": True})

    async def report_batch(self, request: web.Request) -> web.Response:
        max_bytes = max(self.limits.batch_bytes, self.limits.payload_bytes + ENVELOPE_BYTES)
        batch = versioned(_REPORTS, await read_text(request, max_bytes, "MAX_BATCH_BYTES"))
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
        beat = versioned(_HEARTBEAT, await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        foreign = _keep_to_own(beat, bearer := request[BEARER])
        wait_s = 0 if foreign else min(beat.wait, MAX_WAIT_S, self.lease_s / 3)
        stop = await self.heartbeats.answer(beat, wait_s) + foreign
        # It names the spool, which a worker with another token must leave for this one to deliver.
        cluster = f"{self.cluster}-{bearer.name}" if bearer.name else self.cluster
        return answer(HeartbeatAnswer(stop, self.lease_s, self.limits, cluster, self.hub.is_remote))

    async def progress_batch(self, request: web.Request) -> web.Response:
        batch = versioned(_PROGRESS, await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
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
