"""Runs one attempt, and turns however it ends into a report."""

import asyncio
import logging
from typing import Any

from app.jobs.child_pool import ChildPool
from app.jobs.context import Context
from app.jobs.failures import Failure
from app.jobs.job_type import JobType
from app.jobs.process import TERM_GRACE_S, keep_inherited_descriptors_to_ourselves
from app.jobs.values import encode_result
from app.jobs.watchdog import Watchdog
from app.limits import Limits
from app.protocol import ClaimedJob, Report

log = logging.getLogger("towline.jobs")


class Runner:
    """Owns what attempts share: the web's limits, the watchdog and the reusable children."""

    def __init__(self, concurrency: int) -> None:
        keep_inherited_descriptors_to_ourselves()
        self.limits = Limits()
        self.watchdog = Watchdog()
        self.children = ChildPool(self.watchdog, max_idle=concurrency)

    async def run(self, job: ClaimedJob, job_type: JobType) -> Report:
        """Never raises. Whoever cancels it knows why, and replaces the report."""
        assert job_type.handler
        context = Context(job, job_type, self)
        try:
            try:
                value = await job_type.handler(context, job.payload)
            finally:
                strays, context._callers = context._callers, None
                if strays:
                    await _stop_strays(strays)
            if value is None:
                return Report(job.job_id, job.token, "done")
            result = encode_result(value)
            self.limits.check(result, "the result")
            return Report(job.job_id, job.token, "done", result)
        except GeneratorExit:
            raise
        except BaseException as error:
            failure = Failure.of(error)
            ours = asyncio.current_task()
            if not (isinstance(error, asyncio.CancelledError) and ours and ours.cancelling()):
                log_failure(job, failure.text(with_output=True))
        text = failure.text(with_output=job_type.options.report_output)
        return Report(job.job_id, job.token, "failed", error=text, fatal=failure.fatal)

    async def close(self) -> None:
        await self.children.close()
        await asyncio.to_thread(self.watchdog.close)


async def _stop_strays(tasks: list[asyncio.Task[Any]]) -> None:
    """Stops programs that outlasted their handler, as when one of several gathered ones fails."""
    for task in tasks:
        if not task.cancelling():  # A second cancel would end its grace.
            task.cancel()
    await asyncio.wait(tasks, timeout=TERM_GRACE_S + 1)


def log_failure(job: ClaimedJob, story: str) -> None:
    log.warning("job %d (%s) failed on attempt %d: %s", job.job_id, job.type, job.attempt, story)
