"""The routes under /worker. The single-job ones are adapters over the batch protocol."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Raw, Struct

from app import protocol
from app.jobs.registry import Registry
from app.limits import MAX_PROGRESS_CHARACTERS, Limits, OverLimit, excerpt
from app.protocol import (
    NULL,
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
    Wait,
)
from app.queue import attempts, files
from app.queue.attempts import Claim, Held
from app.queue.database import Database
from app.web.claims import Claims
from app.web.gate import Route
from app.web.heartbeats import Heartbeats, instance_for_name
from app.web.hints import Hints
from app.web.http import ENVELOPE_BYTES, ApiError, LateAnswer, Shape, answer, read_text
from app.web.new_jobs import unknown_type
from app.web.outcomes import Outcomes
from app.wire import MAX_WAIT_S, JobFiles, Name, Progress

SINGLE_JOB_GRACE_S = 60
_ATTEMPT_ID = re.compile(r"([0-9]{1,18})-([0-7][0-9a-f]{15})")
_Names = Annotated[list[Name] | None, Meta(description='a list of names such as ["a", "b"]')]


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

    def routes(self) -> list[Route]:
        handlers = {
            "/worker/claims": self.claim_batch,
            "/worker/dismiss": self.dismiss,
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
        ask = _CLAIM.of_json(await read_text(request))
        _check_version(ask.protocol)
        claim = Claim(
            ask.worker,
            ask.instance,
            ask.number,
            ask.costs,
            ask.queues,
            ask.budget,
            protocol.MAX_CLAIM_JOBS,
        )
        late = LateAnswer(request)
        return await late.of(self._take(request, claim, ask.wait, late.send_headers))

    async def dismiss(self, request: web.Request) -> web.Response:
        ask = _DISMISSAL.of_json(await read_text(request))
        _check_version(ask.protocol)
        self.hints.send("dismiss", [str(ask.instance)])
        return answer({"ok": True})

    async def report_batch(self, request: web.Request) -> web.Response:
        max_bytes = max(self.limits.batch_bytes, self.limits.payload_bytes + ENVELOPE_BYTES)
        batch = _REPORTS.of_json(await read_text(request, max_bytes, "MAX_BATCH_BYTES"))
        _check_version(batch.protocol)
        for report in batch.reports:
            if report.result is not NULL:
                try:
                    self.limits.check(report.result, "the result")
                except OverLimit as error:  # That job fails; its neighbours don't.
                    report.outcome, report.error, report.fatal = "failed", str(error), True
        return answer(ReportAnswer(await self.outcomes.record(batch.reports)))

    async def heartbeat(self, request: web.Request) -> web.Response:
        beat = _HEARTBEAT.of_json(await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        _check_version(beat.protocol)
        stop = await self.heartbeats.answer(beat, min(beat.wait, MAX_WAIT_S, self.lease_s / 3))
        return answer(HeartbeatAnswer(stop, self.lease_s, self.limits))

    async def progress_batch(self, request: web.Request) -> web.Response:
        batch = _PROGRESS_BATCH.of_json(await read_text(request, protocol.MAX_HEARTBEAT_BYTES))
        _check_version(batch.protocol)
        return await self._record_progress(dict(batch.updates))

    async def claim_one(self, request: web.Request) -> web.Response:
        ask = _SINGLE_CLAIM.of_json(await read_text(request))
        for name in ask.types or ():
            if name not in self.registry:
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
        return answer({"job": _single_job(jobs[0]) if jobs else None})

    async def report_result(self, request: web.Request) -> web.Response:
        result = _RESULT.of_json(await self._read_report(request)).result
        self.limits.check(result, "result")
        report = Report(*attempt_id(request), "done", result)
        if job := await attempts.held(self.db, attempt_id(request)):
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
        return jobs

    async def _read_report(self, request: web.Request) -> str:
        max_bytes = self.limits.payload_bytes + ENVELOPE_BYTES
        return await read_text(request, max_bytes, "MAX_PAYLOAD_BYTES")

    async def _report_one(self, report: Report) -> web.Response:
        if await self.outcomes.record([report]):
            raise superseded()
        return answer({"ok": True})


def superseded() -> ApiError:
    message = "this claim no longer holds its job, so nothing was done; claim the next"
    return ApiError(409, "superseded", message)


def _check_version(version: int) -> None:
    if version != protocol.VERSION:
        older = "worker" if version < protocol.VERSION else "web"
        message = (
            f"the worker speaks protocol {version} and the web {protocol.VERSION}; "
            f"upgrade the {older}"
        )
        raise ApiError(422, "wrong_protocol", message)


def _single_job(job: ClaimedJob) -> dict[str, object]:
    shown = {name: getattr(job, name) for name in job.__struct_fields__ if name != "token"}
    given = job.files or JobFiles()
    shown |= {"files": given.inputs, "save_to": given.save_to}
    return {"id": protocol.attempt_path(job.job_id, job.token), **shown}


def attempt_id(request: web.Request) -> tuple[int, int]:
    if match := _ATTEMPT_ID.fullmatch(request.match_info["id"]):
        return int(match[1]), int(match[2], 16)
    raise ApiError(404, "not_found", "this is not a claim's id; use the claim's `id`, not `job_id`")
