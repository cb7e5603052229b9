"""Fetches an attempt's inputs before it takes up a slot."""

import asyncio
import errno
import logging
import os
from collections.abc import Awaitable, Callable, Collection

from app.disk import NO_ROOM, spare_bytes
from app.jobs.runner import DISK_FULL, Runner, log_failure
from app.protocol import AttemptId, ClaimedJob, Report, attempt_path
from app.tasks import each
from app.transfer import Transfer, is_final
from app.transport import Refused, Transport
from app.wire import Progress
from app.worker.outbox import Outbox
from app.worker.transfers import FILES_AT_ONCE, cause, telling

log = logging.getLogger("towline.worker")
PATIENCE_S = 300  # Then the job goes back, for a worker that can reach the store.


class Inputs:
    def __init__(
        self, transport: Transport, runner: Runner, outbox: Outbox, changed: asyncio.Event
    ) -> None:
        self._changed = changed
        self._transport, self._runner, self._outbox = transport, runner, outbox
        self.fetching: dict[AttemptId, ClaimedJob] = {}
        self.troubled: set[AttemptId] = set()  # These may take long, so they keep no slot free.
        self._tasks: dict[AttemptId, asyncio.Task[None]] = {}

    def fetch(self, job: ClaimedJob, then: Callable[[ClaimedJob], Awaitable[None]]) -> None:
        """Calls `then` once the inputs are here. If they cannot be had, ends the attempt."""
        attempt = job.job_id, job.token
        self.fetching[attempt] = job
        self._tasks[attempt] = asyncio.create_task(self._fetch(job, then), name="inputs")

    def stop(self, attempts: Collection[AttemptId] | None = None) -> None:
        for attempt, task in self._tasks.items():
            if (attempts is None or attempt in attempts) and not task.cancelling():
                # Soon, not now: a task cancelled before its first step would not clean up.
                asyncio.get_running_loop().call_soon(task.cancel)

    async def _fetch(self, job: ClaimedJob, then: Callable[[ClaimedJob], Awaitable[None]]) -> None:
        attempt, setback = (job.job_id, job.token), None
        try:
            await self._download(job)
        except asyncio.CancelledError:
            setback = Report(*attempt, "returned")
        except Exception as error:
            setback = _setback(job, error)
        del self.fetching[attempt], self._tasks[attempt]
        if attempt in self.troubled:
            self.troubled.remove(attempt)
            self._changed.set()
        if setback:
            self._outbox.post(setback)
        else:
            await then(job)

    async def _download(self, job: ClaimedJob) -> None:
        assert job.files
        attempt, board = (job.job_id, job.token), self._runner.progress
        inputs, scratch = job.files.inputs, self._runner.scratch_for(job)
        if sum(given.size or 0 for given in inputs.values()) > spare_bytes(scratch.path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        async def one(role: str) -> None:
            given, path = inputs[role], f"/worker/{attempt_path(*attempt)}/files/{role}"
            tell = telling(board, attempt, f"fetching {role}")

            def on_trouble(error: Exception) -> None:
                self.troubled.add(attempt)
                self._changed.set()
                tell(error)

            with scratch.add_input(role, given.name).open("wb") as file:
                transfer = Transfer(self._transport, PATIENCE_S, on_trouble)
                await transfer.download(path, file, given.size, given.sha256)

        board.say(attempt, Progress(message="fetching its inputs"))
        await each(inputs, one, FILES_AT_ONCE)
        board.say(attempt, Progress())


def _setback(job: ClaimedJob, error: Exception) -> Report:
    text = f"its inputs could not be fetched: {cause(error)}"
    no_room = isinstance(error, OSError) and error.errno in NO_ROOM
    not_ours = isinstance(error, Refused) and error.code in ("superseded", "unauthorized")
    if no_room or not_ours or not is_final(error):
        log.warning("job %d goes back: %s", job.job_id, text)
        return Report(job.job_id, job.token, "interrupted", error=DISK_FULL if no_room else None)
    log_failure(job, text)
    return Report(job.job_id, job.token, "failed", error=text, fatal=not isinstance(error, OSError))
