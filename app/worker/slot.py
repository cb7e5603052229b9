"""One place to run a job, with the timer that stops it."""

import asyncio
import time

from app.jobs.runner import log_failure
from app.protocol import ClaimedJob, Report

_CANCEL_AGAIN_S = 5
_LATE_S, _TO_CATCH_UP_S = 0.1, 0.5


class Slot:
    """A task that runs one job after another. Quick jobs then need no task or timer each."""

    __slots__ = ("_spared", "deadline", "job", "started", "stopped_as", "task", "timer", "timer_at")

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self.task = task
        self.job: ClaimedJob | None = None
        self.started = self.deadline = 0.0
        self.stopped_as: Report | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.timer_at = float("inf")
        self._spared: ClaimedJob | None = None

    def stop(self, report: Report) -> None:
        """Cancels the job's handler. `report` stands, whatever the handler makes of that."""
        if self.stopped_as is None:
            self.stopped_as = report
            self._cancel()

    def set_timer(self, at: float) -> None:
        self.clear_timer()
        self.timer_at = at
        self.timer = asyncio.get_running_loop().call_later(at - time.monotonic(), self._on_timer)

    def clear_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer, self.timer_at = None, float("inf")

    def _cancel(self) -> None:
        self.task.cancel()
        self.deadline = time.monotonic() + _CANCEL_AGAIN_S  # A handler may swallow it.
        self.set_timer(self.deadline)

    def _on_timer(self) -> None:
        self.clear_timer()
        if (job := self.job) is None:
            return
        if time.monotonic() < self.deadline:
            self.set_timer(self.deadline)  # It was set for an earlier job.
        elif time.monotonic() > self.deadline + _LATE_S and self._spared is not job:
            self._spared = job
            # The worker was frozen. The job may have ended in time, with nobody there to see it.
            self.deadline = time.monotonic() + _TO_CATCH_UP_S
            self.set_timer(self.deadline)
        elif self.stopped_as:
            self._cancel()
        else:
            error = f"Timeout: still running after {job.timeout:g} s"
            log_failure(job, error)
            self.stop(Report(job.job_id, job.token, "failed", error=error))
