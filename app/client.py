"""The producers' client."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Self, TypedDict, TypeVar, Unpack

import msgspec

from app.transport import Refused, Transport
from app.wire import (
    ENDED,
    MAX_WAIT_S,
    Accepted,
    AcceptedBatch,
    Job,
    JobPage,
    NewJob,
    Pause,
    Stats,
    Status,
)

__all__ = ["Client", "Job", "NewJob", "Refused"]
T = TypeVar("T")
SILENCE_S = 40  # Longer than the web waits for its database.


class JobOptions(TypedDict, total=False):
    queue: str | None
    group: str | None
    priority: int | None
    delay: float | None
    run_at: datetime | None
    max_attempts: int | None
    timeout: float | None
    key: str | None
    meta: Any


class Client:
    """Use it with `async with`. An error from the web raises Refused; nothing is sent twice."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url = url or _from_environment("TOWLINE_URL")
        self.token = token or _from_environment("TOWLINE_TOKEN")
        self._transport: Transport | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()
            self._transport = None

    async def enqueue(self, type: str, payload: Any = None, **options: Unpack[JobOptions]) -> int:
        """Returns the job's id. For a repeated `key`, that is the first job's."""
        return (await self.submit(NewJob(type, {} if payload is None else payload, **options))).id

    async def submit(self, job: NewJob) -> Accepted:
        """Like `enqueue`, and also says whether the key was a repeat."""
        return await self._call(Accepted, "POST", "/v1/jobs", job)

    async def enqueue_many(self, jobs: Iterable[NewJob]) -> list[int]:
        """All or none. Returns the ids in order."""
        return (await self._call(AcceptedBatch, "POST", "/v1/jobs/batch", {"jobs": list(jobs)})).ids

    async def get(self, job_id: int, *, wait: float = 0) -> Job:
        """The job once it has ended, or as it is after `wait` seconds."""
        query = {"wait": wait} if wait else None
        return await self._call(Job, "GET", f"/v1/jobs/{job_id:d}", query=query, wait_s=wait)

    async def wait(self, job_id: int, *, timeout: float | None = None) -> Job:
        """The job once it has ended, however it ended. Raises TimeoutError after `timeout`."""
        async with asyncio.timeout(timeout):
            while True:
                job = await self.get(job_id, wait=MAX_WAIT_S)
                if job.status in ENDED:
                    return job

    async def jobs(
        self,
        *,
        status: Status | None = None,
        type: str | None = None,
        queue: str | None = None,
        group: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> JobPage:
        """One page, newest first. Pass its `cursor` to get the next."""
        given = {"status": status, "type": type, "queue": queue, "group": group, "cursor": cursor}
        query = {name: value for name, value in given.items() if value} | {"limit": str(limit)}
        return await self._call(JobPage, "GET", "/v1/jobs", query=query)

    async def cancel(self, job_id: int) -> Job:
        return await self._call(Job, "POST", f"/v1/jobs/{job_id:d}/cancel")

    async def retry(self, job_id: int) -> Job:
        return await self._call(Job, "POST", f"/v1/jobs/{job_id:d}/retry")

    async def stats(self) -> Stats:
        return await self._call(Stats, "GET", "/v1/stats")

    async def pause(
        self, *, type: str | None = None, queue: str | None = None, group: str | None = None
    ) -> None:
        await self._call(dict, "POST", "/v1/pause", Pause(type, queue, group))

    async def resume(
        self, *, type: str | None = None, queue: str | None = None, group: str | None = None
    ) -> None:
        await self._call(dict, "POST", "/v1/resume", Pause(type, queue, group))

    async def _call(
        self,
        answer: type[T],
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, str | float] | None = None,
        wait_s: float = 0,
    ) -> T:
        # Made here, since it needs a running loop and a Client may be made at import.
        self._transport = self._transport or Transport(self.url, self.token)
        content = await self._transport.request(
            method, path, body, query=query, silence_s=wait_s + SILENCE_S
        )
        return msgspec.json.decode(content, type=answer)


def _from_environment(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise ValueError(f"pass the url and the token to Client, or set {name}")
