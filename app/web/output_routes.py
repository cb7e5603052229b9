"""Live output: workers post it, and producers follow it."""

import asyncio
import time
from dataclasses import dataclass
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from app.jobs.registry import Registry
from app.protocol import OutputRequest, Wait
from app.queue import output
from app.queue.database import Database
from app.web import fence
from app.web.bearers import BEARER
from app.web.control import job_id_of, no_such_job
from app.web.gate import Route, Traffic
from app.web.http import Shape, answer, read_text
from app.web.versions import versioned
from app.wire import MAX_WAIT_S

LOOK_EVERY_S = 0.2  # As often as a worker sends.


class OutputQuery(Struct, forbid_unknown_fields=True):
    after: Annotated[
        int, Meta(ge=0, le=2**63 - 1, description="the cursor that the last answer gave")
    ] = 0
    wait: Wait = 0


_QUERY, _POSTED = Shape(OutputQuery), Shape(OutputRequest)


@dataclass
class OutputRoutes:
    db: Database
    registry: Registry
    traffic: Traffic

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/worker/output", self.add, ("WORKER_TOKEN",)),
            Route(
                "GET",
                "/v1/jobs/{id}/output",
                self.follow,
                ("API_TOKEN", "ADMIN_TOKEN"),
                keeps_limits=True,
            ),
        ]

    async def add(self, request: web.Request) -> web.Response:
        pieces = versioned(_POSTED, await read_text(request)).pieces
        await output.add(self.db, [one for one in pieces if request[BEARER].owns(one.token)])
        return answer({"ok": True})

    async def follow(self, request: web.Request) -> web.Response:
        job_id, query = job_id_of(request), _QUERY.of_query(request)
        await fence.check_job(self.db, request[BEARER], job_id)
        job_type = self.registry.get(await output.type_of(self.db, job_id) or "")
        enabled = bool(job_type and job_type.options.report_output)
        deadline = time.monotonic() + min(query.wait, MAX_WAIT_S)
        while found := await output.read(self.db, job_id, query.after):
            found.enabled = enabled
            awaited = enabled and request.transport and not self.traffic.closing
            if found.pieces or found.ended or not awaited or time.monotonic() >= deadline:
                return answer(found)
            await asyncio.sleep(LOOK_EVERY_S)
        raise no_such_job()
