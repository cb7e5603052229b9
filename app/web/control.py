"""What a person can do to jobs, by a route or on the dashboard. A refusal is an ApiError."""

from dataclasses import dataclass

from aiohttp import web

from app.jobs.registry import Registry
from app.queue import jobs, pauses
from app.queue.database import Database
from app.web.hints import Hints
from app.web.http import ApiError
from app.web.new_jobs import unknown_type
from app.wire import DELIVERY_PREFIX, Status, delivery_type


def no_such_job() -> ApiError:
    return ApiError(404, "not_found", "there is no job with this id; use one that /v1/jobs gave")


@dataclass
class Control:
    db: Database
    registry: Registry
    hints: Hints

    async def status(self, job_id: int) -> Status:
        if status := (await jobs.statuses(self.db, [job_id])).get(job_id):
            return status
        raise no_such_job()

    async def cancel(self, job_id: int) -> int:
        """Returns the id of the job that it acted on: in a chain, the step now reached."""
        while True:
            status, instance = await jobs.cancel(self.db, job_id)
            latest = await jobs.latest_step(self.db, job_id) if status == "done" else None
            if not latest or latest["id"] == job_id:
                break
            job_id = latest["id"]
        if status is None:
            raise no_such_job()
        if status in ("done", "failed"):
            raise ApiError(409, "already_ended", f"job {job_id} has already ended as {status}")
        self.hints.send("ended")
        self.hints.send("ready", map(delivery_type, self.registry.destinations))  # Its `notify`.
        if instance is not None:
            self.hints.send("stop", [str(instance)])
        return job_id

    async def retry(self, job_id: int) -> int:
        job_id, _, status = await self._latest_step(job_id)
        if (types := await jobs.retry(self.db, job_id)) is None:
            message = f"job {job_id} is {status}; only a failed or cancelled job can be retried"
            raise ApiError(409, "not_retriable", message)
        self.hints.send("ready", types)
        return job_id

    async def replay(self, job_id: int) -> int:
        """Sends a delivery again under its own webhook-id, even one that has arrived."""
        _, job_type, status = await self._latest_step(job_id)
        if not job_type.startswith(DELIVERY_PREFIX):
            raise ApiError(409, "not_a_delivery", f"job {job_id} is not a delivery; use retry")
        if (types := await jobs.retry(self.db, job_id, even_if_done=True)) is None:
            message = f"job {job_id} is {status}; only a delivery that has ended can be replayed"
            raise ApiError(409, "not_retriable", message)
        self.hints.send("ready", types)
        return job_id

    async def _latest_step(self, job_id: int) -> tuple[int, str, str]:
        if step := await jobs.latest_step(self.db, job_id):
            return step["id"], step["type"], step["status"]
        raise no_such_job()

    async def pause(self, scope: str, name: str) -> None:
        if scope == "type" and name not in self.registry:
            raise unknown_type("type", name, self.registry)
        await pauses.pause(self.db, scope, name)

    async def resume(self, scope: str, name: str) -> None:
        await pauses.resume(self.db, scope, name)
        self.hints.send("ready")


def job_id_from(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise no_such_job()
    return int(text)


def job_id_of(request: web.Request) -> int:
    return job_id_from(request.match_info["id"])
