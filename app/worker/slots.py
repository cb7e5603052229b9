"""Runs claimed jobs under a semaphore, and knows how much more work would start within moments."""

import asyncio
import collections
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from app.jobs.job_type import JobType
from app.jobs.registry import Registry
from app.jobs.runner import Runner, log_failure
from app.protocol import AttemptId, ClaimedJob, Report
from app.worker.files import Files
from app.worker.reporter import Reporter

MOMENT_S = 0.2  # How much work, beyond round trips, each slot may have waiting.
MAX_JOBS_AHEAD = 3000
_YIELD_EVERY_S = 0.0005
_CANCEL_AGAIN_S = 5
_WAKE_EVERY_JOBS = 16
_MOST_FETCHES_PER_SLOT = 8
_FETCH_MARGIN = 1.5
_WAIT_PER_FETCH = 4  # Handing a job back wastes its download, so it waits this many times as long.


@dataclass(slots=True)
class Pace:
    """How long a type's jobs have been taking here."""

    job_type: JobType
    mean_s: float | None = None
    waiting: int = 0
    fetch_s: float | None = None  # For their inputs, if they have had any.

    def cost(self, horizon_s: float, least: float) -> float:
        if self.mean_s is None:
            return 1
        if self.fetch_s is None:
            return min(max(self.mean_s / horizon_s, least), 1)
        return min(max(max(self.mean_s, self.fetch_s) / horizon_s, 1 / _MOST_FETCHES_PER_SLOT), 1)

    def is_ending(self, elapsed_s: float) -> bool:
        """Whether a job will be over by the time that the next one's inputs could be here."""
        if self.mean_s is None or self.fetch_s is None:
            return False
        return abs(self.mean_s - elapsed_s) <= _FETCH_MARGIN * self.fetch_s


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
        self, types: Registry, concurrency: int, runner: Runner, files: Files, reporter: Reporter
    ) -> None:
        self.concurrency = concurrency
        self.round_trip_s = 0.0
        self.changed = files.changed
        self._semaphore = asyncio.Semaphore(concurrency)
        self._runner, self._files, self._reporter = runner, files, reporter
        self.caps = {name: cap for name, one in types.items() if (cap := one.options.concurrency)}
        self._paces = {name: Pace(job_type) for name, job_type in types.items()}
        # Each with the time from which its wait counts.
        self._waiting: collections.deque[tuple[ClaimedJob, float]] = collections.deque()
        self._ended = itertools.count()
        self._slots: set[Slot] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._overdue_timer: asyncio.TimerHandle | None = None

    @property
    def is_empty(self) -> bool:
        return (
            not self._waiting and self._files.is_empty and not any(one.job for one in self._slots)
        )

    @property
    def _horizon_s(self) -> float:
        """Work must be in hand for the round trips that fetch more."""
        return MOMENT_S + min(3 * self.round_trip_s, 1)

    def costs(self) -> dict[str, float]:
        """For each type, the part of a slot that one job fills until the horizon."""
        least, horizon_s = min(self.concurrency / MAX_JOBS_AHEAD, 1), self._horizon_s
        return {name: pace.cost(horizon_s, least) for name, pace in self._paces.items()}

    def allowances(self) -> dict[str, int]:
        """For each type that has a `concurrency`, how many more of its jobs may be held."""
        if not self.caps:
            return {}
        held = collections.Counter(job.type for job in self._started())
        return {
            name: cap - held[name] - self._paces[name].waiting for name, cap in self.caps.items()
        }

    def room(self, costs: dict[str, float], *, fetch_ahead: bool) -> float:
        """The slots left over. A job that is running long counts as long, whatever its type.

        With `fetch_ahead` a job that is ending counts as gone, so its successor's inputs can come.
        """
        now, horizon_s = time.monotonic(), self._horizon_s
        running = sum(
            max(costs[slot.job.type], min((now - slot.started) / horizon_s, 1))
            for slot in self._slots
            if slot.job
            and not (fetch_ahead and self._paces[slot.job.type].is_ending(now - slot.started))
        )
        fetching = sum(costs[job.type] for job in self._files.fetching.values())
        return self.concurrency - running - fetching - self.in_hand(costs)

    def in_hand(self, costs: dict[str, float]) -> float:
        """The cost of the jobs that are waiting for a slot."""
        return sum(costs[name] * pace.waiting for name, pace in self._paces.items())

    def held(self) -> Iterator[AttemptId]:
        yield from ((slot.job.job_id, slot.job.token) for slot in self._slots if slot.job)
        yield from ((job.job_id, job.token) for job, _ in self._waiting)
        yield from self._files.held()

    def _started(self) -> Iterator[ClaimedJob]:
        yield from (slot.job for slot in self._slots if slot.job)
        yield from self._files.fetching.values()

    async def add(self, jobs: list[ClaimedJob]) -> None:
        """Never suspends, so a job is held from the moment that its claim is closed."""
        now = time.monotonic()
        for job in jobs:
            if not (pace := self._paces.get(job.type)):
                self._reporter.add(Report(job.job_id, job.token, "returned"))
            elif job.files and job.files.inputs:
                pace.fetch_s = pace.fetch_s or self._horizon_s
                self._files.fetch(job, functools.partial(self._fetched, now))
            else:
                pace.waiting += 1
                self._waiting.append((job, now))
        await self._fill_slots()

    async def _fetched(self, began: float, job: ClaimedJob) -> None:
        pace, now = self._paces[job.type], time.monotonic()
        took_s = now - began
        pace.fetch_s = took_s if pace.mean_s is None else ((pace.fetch_s or took_s) + took_s) / 2
        pace.waiting += 1
        self._waiting.append((job, now + _WAIT_PER_FETCH * took_s))
        await self._fill_slots()

    async def _fill_slots(self) -> None:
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
        self._files.stop(attempts)
        for slot in self._slots:
            if (job := slot.job) and (attempts is None or (job.job_id, job.token) in attempts):
                slot.stop(Report(job.job_id, job.token, "interrupted"))

    def hand_back(self, chosen: Callable[[ClaimedJob, float], bool]) -> None:
        """Returns the waiting jobs that are chosen, by job and time of arrival."""
        for _ in range(len(self._waiting)):
            job, arrived = entry = self._waiting.popleft()
            if chosen(job, arrived):
                self._paces[job.type].waiting -= 1
                self._files.end(job, Report(job.job_id, job.token, "returned"))
                self._reporter.flush()
                self.changed.set()
            else:
                self._waiting.append(entry)

    def _watch_for_overdue(self) -> None:
        """Jobs that did not start within moments go back, for a worker that is idle."""

        def check() -> None:
            self._overdue_timer = None
            too_early = time.monotonic() - 2 * self._horizon_s
            if any(since < too_early for _, since in self._waiting):
                self.hand_back(lambda _, arrived: arrived < too_early)
            if self._waiting:
                self._watch_for_overdue()

        if self._overdue_timer is None:
            self._overdue_timer = asyncio.get_running_loop().call_later(MOMENT_S / 2, check)

    def _wake_when_ending(self, after_s: float) -> None:
        asyncio.get_running_loop().call_later(max(after_s, 0) + 0.002, self.changed.set)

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
                if pace.fetch_s and pace.mean_s:
                    self._wake_when_ending(pace.mean_s - _FETCH_MARGIN * pace.fetch_s)
                report = await self._runner.run(job, pace.job_type)
                slot.job = None
                if slot.stopped_as:
                    report, slot.stopped_as = slot.stopped_as, None
                while slot.task.cancelling():  # The next job starts with a clean slate.
                    slot.task.uncancel()
                if self._runner.scratches:
                    self._files.end(job, report)
                else:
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
