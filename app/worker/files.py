"""An attempt's inputs before it runs, and its outputs after. Neither takes up a slot."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from typing import Any

from app.jobs.runner import Runner, log_failure
from app.jobs.scratch import Scratch
from app.limits import GIB
from app.protocol import AttemptId, ClaimedJob, Report, attempt_path
from app.streams import in_thread
from app.tasks import each
from app.transfer import Transfer, TransferError, is_final
from app.transport import Refused, Transport
from app.wire import Progress
from app.worker.reporter import Reporter

log = logging.getLogger("towline.worker")
FETCH_PATIENCE_S = 300  # Then the job goes back, for a worker that can reach the store.
_FILES_AT_ONCE = 4
_UNSENT_JOBS_PER_SLOT = 16
_UNSENT_BYTES = GIB


class Files:
    def __init__(
        self, transport: Transport, runner: Runner, reporter: Reporter, concurrency: int
    ) -> None:
        self._transport, self._runner, self._reporter = transport, runner, reporter
        self._concurrency = concurrency
        self.changed = asyncio.Event()  # Set as jobs leave; whoever waits on it clears it.
        self.fetching: dict[AttemptId, ClaimedJob] = {}
        self._unsent_bytes: dict[AttemptId, int] = {}
        self._tasks: dict[AttemptId, asyncio.Task[None]] = {}
        self._stoppable: set[AttemptId] = set()

    @property
    def is_empty(self) -> bool:
        return not self._tasks

    @property
    def is_full(self) -> bool:
        """The link is behind the slots, so more work would only fill the disk."""
        jobs = len(self._unsent_bytes)
        return jobs > self._concurrency and (
            jobs > _UNSENT_JOBS_PER_SLOT * self._concurrency
            or sum(self._unsent_bytes.values()) > _UNSENT_BYTES
        )

    def held(self) -> Iterator[AttemptId]:
        return iter(self._tasks)

    def fetch(self, job: ClaimedJob, then: Callable[[ClaimedJob], Awaitable[None]]) -> None:
        """Calls `then` once the inputs are here. If they cannot be had, reports the job."""
        self.fetching[job.job_id, job.token] = job
        self._start(job, self._fetch_or_end(job, then))

    def end(self, job: ClaimedJob, report: Report) -> None:
        """Stores the outputs if the job is done, clears its scratch folder, and reports it."""
        if (job.job_id, job.token) in self._runner.scratches:
            self._start(job, self._end(job, report))
        else:
            self._reporter.add(report)

    def stop(self, attempts: Collection[AttemptId] | None) -> None:
        for attempt in self._tasks:
            if attempts is None or attempt in attempts:
                # Soon, not now: a task cancelled before its first step would not clean up.
                asyncio.get_running_loop().call_soon(self._cancel, attempt)

    def stop_fetching(self) -> None:
        self.stop(list(self.fetching))

    def _cancel(self, attempt: AttemptId) -> None:
        if attempt in self._stoppable:
            self._stoppable.remove(attempt)
            self._tasks[attempt].cancel()

    def _start(self, job: ClaimedJob, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[job.job_id, job.token] = asyncio.create_task(work, name="files")

    async def _fetch_or_end(
        self, job: ClaimedJob, then: Callable[[ClaimedJob], Awaitable[None]]
    ) -> None:
        setback = await self._transfer(job, self._download(job), "its inputs could not be fetched")
        del self.fetching[job.job_id, job.token]
        if setback:
            await self._end(job, setback)
        else:
            del self._tasks[job.job_id, job.token]
            await then(job)

    async def _end(self, job: ClaimedJob, report: Report) -> None:
        attempt = job.job_id, job.token
        scratch = self._runner.scratches.pop(attempt, None)
        if scratch and scratch.outputs and report.outcome == "done":
            sending = self._upload(job, scratch)
            report = await self._transfer(job, sending, "its outputs were not stored") or report
            self._unsent_bytes.pop(attempt, None)
        self._reporter.add(report)
        self._reporter.flush()
        if scratch:
            await in_thread(scratch.remove)
        del self._tasks[attempt]
        self.changed.set()

    async def _transfer(
        self, job: ClaimedJob, work: Coroutine[Any, Any, None], failure: str
    ) -> Report | None:
        """The report that takes the place of the job's own, if the work does not get done."""
        attempt = job.job_id, job.token
        self._stoppable.add(attempt)
        try:
            await work
            return None
        except asyncio.CancelledError:
            return Report(*attempt, "interrupted")
        except Exception as error:
            if not is_final(error) or (isinstance(error, Refused) and error.code == "superseded"):
                log.warning("job %d goes back: %s: %s", job.job_id, failure, _cause(error))
                return Report(*attempt, "interrupted")
            text = f"{failure}: {_cause(error)}"
            log_failure(job, text)
            return Report(*attempt, "failed", error=text, fatal=not isinstance(error, OSError))
        finally:
            self._stoppable.discard(attempt)

    async def _download(self, job: ClaimedJob) -> None:
        assert job.files
        inputs, scratch = job.files.inputs, self._runner.scratch_for(job)

        async def one(role: str) -> None:
            given, path = (
                inputs[role],
                f"/worker/{attempt_path(job.job_id, job.token)}/files/{role}",
            )
            with scratch.add_input(role, given.name).open("wb") as file:
                transfer = self._new_transfer(job, f"fetching {role}", FETCH_PATIENCE_S)
                await transfer.download(path, file, given.size, given.sha256)

        self._runner.progress.say(job, Progress(message="fetching its inputs"))
        await each(inputs, one, _FILES_AT_ONCE)
        self._runner.progress.say(job, Progress())

    async def _upload(self, job: ClaimedJob, scratch: Scratch) -> None:
        attempt = job.job_id, job.token

        async def one(role: str) -> None:
            output, path = scratch.outputs[role], f"/worker/{attempt_path(*attempt)}/uploads/{role}"
            with output.path.open("rb") as file:
                transfer = self._new_transfer(job, f"storing {role}", float("inf"))
                await transfer.upload(path, file, output.name, direct=True)

        self._unsent_bytes[attempt] = sum(
            one.path.stat().st_size for one in scratch.outputs.values()
        )
        self._runner.progress.say(job, Progress(1, "storing its outputs"))
        await each(scratch.outputs, one, _FILES_AT_ONCE)

    def _new_transfer(self, job: ClaimedJob, doing: str, patience_s: float) -> Transfer:
        said = ""

        def tell(error: Exception) -> None:
            nonlocal said
            if said != (said := f"{doing}, and trying again after: {_cause(error)}"):
                log.warning("job %d: %s", job.job_id, said)
                self._runner.progress.say(job, Progress(message=said))

        return Transfer(self._transport, patience_s, tell)


def _cause(error: Exception) -> str:
    """Without a path or a signed URL, since the producer sees it."""
    if isinstance(error, Refused) and error.status == 413 and error.code != "too_large":
        return "a proxy answered 413; let it pass bodies of 9 MB (client_max_body_size in nginx)"
    if isinstance(error, Refused | TransferError):
        return str(error)
    return getattr(error, "strerror", None) or type(error).__name__
