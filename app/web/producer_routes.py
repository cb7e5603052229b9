"""The routes under /v1, for those who post jobs."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct, structs

from app.jobs.registry import Registry
from app.limits import Limits
from app.protocol import Wait
from app.queue import jobs
from app.queue.database import Database
from app.queue.enqueue import JobRow
from app.web import fence
from app.web.bearers import BEARER
from app.web.control import Control, job_id_of, no_such_job
from app.web.endings import Endings
from app.web.gate import Route
from app.web.http import ENVELOPE_BYTES, Shape, answer, invalid, read_text
from app.web.intake import Intake, Receipt
from app.web.job_files import FileChecks, WithFiles
from app.web.maintenance import Maintenance
from app.web.new_jobs import PostedJob, check_batch, check_job
from app.web.overview import Overview
from app.wire import (
    ENDED,
    IDEMPOTENCY_HEADER,
    Accepted,
    AcceptedBatch,
    Job,
    JobPage,
    JobSummary,
    Name,
    Pause,
    Status,
)

MAX_JOB_WAIT_S = 300


class JobQuery(Struct, forbid_unknown_fields=True):
    wait: Wait = 0


class ListQuery(Struct, forbid_unknown_fields=True):
    status: Annotated[
        Status | None, Meta(description="queued, running, done, failed or cancelled")
    ] = None
    type: Name | None = None
    queue: Name | None = None
    group: Name | None = None
    name: Name | None = None
    limit: Annotated[int, Meta(ge=1, le=1000, description="a whole number from 1 to 1000")] = 50
    cursor: Annotated[
        int, Meta(ge=0, le=jobs.LARGEST_ID, description="the cursor that the last page gave")
    ] = jobs.LARGEST_ID


_JOB, _PAUSE = Shape(PostedJob), Shape(Pause)
_JOB_QUERY, _LIST_QUERY = Shape(JobQuery), Shape(ListQuery)


@dataclass
class ProducerRoutes:
    db: Database
    registry: Registry
    limits: Limits
    file_checks: FileChecks
    intake: Intake
    endings: Endings
    overview: Overview
    maintenance: Maintenance
    control: Control

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/jobs", self.enqueue, ("API_TOKEN",), keeps_limits=True),
            Route("POST", "/v1/jobs/batch", self.enqueue_batch, ("API_TOKEN",), keeps_limits=True),
            Route("POST", "/v1/jobs/check", self.check, ("API_TOKEN",), keeps_limits=True),
            Route("GET", "/v1/jobs", self.list_jobs, ("API_TOKEN",), keeps_limits=True),
            Route(
                "GET",
                "/v1/jobs/{id:(?!batch|check)[^/]+}",
                self.show,
                ("API_TOKEN",),
                keeps_limits=True,
            ),
            Route("POST", "/v1/jobs/{id}/cancel", self.cancel, ("API_TOKEN",), keeps_limits=True),
            Route("POST", "/v1/jobs/{id}/retry", self.retry, ("API_TOKEN",), keeps_limits=True),
            Route("POST", "/v1/jobs/{id}/replay", self.replay, ("API_TOKEN",), keeps_limits=True),
            Route("GET", "/v1/schedules", self.schedules, ("API_TOKEN", "ADMIN_TOKEN")),
            Route("GET", "/v1/stats", self.stats, ("API_TOKEN", "ADMIN_TOKEN", "READ_TOKEN")),
            Route("POST", "/v1/pause", self.pause, ("API_TOKEN", "ADMIN_TOKEN"), keeps_limits=True),
            Route(
                "POST", "/v1/resume", self.resume, ("API_TOKEN", "ADMIN_TOKEN"), keeps_limits=True
            ),
        ]

    async def enqueue(self, request: web.Request) -> web.Response:
        max_bytes = self.limits.payload_bytes + ENVELOPE_BYTES
        text = await read_text(request, max_bytes, "MAX_PAYLOAD_BYTES")
        job = _JOB.of_json(text)
        row = check_job(job, self.registry, self.limits)
        with_files = [WithFiles("", job, row)] if job.may_name_files else []
        (job_id,), duplicate = await self._accept(request, [row], with_files, text)
        if duplicate:
            return answer(Accepted(job_id, True, await self.control.status(job_id)))
        return answer(Accepted(job_id), 202)

    async def enqueue_batch(self, request: web.Request) -> web.Response:
        text = await read_text(request, self.limits.batch_bytes, "MAX_BATCH_BYTES")
        rows, with_files = check_batch(text, self.registry, self.limits)
        receipt = await self._accept(request, rows, with_files, text)
        return answer(AcceptedBatch(receipt.ids), 202)

    async def check(self, request: web.Request) -> web.Response:
        """Refuses what `enqueue` would, but looks up no file, and stores nothing."""
        max_bytes = self.limits.payload_bytes + ENVELOPE_BYTES
        text = await read_text(request, max_bytes, "MAX_PAYLOAD_BYTES")
        row = check_job(_JOB.of_json(text), self.registry, self.limits)
        if request[BEARER].is_limited:
            await fence.check_new(self.db, request[BEARER], [row], [])
        return answer({"ok": True})

    async def show(self, request: web.Request) -> web.Response:
        job_id, wait_s = job_id_of(request), _JOB_QUERY.of_query(request).wait
        await fence.check_job(self.db, request[BEARER], job_id)
        if wait_s and await self.control.status(job_id) not in ENDED:
            await self.endings.wait(job_id, min(wait_s, MAX_JOB_WAIT_S))
        return answer(await self._job(request, job_id))

    async def list_jobs(self, request: web.Request) -> web.Response:
        query, bearer = _LIST_QUERY.of_query(request), request[BEARER]

        async def look(job_type: str | None, queue: str | None) -> list[JobSummary]:
            return await jobs.newest(
                self.db,
                status=query.status,
                type=job_type,
                queue=queue,
                group=query.group,
                name=query.name,
                before_id=query.cursor,
                limit=query.limit + 1,
            )

        found = await fence.newest(bearer, query.type, query.queue, look)
        cursor = str(found[query.limit - 1].id) if len(found) > query.limit else None
        page = [job for job in found[: query.limit] if bearer.allows(job.type, job.queue)]
        await self.overview.say_why_waiting(page)
        return answer(JobPage(page, cursor))

    async def cancel(self, request: web.Request) -> web.Response:
        return await self._change(request, self.control.cancel)

    async def retry(self, request: web.Request) -> web.Response:
        return await self._change(request, self.control.retry)

    async def replay(self, request: web.Request) -> web.Response:
        return await self._change(request, self.control.replay)

    async def schedules(self, request: web.Request) -> web.Response:
        return answer({"schedules": await self.overview.schedules()})

    async def stats(self, request: web.Request) -> web.Response:
        return answer(await self.overview.stats())

    async def pause(self, request: web.Request) -> web.Response:
        await self.control.pause(*await _pause_target(request))
        return await self._paused(request)

    async def resume(self, request: web.Request) -> web.Response:
        await self.control.resume(*await _pause_target(request))
        return await self._paused(request)

    async def _accept(
        self, request: web.Request, rows: list[JobRow], with_files: list[WithFiles], body: str
    ) -> Receipt:
        if request[BEARER].is_limited:
            await fence.check_new(self.db, request[BEARER], rows, with_files)
        if with_files:
            await self.file_checks.resolve(with_files)
        receipt = await self.intake.accept(rows, len(body), _receipt_key(request, body))
        if self.maintenance.value:
            await self.maintenance.let_run(request, receipt.ids)
        return receipt

    async def _change(
        self, request: web.Request, change: Callable[[int], Awaitable[int]]
    ) -> web.Response:
        await fence.check_job(self.db, request[BEARER], job_id_of(request), to_change=True)
        return answer(await self._job(request, await change(job_id_of(request))))

    async def _paused(self, request: web.Request) -> web.Response:
        bearer, paused = request[BEARER], await self.overview.paused()
        return answer({"paused": [one for one in paused if fence.may_pause(bearer, *_named(one))]})

    async def _job(self, request: web.Request, job_id: int) -> Job:
        job = await jobs.get(self.db, job_id)
        if job is None:
            raise no_such_job()
        await self.overview.say_why_waiting([job])
        await fence.hide_children(self.db, request[BEARER], job)
        return job


def _receipt_key(request: web.Request, body: str) -> str | None:
    """With the token and the body, so that a key used twice by mistake does not swallow a job."""
    if not (given := request.headers.get(IDEMPOTENCY_HEADER)):
        return None
    if not (len(given) <= 200 and given.isascii() and given.isprintable()):
        raise invalid(f"{IDEMPOTENCY_HEADER} must be up to 200 ASCII characters, such as a UUID")
    whose = hashlib.sha256(f"{request[BEARER].name or ''} ".encode())
    whose.update(body.encode())
    return given + whose.hexdigest()[:16]


async def _pause_target(request: web.Request) -> tuple[str, str]:
    scope, name = _named(_PAUSE.of_json(await read_text(request)))
    fence.check_pause(request[BEARER], scope, name)
    return scope, name


def _named(target: Pause) -> tuple[str, str]:
    named = [(scope, name) for scope, name in structs.asdict(target).items() if name]
    if len(named) != 1:
        raise invalid('give exactly one of type, queue and group, as in {"queue": "mail"}')
    return named[0]
