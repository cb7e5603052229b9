"""The routes under /worker. The single-job ones are adapters over the batch protocol."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct

from app import protocol
from app.jobs.registry import Registry
from app.limits import MAX_PROGRESS_CHARACTERS, Limits, OverLimit, excerpt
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
    Report,
    ReportAnswer,
    ReportRequest,
    Start,
    Wait,
)
from app.queue import attempts, files, losses
from app.queue.attempts import Claim, Held
from app.queue.database import Database
from app.web.claims import Claims
from app.web.gate import Route
from app.web.heartbeats import Heartbeats, instance_for_name
from app.web.hints import Hints
from app.web.http import ENVELOPE_BYTES, ApiError, LateAnswer, Shape, answer, read_text
from app.web.hub import Hub
from app.web.new_jobs import unknown_type
from app.web.outcomes import Outcomes
from app.wire import LARAVEL_JOB, MAX_WAIT_S, JobFiles, Name, Progress

T = TypeVar("T")
SINGLE_JOB_GRACE_S = 60
_ATTEMPT_ID = re.compile(r"([0-9]{1,18})-([0-7][0-9a-f]{15})")
_Names = Annotated[list[Name] | None, Meta(description='a list of names such as ["a", "b"]')]


class _Versioned(Struct):
    protocol: int


class _SingleClaim(Struct, forbid_unknown_fields=True):
    worker: Name
    types: _Names = None
    queues: _Names = None
    wait: Wait | None = None


class _Result(Struct, forbid_unknown_fields=True):
    result: Raw = NULL


class _Failure(Struct, forbid_unknown_fields=True):
    error: Annotated[str | None, Meta(description="a text")] = None
    fatal: Annotated[bool, Meta(description="true or false")] = False


_CLAIM, _REPORTS, _HEARTBEAT = Shape(ClaimRequest), Shape(ReportRequest), Shape(Heartbeat)
_SINGLE_CLAIM, _RESULT, _FAILURE = Shape(_SingleClaim), Shape(_Result), Shape(_Failure)
_PROGRESS_BATCH, _PROGRESS = Shape(ProgressRequest), Shape(Progress)
_DISMISSAL = Shape(Dismissal)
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
        options = {name: job_type.options for name, job_type in self.registry.items()}
        self._once = {name for name, one in options.items() if not one.rerun}
        self._beyond_oldest = self._once | {
            n for n, one in options.items() if one.inputs or one.outputs
        }

    def routes(self) -> list[Route]:
        handlers = {
            "/worker/claims": self.claim_batch,
            "/worker/dismiss": self.dismiss,
            "/worker/apps": self.apps,
            "/worker/start": self.start,
            "/worker/reports": self.report_batch,
            "/worker/heartbeat": self.heartbeat,
            "/worker/progress": self.progress_batch,
            "/worker/claim": self.claim_one,
            "/worker/{id}/result": self.report_result,
            "/worker/{id}/fail": self.report_failure,
            "/worker/{id}/progress": self.progress_one,
        }
        return [Route("POST", path, call, ("WORKER_TOKEN",)) for path, call in handlers.items()]

    async def claim_batch(self, request: web.Request) -> web.StreamResponse:
        ask = _versioned(_CLAIM, await read_text(request))
        if ask.protocol < protocol.VERSION:
            ask.costs = {k: v for k, v in ask.costs.items() if k not in self._beyond_oldest}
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
        jobs = self._take(request, claim, ask.wait, late.send_headers)
        return await late.of(jobs if ask.protocol == protocol.VERSION else self._no_files(jobs))

    async def _no_files(self, taking: Awaitable[list[ClaimedJob]]) -> list[ClaimedJob]:
        """An older worker would run such a job without its files, and call it done."""
        jobs, reason = await taking, "the worker that took it is too old for files; upgrade it"
        await self.outcomes.put_off(((job.job_id, job.token) for job in jobs if job.files), reason)
        return [job for job in jobs if not job.files]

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
            if report.result is not NULL:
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
        batch = _versioned(_PROGRESS_BATCH, await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        return await self._record_progress(dict(batch.updates))

    async def claim_one(self, request: web.Request) -> web.Response:
        ask = _SINGLE_CLAIM.of_json(await read_text(request))
        for name in ask.types or ():
            if name not in self.registry or self.registry[name].internal:
                raise unknown_type("types:", name, self.registry)
        types = ask.types
        if types is None:
            types = [name for name, job_type in self.registry.items() if job_type.handler is None]
        claim = Claim(
            ask.worker,
            instance_for_name(ask.worker),
            number=0,
            costs=dict.fromkeys(types, 1),
            queues=ask.queues,
            budget=1,
            max_jobs=1,
            grace_s=SINGLE_JOB_GRACE_S,
        )
        jobs = await self._take(request, claim, ask.wait or 0)
        if jobs and jobs[0].once:
            await losses.begin(self.db, (jobs[0].job_id, jobs[0].token), alone=False, once=True)
        return answer({"job": _single_job(jobs[0]) if jobs else None})

    async def report_result(self, request: web.Request) -> web.Response:
        result = _RESULT.of_json(await self._read_report(request)).result
        self.limits.check(result, "result")
        report = Report(*attempt_id(request), "done", result)
        if job := await held_again(self.db, attempt_id(request)):
            await self._check_outputs(attempt_id(request), job)
            report.publish = bool(job.files.save_to)
        return await self._report_one(report)

    async def report_failure(self, request: web.Request) -> web.Response:
        failure = _FAILURE.of_json(await self._read_report(request))
        return await self._report_one(
            Report(*attempt_id(request), "failed", error=failure.error, fatal=failure.fatal)
        )

    async def progress_one(self, request: web.Request) -> web.Response:
        progress = _PROGRESS.of_json(await read_text(request))
        if not await attempts.held(self.db, attempt_id(request)):
            raise superseded()
        return await self._record_progress({attempt_id(request): progress})

    async def _record_progress(self, updates: dict[AttemptId, Progress]) -> web.Response:
        for progress in updates.values():
            progress.message = progress.message and excerpt(
                progress.message, MAX_PROGRESS_CHARACTERS
            )
        await attempts.record_progress(self.db, updates)
        return answer({"ok": True})

    async def _check_outputs(self, attempt: AttemptId, job: Held) -> None:
        job_type = self.registry.get(job.type)
        if wanted := {*job.files.save_to, *(job_type.options.outputs if job_type else ())}:
            sent = await files.outputs(self.db, attempt)
            if missing := wanted - {role for role, file in sent.items() if file.is_complete}:
                message = f'the output "{min(missing)}" is not stored; PUT it, or report a failure'
                raise ApiError(422, "output_missing", message)

    async def _take(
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

    async def _read_report(self, request: web.Request) -> str:
        max_bytes = self.limits.payload_bytes + ENVELOPE_BYTES
        return await read_text(request, max_bytes, "MAX_PAYLOAD_BYTES")

    async def _report_one(self, report: Report) -> web.Response:
        if await self.outcomes.record([report]):
            raise superseded()
        return answer({"ok": True})


async def held_again(db: Database, attempt: AttemptId) -> Held | None:
    """The attempt's job, which it gets back if it was lost and nobody has run it since."""
    if not (job := await attempts.held(db, attempt)) and await losses.give_back(db, [attempt]):
        return await attempts.held(db, attempt)
    return job


def superseded() -> ApiError:
    message = "this claim no longer holds its job, so nothing was done; claim the next"
    return ApiError(409, "superseded", message)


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


def _single_job(job: ClaimedJob) -> dict[str, object]:
    fields = ("job_id", "type", "attempt", "timeout", "queue", "group", "payload")
    shown = {name: getattr(job, name) for name in fields}
    given = job.files or JobFiles()
    shown |= {"files": given.inputs, "save_to": given.save_to}
    return {"id": protocol.attempt_path(job.job_id, job.token), **shown}


def attempt_id(request: web.Request) -> tuple[int, int]:
    if match := _ATTEMPT_ID.fullmatch(request.match_info["id"]):
        return int(match[1]), int(match[2], 16)
    raise ApiError(404, "not_found", "this is not a claim's id; use the claim's `id`, not `job_id`")
