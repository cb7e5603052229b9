"""Running a user's handler on the web, and committing what it did together with its outcome."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Unpack

import asyncpg
import msgspec

from app.errors import did_you_mean
from app.jobs.context import JobFacts
from app.jobs.failures import Failure, JobError
from app.jobs.registry import Registry
from app.jobs.runner import failure_report
from app.jobs.values import decode_payload, encode_result
from app.limits import MIB, Limits
from app.protocol import ClaimedJob, Report
from app.queue.database import UNAVAILABLE, Database
from app.queue.enqueue import JobRow, Link, enqueue
from app.queue.files import Place
from app.storage.store import NotInStore, Store
from app.tasks import reconnect_delays
from app.web.hints import Hints
from app.web.http import ApiError, Shape
from app.web.job_files import FileChecks, WithFiles, key_of
from app.web.jobs.transaction import HandlersTransaction
from app.web.messages import Message, check_destination, delivery
from app.web.new_jobs import PostedJob, check_job
from app.web.outcomes import Outcomes
from app.web.uploads import Uploads
from app.wire import Delay, FileName, Job, JobOptions

MAX_READ_BYTES = 64 * MIB
STOP_WITHIN_S = 1
_JOB = Shape(PostedJob)
_calls: set[asyncio.Task[object]] = set()  # The loop holds tasks only weakly.


@dataclass
class Handlers:
    db: Database
    registry: Registry
    limits: Limits
    store: Store
    uploads: Uploads
    file_checks: FileChecks
    outcomes: Outcomes
    hints: Hints

    async def run(self, job: ClaimedJob) -> Report | None:
        """None if it has recorded the outcome itself."""
        context, options = Context(job, self), self.registry[job.type].options
        try:
            value = await self._call_within_timeout(context, job)
            report = Report(job.job_id, job.token, "done")
            if value is not None:
                report.result = encode_result(value)
                self.limits.check(report.result, "the result")
            if not (context.queued or context.db.has_begun):
                return report
            return await self._commit(context, report)
        except Exception as error:
            return failure_report(job, Failure.of(error), with_output=options.report_output)
        finally:
            await context.db.close()

    async def _call_within_timeout(self, context: Context, job: ClaimedJob) -> object:
        """In a task of its own, so that whatever it does with a cancel, its slot is freed."""

        async def call() -> object:
            try:
                return await self._call(context, job)
            except BaseException as error:  # Such as sys.exit(), which would stop the web.
                return Failure.of(error)

        _calls.add(task := asyncio.create_task(call(), name=job.type))
        task.add_done_callback(_calls.discard)
        try:
            in_time, _ = await asyncio.wait([task], timeout=job.timeout)
        finally:
            if task.cancel():
                await asyncio.wait([task], timeout=STOP_WITHIN_S)
        if not in_time:
            raise JobError(f"Timeout: still running after {job.timeout:g} s")
        if isinstance(value := task.result(), Failure):
            raise value
        return value

    async def _call(self, context: Context, job: ClaimedJob) -> object:
        job_type = self.registry[job.type]
        assert job_type.web_handler
        if job_type.decides_on:
            ended = context.job
            given = ended.result if ended.status == "done" else ended.error
        else:
            job_type.fields.read(job.payload)  # Hooks, chains and SQL queue it unchecked.
            given = decode_payload(job.payload, job_type.payload_type)
        return await job_type.web_handler(context, given)

    async def _commit(self, context: Context, report: Report) -> Report | None:
        has_own_writes, delays = context.db.has_begun, reconnect_delays(5)
        while True:
            try:
                if has_own_writes:
                    await context.db.execute("SET LOCAL role TO DEFAULT")
                return await self._commit_once(context, report)
            except asyncpg.InFailedSQLTransactionError:
                raise JobError(
                    "a statement on ctx.db failed, which undoes the whole transaction; "
                    "use ON CONFLICT or a SAVEPOINT instead of catching the error"
                ) from None
            except UNAVAILABLE:
                if has_own_writes:  # They went with the connection, so the handler must run again.
                    raise
            await context.db.close(for_good=False)
            await asyncio.sleep(next(delays))

    async def _commit_once(self, context: Context, report: Report) -> Report | None:
        connection = await context.db.connection()
        ended = await self.outcomes.end_within(connection, report)
        if ended.missed:
            return Report(report.job_id, report.token, "interrupted")
        stored = await enqueue(self.db, context.queued, connection) if context.queued else None
        await context.db.commit()
        if stored and stored.any_delayed:
            self.hints.send("scheduled")
        self.hints.send("ready", {row.type for row in context.queued})
        self.outcomes.announce(ended)
        return None


class Context(JobFacts):
    """See app.jobs.WebContext."""

    def __init__(self, job: ClaimedJob, web: Handlers) -> None:
        self._job, self._web = job, web
        self._about: Job | None = None
        self.db = HandlersTransaction(web.db)
        self.queued: list[JobRow] = []

    @property
    def job(self) -> Job:
        if not self._web.registry[self.type].decides_on:
            raise JobError("ctx.job is for on_done and on_failed; use ctx.job_id", fatal=True)
        self._about = self._about or decode_payload(self._job.payload, Job)
        return self._about

    async def send(self, destination: str, body: object, *, delay: float | None = None) -> None:
        try:
            check_destination("ctx.send:", destination, self._web.registry)
        except ApiError as error:
            raise JobError(str(error)) from None
        content = encode_result(body, "the message")
        self._web.limits.check(content, "the message")
        row = delivery(self._web.registry, destination, Message(body=content), self.type)
        row.delay_s = msgspec.convert(delay, Delay | None)
        self._queue(row)

    async def enqueue(self, type: str, payload: Any = None, **options: Unpack[JobOptions]) -> None:
        fields = {"type": type, "payload": {} if payload is None else payload, **options}
        try:
            job = _JOB.of_json(str(encode_result(fields, "the job"), "utf-8"))
            row = check_job(job, self._web.registry, self._web.limits)
            if job.may_name_files:
                await self._web.file_checks.resolve([WithFiles("", job, row)])
        except ApiError as error:
            raise JobError(f"ctx.enqueue: {error}") from None
        self._queue(row)

    def _queue(self, row: JobRow) -> None:
        if len(self.queued) >= (most := self._web.limits.batch_jobs):
            message = f"it queued over {most:,} jobs; split the work, or raise MAX_BATCH_JOBS"
            raise JobError(message, fatal=True)
        row.link = row.link or Link()
        row.link.parent_id = self.job_id
        self.queued.append(row)

    async def read(self, role: str) -> bytes:
        inputs, store = self._job.files.inputs if self._job.files else {}, self._web.store
        if role not in inputs:
            raise JobError(f"files.{role} is missing; {did_you_mean(role, inputs)}", fatal=True)
        key = key_of(inputs[role])
        try:
            stat = await store.stat(key)
            if stat.size > MAX_READ_BYTES:
                message = f"files.{role} is over {MAX_READ_BYTES:,} bytes; read it on a worker"
                raise JobError(message, fatal=True)
            return b"".join([piece async for piece in store.read(key, range(stat.size), stat.etag)])
        except NotInStore:
            raise JobError(f"files.{role} is no longer in the store") from None

    async def store(self, content: bytes, name: str) -> str:
        async def chunks() -> AsyncIterator[bytes]:
            yield content

        place, name = Place(None, str(uuid.uuid4())), msgspec.convert(name, FileName)
        return (await self._web.uploads.stream(place, None, name, chunks(), len(content), None)).id
