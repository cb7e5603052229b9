"""The routes for workers in other languages: adapters over the batch protocol."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Raw, Struct, field

from app import protocol
from app.jobs.registry import Registry
from app.limits import Limits
from app.protocol import (
    NULL,
    AttemptId,
    ClaimedJob,
    Report,
    Wait,
)
from app.queue import attempts, files, losses
from app.queue.attempts import Claim, Held
from app.queue.database import Database
from app.web.attempts import attempt_id, held_again, superseded
from app.web.gate import Route
from app.web.heartbeats import instance_for_name
from app.web.http import ENVELOPE_BYTES, ApiError, Shape, answer, read_text
from app.web.new_jobs import unknown_type
from app.web.outcomes import Outcomes
from app.wire import Delay, Input, JobFiles, Name, Progress

SINGLE_JOB_GRACE_S = 60
_Names = Annotated[list[Name] | None, Meta(description='a list of names such as ["a", "b"]')]


class SingleClaim(Struct, forbid_unknown_fields=True):
    worker: Name
    types: _Names = None
    queues: _Names = None
    wait: Wait | None = None


class SingleJob(Struct):
    id: str  # The claim's.
    job_id: int
    type: str
    attempt: int
    timeout: float
    queue: str
    group: str | None
    payload: Raw
    files: dict[str, Input]
    save_to: dict[str, str]


class Claimed(Struct):
    job: SingleJob | None


class Result(Struct, forbid_unknown_fields=True):
    result: Raw = field(default_factory=lambda: NULL)  # A schema cannot show a Raw default.


class Failure(Struct, forbid_unknown_fields=True):
    error: Annotated[str | None, Meta(description="a text")] = None
    fatal: Annotated[bool, Meta(description="true or false")] = False


class Snooze(Struct, forbid_unknown_fields=True):
    delay: Delay


_SINGLE_CLAIM, _RESULT, _FAILURE = Shape(SingleClaim), Shape(Result), Shape(Failure)
_PROGRESS, _SNOOZE = Shape(Progress), Shape(Snooze)


@dataclass
class SingleJobRoutes:
    db: Database
    registry: Registry
    limits: Limits
    outcomes: Outcomes
    take: Callable[[web.Request, Claim, float], Awaitable[list[ClaimedJob]]]

    def routes(self) -> list[Route]:
        handlers = {
            "/worker/claim": self.claim_one,
            "/worker/{id}/result": self.report_result,
            "/worker/{id}/fail": self.report_failure,
            "/worker/{id}/snooze": self.snooze,
            "/worker/{id}/progress": self.progress_one,
        }
        return [Route("POST", path, call, ("WORKER_TOKEN",)) for path, call in handlers.items()]

    async def claim_one(self, request: web.Request) -> web.Response:
        ask = _SINGLE_CLAIM.of_json(await read_text(request))
        for name in ask.types or ():
            if name not in self.registry or self.registry[name].internal:
                raise unknown_type("types:", name, self.registry)
            if self.registry[name].on_web:
                raise ApiError(422, "unknown_type", f'types: "{name}" runs on the web; remove it')
        types = ask.types
        if types is None:
            types = [name for name, one in self.registry.items() if not (one.handler or one.on_web)]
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
        jobs = await self.take(request, claim, ask.wait or 0)
        if jobs and jobs[0].once:
            await losses.begin(self.db, (jobs[0].job_id, jobs[0].token), alone=False, once=True)
        return answer(Claimed(_single_job(jobs[0]) if jobs else None))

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

    async def snooze(self, request: web.Request) -> web.Response:
        delay_s = _SNOOZE.of_json(await read_text(request)).delay
        return await self._report_one(Report(*attempt_id(request), "snoozed", delay=delay_s))

    async def progress_one(self, request: web.Request) -> web.Response:
        progress = _PROGRESS.of_json(await read_text(request))
        if not await attempts.held(self.db, attempt_id(request)):
            raise superseded()
        await attempts.record_progress(self.db, {attempt_id(request): progress})
        return answer({"ok": True})

    async def _check_outputs(self, attempt: AttemptId, job: Held) -> None:
        job_type = self.registry.get(job.type)
        if wanted := {*job.files.save_to, *(job_type.options.outputs if job_type else ())}:
            sent = await files.outputs(self.db, attempt)
            if missing := wanted - {role for role, file in sent.items() if file.is_complete}:
                message = f'the output "{min(missing)}" is not stored; PUT it, or report a failure'
                raise ApiError(422, "output_missing", message)

    async def _read_report(self, request: web.Request) -> str:
        max_bytes = self.limits.payload_bytes + ENVELOPE_BYTES
        return await read_text(request, max_bytes, "MAX_PAYLOAD_BYTES")

    async def _report_one(self, report: Report) -> web.Response:
        if await self.outcomes.record([report]):
            raise superseded()
        return answer({"ok": True})


def _single_job(job: ClaimedJob) -> SingleJob:
    given = job.files or JobFiles()
    path = protocol.attempt_path(job.job_id, job.token)
    facts = job.job_id, job.type, job.attempt, job.timeout, job.queue, job.group, job.payload
    return SingleJob(path, *facts, given.inputs, given.save_to)
