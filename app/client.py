"""The producers' client."""

import asyncio
import contextlib
import functools
import hashlib
import math
import os
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Self, Unpack
from urllib.parse import quote

import msgspec

from app.access import (
    SECRET_HEADER,
    CreatedToken,
    GoDown,
    MaintenanceState,
    NewToken,
    TokenInfo,
    TokenList,
)
from app.retrying import retrying
from app.transfer import Transfer, TransferError
from app.transport import Refused, Transport, Trust
from app.wire import (
    ENDED,
    IDEMPOTENCY_HEADER,
    MAX_WAIT_S,
    RECEIPTS_KEPT_S,
    Accepted,
    AcceptedBatch,
    Environment,
    File,
    Job,
    JobOptions,
    JobOutput,
    JobPage,
    NewJob,
    NewStep,
    Pause,
    ScheduleInfo,
    Stats,
    Status,
    StoreKey,
)

__all__ = ["Client", "File", "Job", "NewJob", "NewStep", "Refused", "StoreKey", "TransferError"]
SILENCE_S = 40  # Longer than the web waits for its database.
TRANSFER_PATIENCE_S = 60
_ONE_REQUEST_BYTES = 256 * 1024  # For less, going on from a cut is not worth two more requests.


def _ignore(count: int) -> None:
    pass


