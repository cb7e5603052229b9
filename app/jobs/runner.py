"""Runs one attempt, and turns however it ends into a report."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any

from app.disk import NO_ROOM, spare_bytes
from app.jobs.child_pool import ChildPool
from app.jobs.context import Context, Started
from app.jobs.failures import EndsAs, Failure, JobError
from app.jobs.job_type import JobType
from app.jobs.live_output import OutputBoard
from app.jobs.process import TERM_GRACE_S, keep_inherited_descriptors_to_ourselves
from app.jobs.progress import ProgressBoard
from app.jobs.scratch import Scratch
from app.jobs.values import encode_result
from app.jobs.watchdog import Watchdog
from app.limits import Limits
from app.protocol import AttemptId, ClaimedJob, Report

log = logging.getLogger("towline.jobs")
DISK_FULL = "the worker's disk was full"


class Runner:
    """Owns what attempts share: the web's limits, the watchdog and the reusable children."""

    def __init__(self, concurrency: int, cores: int, scratch_parent: Path) -> None:
        keep_inherited_descriptors_to_ourselves()
        self.limits = Limits()
        self.watchdog = Watchdog()
        self.children = ChildPool(self.watchdog, max_idle=concurrency)
        self.progress = ProgressBoard()
        self.output = OutputBoard()
        self.scratches: dict[AttemptId, Scratch] = {}  # Whoever ends an attempt removes its own.
        self.starts: dict[AttemptId, Started] = {}  # Of those with rerun = false.
        self._scratch_parent, self._cores, self._running = scratch_parent, cores, 0

    def scratch_for(self, job: ClaimedJob) -> Scratch:
        """Made on first use, since most quick jobs have no need of one."""
        attempt = job.job_id, job.token
        if attempt not in self.scratches:
            self.scratches[attempt] = Scratch(self._scratch_parent, job.job_id)
        return self.scratches[attempt]

    def cores_each(self) -> int:
        return -(-self._cores // max(self._running, 1))

    async def run(self, job: ClaimedJob, job_type: JobType) -> Report:
        """Never raises. Whoever cancels it knows why, and replaces the report."""
        assert job_type.handler
        context = Context(job, job_type, self)
        self._running += 1
        try:
            try:
                value = await job_type.handler(context, job.payload)
            finally:
                self._running -= 1
                strays, context._callers = context._callers, None
                if self.output.open:
                    self.output.end((job.job_id, job.token))
                if strays:
                    await _stop_strays(strays)
            report = Report(job.job_id, job.token, "done")
            if value is not None:
                report.result = encode_result(value)
                self.limits.check(report.result, "the result")
            if self.scratches or job.files or job_type.options.outputs:
                self._check_outputs(job, job_type)
                report.publish = bool(job.files and job.files.save_to)
            return report
        except EndsAs as end:
            return Report(job.job_id, job.token, end.outcome)
        except GeneratorExit:
            raise
        except BaseException as error:
            ours = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and ours and ours.cancelling():
                return Report(job.job_id, job.token, "failed", error="CancelledError")
            failure = Failure.of(error)
        report = failure_report(job, failure, with_output=job_type.options.report_output)
        # Unlike a plain failure, an interruption would leave a `once` job's outcome unknown.
        if report.outcome == "failed" and not job.once and self._ran_out_of_disk(job, failure):
            return Report(job.job_id, job.token, "interrupted", error=DISK_FULL)
        return report

    def _ran_out_of_disk(self, job: ClaimedJob, failure: Failure) -> bool:
        """A program may have removed what it could not finish, so its complaint counts too."""
        has_scratch = (job.job_id, job.token) in self.scratches
        complained = any(os.strerror(code) in failure.private for code in NO_ROOM)
        return (has_scratch and complained) or spare_bytes(self._scratch_parent.parent) < 0

    def _check_outputs(self, job: ClaimedJob, job_type: JobType) -> None:
        if scratch := self.scratches.get((job.job_id, job.token)):
            scratch.keep_written_outputs()
        for role in (*job_type.options.outputs, *(job.files.save_to if job.files else ())):
            if not (scratch and role in scratch.outputs):
                raise JobError(f'the job ended without writing its output "{role}"')

    async def close(self) -> None:
        await self.children.close()
        await asyncio.to_thread(self.watchdog.close)


async def _stop_strays(tasks: list[asyncio.Task[Any]]) -> None:
    """Stops programs that outlasted their handler, as when one of several gathered ones fails."""
    for task in tasks:
        if not task.cancelling():  # A second cancel would end its grace.
            task.cancel()
    await asyncio.wait(tasks, timeout=TERM_GRACE_S + 1)


def failure_report(job: ClaimedJob, failure: Failure, *, with_output: bool) -> Report:
    """The whole story goes to the log of the side that ran it."""
    if failure.snooze_s is not None:
        return Report(job.job_id, job.token, "snoozed", delay=failure.snooze_s)
    log_failure(job, failure.text(with_output=True))
    text = failure.text(with_output=with_output)
    return Report(job.job_id, job.token, "failed", error=text, fatal=failure.fatal)


def log_failure(job: ClaimedJob, story: str) -> None:
    log.warning("job %d (%s) failed on attempt %d: %s", job.job_id, job.type, job.attempt, story)
