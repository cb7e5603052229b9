"""Runs claimed jobs under a semaphore, and knows how much more work would start within moments."""

import asyncio
import collections
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from app.jobs.job_type import JobType
from app.jobs.registry import Registry
from app.jobs.runner import Runner, log_failure
from app.protocol import AttemptId, ClaimedJob, Report
from app.worker.reporter import Reporter

MOMENT_S = 0.2  # How much work, beyond round trips, each slot may have waiting.
MAX_JOBS_AHEAD = 3000
_YIELD_EVERY_S = 0.0005
_CANCEL_AGAIN_S = 5
_WAKE_EVERY_JOBS = 16


@dataclass(slots=True)
class Pace:
    """How long a type's jobs have been taking here."""

    job_type: JobType
    mean_s: float | None = None
    waiting: int = 0


class Slot:
    """A task that runs one job after another. Quick jobs then need no task or timer each."""

    __slots__ = ("deadline", "job", "started", "stopped_as", "task", "timer", "timer_at")

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self.task = task
        self.job: ClaimedJob | None = None
        self.started = self.deadline = 0.0
        self.stopped_as: Report | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.timer_at = float("inf")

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
        elif self.stopped_as:
            self._cancel()
        else:
            error = f"Timeout: still running after {job.timeout:g} s"
            log_failure(job, error)
            self.stop(Report(job.job_id, job.token, "failed", error=error))


class Slots:
    def __init__(
        self, types: Registry, concurrency: int, runner: Runner, reporter: Reporter
    ) -> None:
        self.concurrency = concurrency
        self.round_trip_s = 0.0
        self.changed = asyncio.Event()  # Set as jobs leave; whoever waits on it clears it.
        self._semaphore = asyncio.Semaphore(concurrency)
        self._runner, self._reporter = runner, reporter
        self._paces = {name: Pace(job_type) for name, job_type in types.items()}
        self._waiting: collections.deque[tuple[ClaimedJob, float]] = collections.deque()
        self._ended = itertools.count()
        self._slots: set[Slot] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._overdue_timer: asyncio.TimerHandle | None = None

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not any(slot.job for slot in self._slots)

    @property
    def _horizon_s(self) -> float:
        """Work must be in hand for the round trips that fetch more."""
        return MOMENT_S + min(3 * self.round_trip_s, 1)

    def costs(self) -> dict[str, float]:
        """For each type, the part of a slot that one job fills until the horizon."""
        least, horizon_s = min(self.concurrency / MAX_JOBS_AHEAD, 1), self._horizon_s
        return {
            name: 1 if pace.mean_s is None else min(max(pace.mean_s / horizon_s, least), 1)
            for name, pace in self._paces.items()
        }

    def room(self, costs: dict[str, float]) -> float:
        """The slots left over. A job that is running long counts as long, whatever its type."""
        now, horizon_s = time.monotonic(), self._horizon_s
        running = sum(
            max(costs[slot.job.type], min((now - slot.started) / horizon_s, 1))
            for slot in self._slots
            if slot.job
        )
        return self.concurrency - running - self.in_hand(costs)

    def in_hand(self, costs: dict[str, float]) -> float:
        """The cost of the jobs that are waiting for a slot."""
        return sum(costs[name] * pace.waiting for name, pace in self._paces.items())

    def held(self) -> Iterator[AttemptId]:
        yield from ((slot.job.job_id, slot.job.token) for slot in self._slots if slot.job)
        yield from ((job.job_id, job.token) for job, _ in self._waiting)

    async def add(self, jobs: list[ClaimedJob]) -> None:
        """Never suspends, so a job is held from the moment that its claim is closed."""
        now = time.monotonic()
        for job in jobs:
            if pace := self._paces.get(job.type):
                pace.waiting += 1
                self._waiting.append((job, now))
            else:
                self._reporter.add(Report(job.job_id, job.token, "returned"))
        for _ in self._waiting:
            if self._semaphore.locked():
                self._watch_for_overdue()
                break
            await self._semaphore.acquire()
            task = asyncio.create_task(self._work(), name="slot")
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def stop(self, attempts: Collection[AttemptId] | None = None) -> None:
        """Stops these attempts, or all, and reports them as unspent."""
        self.hand_back(lambda job, _: attempts is None or (job.job_id, job.token) in attempts)
        for slot in self._slots:
            if (job := slot.job) and (attempts is None or (job.job_id, job.token) in attempts):
                slot.stop(Report(job.job_id, job.token, "interrupted"))

    def hand_back(self, chosen: Callable[[ClaimedJob, float], bool]) -> None:
        """Returns the waiting jobs that are chosen, by job and time of arrival."""
        for _ in range(len(self._waiting)):
            job, arrived = entry = self._waiting.popleft()
            if chosen(job, arrived):
                self._paces[job.type].waiting -= 1
                self._reporter.add(Report(job.job_id, job.token, "returned"))
                self._reporter.flush()
                self.changed.set()
            else:
                self._waiting.append(entry)

    def _watch_for_overdue(self) -> None:
        """Jobs that did not start within moments go back, for a worker that is idle."""

        def check() -> None:
            self._overdue_timer = None
            too_early = time.monotonic() - 2 * self._horizon_s
            if self._waiting and self._waiting[0][1] < too_early:
                self.hand_back(lambda _, arrived: arrived < too_early)
            if self._waiting:
                self._watch_for_overdue()

        if self._overdue_timer is None:
            self._overdue_timer = asyncio.get_running_loop().call_later(MOMENT_S / 2, check)

    async def _work(self) -> None:
        slot = Slot()
        self._slots.add(slot)
        waiting, clock = self._waiting, time.monotonic
        now = yielded_at = clock()
        try:
            while waiting:
                slot.job = job = waiting.popleft()[0]
                pace = self._paces[job.type]
                pace.waiting -= 1
                slot.started = now
                slot.deadline = now + job.timeout
                if slot.deadline < slot.timer_at:
                    slot.set_timer(slot.deadline)
                report = await self._runner.run(job, pace.job_type)
                slot.job = None
                if slot.stopped_as:
                    report, slot.stopped_as = slot.stopped_as, None
                while slot.task.cancelling():  # The next job starts with a clean slate.
                    slot.task.uncancel()
                self._reporter.add(report)
                # With many in hand, one job more or less is not worth waking a claim loop for.
                if len(waiting) < 2 * _WAKE_EVERY_JOBS or next(self._ended) % _WAKE_EVERY_JOBS == 0:
                    self.changed.set()

                now = clock()
                if waiting and now - yielded_at > _YIELD_EVERY_S:
                    # Handlers that never suspend would starve the heartbeat. The wait counts as
                    # their time, since such jobs gain nothing from more slots.
                    await asyncio.sleep(0)
                    now = yielded_at = clock()
                took_s = now - slot.started
                if pace.mean_s is None:
                    # Only a job that did its work shows how long that takes.
                    pace.mean_s = took_s if report.outcome == "done" else None
                else:
                    pace.mean_s += (took_s - pace.mean_s) / 8
        finally:
            slot.clear_timer()
            self._slots.discard(slot)
            self._semaphore.release()
            self._reporter.flush()  # Nothing is waiting, so no more reports are about to come.