class Client:
    """Use it with `async with`. An error from the web raises Refused.

    It rides out an outage of up to `retry_for` seconds, and that never doubles a job.
    `parse_float` is given the text of each fraction in a payload or a result.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        ssl: Trust = True,
        retry_for: float = 30,
        parse_float: Callable[[str], Any] | None = None,
        secret: str | None = None,
    ) -> None:
        self.retry_for, self.parse_float = retry_for, parse_float
        if secret := (secret or os.environ.get("TOWLINE_SECRET", "")).strip():
            headers = {**(headers or {}), SECRET_HEADER: secret}  # For maintenance.
        self._headers, self._ssl = headers, ssl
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
        return await self._post_once(Accepted, "/v1/jobs", job)

    async def enqueue_many(self, jobs: Iterable[NewJob]) -> list[int]:
        """All or none. Returns the ids in order."""
        return (await self._post_once(AcceptedBatch, "/v1/jobs/batch", {"jobs": list(jobs)})).ids

    async def check(self, job: NewJob) -> None:
        """Raises what `submit` would, without looking up its files or storing it."""
        await self._call(dict, "POST", "/v1/jobs/check", job, repeatable=True)

    async def get(self, job_id: int, *, wait: float = 0) -> Job:
        """The job once it has ended, or as it is after `wait` seconds."""
        query = {"wait": wait} if wait else None
        return await self._call(Job, "GET", f"/v1/jobs/{job_id:d}", query=query, wait_s=wait)

    async def wait(self, job_id: int, *, timeout: float | None = None) -> Job:
        """The job once it has ended, however it ended; for a chain, the step at which that has.

        Raises TimeoutError after `timeout`.
        """
        async with asyncio.timeout(timeout):
            while True:
                job = await self.get(job_id, wait=MAX_WAIT_S)
                if job.chain and job.chain.latest != job.id:
                    job_id = job.chain.latest
                elif job.status in ENDED:
                    return job

    async def output(self, job_id: int, *, after: int = 0, wait: float = 0) -> JobOutput:
        """What its programs have printed beyond the cursor `after`, waiting for some to come."""
        path, query = f"/v1/jobs/{job_id:d}/output", {"after": after, "wait": wait}
        return await self._call(JobOutput, "GET", path, query=query, wait_s=wait)

    async def follow(self, job_id: int) -> AsyncIterator[JobOutput]:
        """Its output from the start and as it comes, until the job has ended."""
        page = await self.output(job_id)
        yield page
        while page.enabled and not page.ended:
            yield (page := await self.output(job_id, after=page.cursor, wait=MAX_WAIT_S))

    async def jobs(
        self,
        *,
        status: Status | None = None,
        type: str | None = None,
        queue: str | None = None,
        group: str | None = None,
        name: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> JobPage:
        """One page, newest first. Pass its `cursor` to get the next."""
        given = {"status": status, "type": type, "queue": queue, "group": group, "name": name}
        given |= {"limit": str(limit), "cursor": cursor}
        query = {field: value for field, value in given.items() if value}
        return await self._call(JobPage, "GET", "/v1/jobs", query=query)

    async def cancel(self, job_id: int) -> Job:
        return await self._call(Job, "POST", f"/v1/jobs/{job_id:d}/cancel", repeatable=True)

    async def retry(self, job_id: int) -> Job:
        return await self._call(Job, "POST", f"/v1/jobs/{job_id:d}/retry")

    async def replay(self, job_id: int) -> Job:
        """Sends a delivery that has ended again, under the same webhook-id."""
        return await self._call(Job, "POST", f"/v1/jobs/{job_id:d}/replay")

    async def schedules(self) -> list[ScheduleInfo]:
        listed = await self._call(dict[str, list[ScheduleInfo]], "GET", "/v1/schedules")
        return listed["schedules"]

    async def stats(self) -> Stats:
        return await self._call(Stats, "GET", "/v1/stats")

    async def pause(
        self, *, type: str | None = None, queue: str | None = None, group: str | None = None
    ) -> list[Pause]:
        """Returns all that is paused now."""
        return await self._switch("/v1/pause", Pause(type, queue, group))

    async def resume(
        self, *, type: str | None = None, queue: str | None = None, group: str | None = None
    ) -> list[Pause]:
        """Returns all that is paused now."""
        return await self._switch("/v1/resume", Pause(type, queue, group))

    async def maintenance(self) -> MaintenanceState:
        return await self._call(MaintenanceState, "GET", "/v1/maintenance")

    async def down(self, secret: str | None = None) -> MaintenanceState:
        """Starts maintenance. This, `up` and the calls for tokens need the ADMIN_TOKEN."""
        return await self._call(MaintenanceState, "POST", "/v1/down", GoDown(secret))

    async def up(self) -> MaintenanceState:
        return await self._call(MaintenanceState, "POST", "/v1/up")

    async def tokens(self) -> list[TokenInfo]:
        return (await self._call(TokenList, "GET", "/v1/tokens")).tokens

    async def create_token(self, new: NewToken) -> CreatedToken:
        return await self._call(CreatedToken, "POST", "/v1/tokens", new)

    async def revoke_token(self, name: str) -> TokenInfo:
        return await self._call(TokenInfo, "DELETE", f"/v1/tokens/{quote(name, safe='')}")

    async def envs(self) -> list[Environment]:
        """The Laravel apps that have posted jobs."""
        return (await self._call(dict[str, list[Environment]], "GET", "/v1/envs"))["envs"]

    async def env(self, slug: str) -> Environment:
        return await self._call(Environment, "GET", _env_path(slug, "").removesuffix("/"))

    async def hold_env(self, slug: str, *, timeout: float | None = None) -> Environment:
        """Returns once its running jobs have ended, or raises Refused with the code "timeout"."""
        return await self._await_env(slug, "hold", timeout)

    async def resume_env(self, slug: str) -> Environment:
        return await self._call(Environment, "POST", _env_path(slug, "resume"))

    async def wait_for_env(self, slug: str, *, timeout: float | None = None) -> Environment:
        """Returns once nothing is due or running. Refused is "timeout" or "jobs_failed"."""
        return await self._await_env(slug, "wait", timeout)

    async def drop_env(self, slug: str) -> int:
        """Returns how many jobs were cancelled."""
        dropped = await self._call(dict[str, Any], "POST", _env_path(slug, "drop"), wait_s=60)
        return int(dropped["cancelled"])

    async def _await_env(self, slug: str, action: str, timeout: float | None) -> Environment:
        """In steps that are short enough for a proxy."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            step_s = round(min(max(deadline - time.monotonic(), 0), MAX_WAIT_S), 3)
            try:
                path, query = _env_path(slug, action), {"timeout": step_s}
                return await self._call(
                    Environment, "POST", path, query=query, wait_s=step_s, repeatable=True
                )
            except Refused as refused:
                if refused.code != "timeout" or time.monotonic() >= deadline:
                    raise

    async def upload(
        self,
        source: str | os.PathLike[str] | bytes,
        name: str | None = None,
        *,
        on_bytes: Callable[[int], None] = _ignore,
    ) -> File:
        """Stores a file, given by its path or its content. Goes on after a cut."""
        with contextlib.ExitStack() as stack:
            file: IO[bytes]
            if isinstance(source, bytes):
                file = stack.enter_context(tempfile.TemporaryFile())
                file.write(source)
                file.flush()
            elif Path(source).exists() and not Path(source).is_file():
                raise ValueError(f"{source} is not a regular file; pass its content as bytes")
            else:
                file = stack.enter_context(Path(source).open("rb"))
                name = name or os.fsencode(Path(source).name).decode(errors="replace")
            if os.fstat(file.fileno()).st_size <= _ONE_REQUEST_BYTES:
                file.seek(0)
                stored = await self._upload_whole(file.read(), name or "file")
                on_bytes(stored.size)
                return stored
            path = f"/v1/uploads/{uuid.uuid4()}"
            return await self._transfer(on_bytes).upload(path, file, name or "file", direct=False)

    async def download(
        self,
        file_id: str,
        path: str | os.PathLike[str],
        *,
        on_bytes: Callable[[int], None] = _ignore,
    ) -> Path:
        """Goes on after a cut. The file appears at `path` only once it is whole and checked."""
        partial = Path(path).with_name(f".{uuid.uuid4()}.part")
        try:
            with partial.open("xb") as file:
                await self._transfer(on_bytes).download(
                    f"/v1/files/{quote(file_id, safe='')}", file
                )
            return partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _upload_whole(self, content: bytes, name: str) -> Awaitable[File]:
        """A resend may leave a second copy, which goes after a day like any unused upload."""
        query = {"name": name, "sha256": hashlib.sha256(content).hexdigest()}
        return self._call(File, "POST", "/v1/files", content, query=query, repeatable=True)

    def _transfer(self, on_bytes: Callable[[int], None]) -> Transfer:
        patience_s = max(TRANSFER_PATIENCE_S, self.retry_for)
        return Transfer(self._connected(), patience_s, on_bytes=on_bytes)

    async def _switch(self, path: str, target: Pause) -> list[Pause]:
        now = await self._call(dict[str, list[Pause]], "POST", path, target, repeatable=True)
        return now["paused"]

    def _post_once[T](self, answer: type[T], path: str, body: object) -> Awaitable[T]:
        # The time comes first, so that the web's index of these keys grows at one end.
        key = {IDEMPOTENCY_HEADER: f"{time.time_ns():x}{os.urandom(8).hex()}"}
        return self._call(
            answer, "POST", path, body, headers=key, repeatable=True, safe_for_s=RECEIPTS_KEPT_S / 2
        )

    def _connected(self) -> Transport:
        """Made here, since it needs a running loop and a Client may be made at import."""
        self._transport = self._transport or Transport(
            self.url, self.token, headers=self._headers, ssl=self._ssl
        )
        return self._transport

    async def _call[T](
        self,
        answer: type[T],
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, str | float] | None = None,
        headers: Mapping[str, str] | None = None,
        wait_s: float = 0,
        repeatable: bool = False,
        safe_for_s: float = math.inf,
    ) -> T:
        if not isinstance(body, bytes | None):  # Once, so that a resend is the same to the byte.
            body = msgspec.json.encode(body)
        send = functools.partial(
            self._connected().request,
            method,
            path,
            body,
            query=query,
            headers=headers,
            silence_s=wait_s + SILENCE_S,
        )
        content = await retrying(send, self.retry_for, repeatable or method == "GET", safe_for_s)
        decoded: T = _decoder(answer, self.parse_float).decode(content)
        return decoded


_decoder: Callable[..., msgspec.json.Decoder[Any]] = functools.cache(
    lambda kind, hook: msgspec.json.Decoder(kind, float_hook=hook)
)


def _env_path(slug: str, action: str) -> str:
    if slug in ("", ".", ".."):  # As from a variable that CI did not set.
        raise ValueError(f'"{slug}" is not a slug')
    return f"/v1/envs/{quote(slug, safe='')}/{action}"


def _from_environment(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise ValueError(f"{name} is not set; set it, or pass the url and the token to Client")
