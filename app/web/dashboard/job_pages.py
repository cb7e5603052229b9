"""The pages about jobs: the list, one job, and its downloads."""

import asyncio
import itertools
import uuid
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct

from app.jobs.registry import Registry
from app.queue import files, jobs, output, summaries, upkeep
from app.queue.database import Database
from app.storage.store import Store
from app.web.control import job_id_from
from app.web.dashboard.door import Page
from app.web.dashboard.rendering import HEADERS, as_printed, link
from app.web.downloads import send_file, send_published
from app.web.http import ApiError, Shape
from app.web.overview import Overview
from app.wire import Job, JobSummary, Name, Status

PAGE_JOBS = 50
_SHOWN_BYTES = 32 * 1024
_JSON_PARTS = ("payload", "result", "meta")


class Filter(Struct, omit_defaults=True):
    status: Annotated[
        Status | None, Meta(description="queued, running, done, failed or cancelled")
    ] = None
    type: Name | None = None
    queue: Name | None = None
    group: Name | None = None
    name: Name | None = None
    before: Annotated[int, Meta(ge=1, le=jobs.LARGEST_ID, description="a job's id")] | None = None

    async def newest(self, db: Database, limit: int) -> list[JobSummary]:
        given = msgspec.structs.asdict(self)
        before_id = given.pop("before") or jobs.LARGEST_ID
        return await jobs.newest(db, **given, before_id=before_id, limit=limit)

    def href(self, **changes: object) -> str:
        return link("/jobs", **{**msgspec.structs.asdict(self), "before": None, **changes})


FILTER = Shape(Filter)


class Excerpt(NamedTuple):
    text: str
    size: int
    is_cut: bool


def typed_job_id(text: str) -> int:
    return job_id_from(text.strip().removeprefix("#"))


async def job_list(
    db: Database, overview: Overview, request: web.Request, page: list[JobSummary]
) -> dict[str, object]:
    """What job_table.html needs. With `shown`, someone is at work on those rows, so they stay."""
    has_newer = False
    if shown := request.query.get("shown"):
        ids = [job_id_from(one) for one in shown.split(",")[:PAGE_JOBS]]
        has_newer = not {job.id for job in page} <= set(ids)
        page = await jobs.summaries(db, ids)
    await overview.say_why_waiting(page)
    return {"jobs": page, "has_newer": has_newer, "said": await summaries.last_words(db, page)}


@dataclass
class JobPages:
    db: Database
    store: Store
    registry: Registry
    overview: Overview

    async def list_jobs(self, request: web.Request) -> Page | web.Response:
        if wanted := request.query.get("id"):
            return web.Response(status=303, headers={"Location": f"/jobs/{typed_job_id(wanted)}"})
        chosen = FILTER.of_query(request)
        found, census, now = await asyncio.gather(
            chosen.newest(self.db, PAGE_JOBS + 1), summaries.census(self.db), upkeep.now(self.db)
        )
        counts = Counter[Status]()
        for count in census.counts:
            if chosen.type in (None, count.type) and chosen.queue in (None, count.queue):
                counts[count.status] += count.jobs
        if census.behind and not (chosen.type or chosen.queue):
            counts = Counter(await jobs.counts(self.db))
        values = {
            "now": now,
            "filter": chosen,
            "has_older": len(found) > PAGE_JOBS,
            "census": census,
            "counts": None if chosen.group or chosen.name else counts,
        }
        listed = await job_list(self.db, self.overview, request, found[:PAGE_JOBS])
        return Page("jobs", values | listed)

    async def show(self, request: web.Request) -> Page:
        job = await self._job(request)
        await self.overview.say_why_waiting([job])
        values = {
            "now": await upkeep.now(self.db),
            "job": job,
            "said": await summaries.last_words(self.db, [job]),
            "output": await self._output(job),
            "since": await summaries.waiting_since(self.db, job.id),
            "parts": {part: _excerpt(getattr(job, part)) for part in _JSON_PARTS},
        }
        return Page("job", values)

    async def download_json(self, request: web.Request) -> web.Response:
        job, part = await self._job(request), request.match_info["part"]
        saved = {"Content-Disposition": f'attachment; filename="job-{job.id}-{part}.json"'}
        body = bytes(getattr(job, part))
        return web.Response(body=body, content_type="application/json", headers=HEADERS | saved)

    async def download_output(self, request: web.Request) -> web.Response:
        job = await self._job(request)
        saved = {"Content-Disposition": f'attachment; filename="job-{job.id}-output.txt"'}
        return web.Response(text=await self._printed(job.id), headers=HEADERS | saved)

    async def download_file(self, request: web.Request) -> web.StreamResponse:
        job, role = await self._job(request), request.match_info["role"]
        file = (job.inputs if request.match_info["side"] == "inputs" else job.files).get(role)
        if file and file.id:
            for row in (await files.published(self.db, [uuid.UUID(file.id)])).values():
                return await send_published(request, self.db, self.store, row)
        elif file and file.key:
            return await send_file(request, self.store, file.key, file.name, None)
        raise ApiError(404, "not_found", f"job {job.id} has no such file")

    async def _output(self, job: Job) -> Excerpt | None:
        """Its end. None if its type keeps output private."""
        text, job_type = await self._printed(job.id), self.registry.get(job.type)
        if not (text or (job_type and job_type.options.report_output and job.status == "running")):
            return None
        return Excerpt(as_printed(text[-_SHOWN_BYTES:]), len(text), len(text) > _SHOWN_BYTES)

    async def _printed(self, job_id: int) -> str:
        found = await output.read(self.db, job_id)
        parts = ["[earlier output is no longer kept]\n"] if found and found.truncated else []
        for attempt, pieces in itertools.groupby(
            found.pieces if found else [], lambda p: p.attempt
        ):
            parts += [f"\n[attempt {attempt}]\n"] if parts else []
            parts += (piece.text for piece in pieces)
        return "".join(parts)

    async def _job(self, request: web.Request) -> Job:
        if job := await jobs.get(self.db, typed_job_id(request.match_info["id"])):
            return job
        raise ApiError(404, "not_found", "there is no such job; old ones go after RETENTION_DAYS")


def _excerpt(value: Raw) -> Excerpt:
    start = bytes(memoryview(value)[: _SHOWN_BYTES + 1])
    whole = msgspec.json.format(start, indent=2) if len(start) <= _SHOWN_BYTES else start
    is_cut = len(whole) > _SHOWN_BYTES
    return Excerpt(whole[:_SHOWN_BYTES].decode(errors="ignore"), len(value), is_cut)
