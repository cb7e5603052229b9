"""Runs claimed jobs under a semaphore, and knows how much more work would start within moments."""

import asyncio
import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from typing import Any

from app.jobs.registry import Registry
from app.jobs.runner import Runner
from app.protocol import AttemptId, ClaimedJob, Report
from app.worker.inputs import Inputs
from app.worker.link import Link
from app.worker.outbox import WORTH_KEEPING_S, Outbox
from app.worker.pace import FETCH_MARGIN, Pace
from app.worker.slot import Slot
from app.worker.starts import announce_start

MOMENT_S = 0.2  # How much work, beyond round trips, each slot may have waiting.
MAX_JOBS_AHEAD = 3000
_YIELD_EVERY_S = 0.0005
_WAKE_EVERY_JOBS = 16
_ALONE_POLL_S = 0.02
_WAIT_PER_FETCH = 4  # Handing a job back wastes its download, so it waits this many times as long.
_Line = collections.deque[tuple[ClaimedJob, float]]


class Slots:
    def __init__(
        self,
        types: Registry,
        concurrency: int,
        runner: Runner,
        inputs: Inputs,
        outbox: Outbox,
        link: Link,
        changed: asyncio.Event,
    ) -> None:
        self.concurrency = concurrency
        self.round_trip_s = 0.0
        self.changed = changed  # Set as jobs leave; whoever waits on it clears it.
        self._semaphore = asyncio.Semaphore(concurrency)
        self._runner, self._inputs, self._outbox, self._link = runner, inputs, outbox, link
        self._reporter = outbox.reporter
        self._caps = {name: cap for name, one in types.items() if (cap := one.options.concurrency)}
        self._paces = {name: Pace(one, not one.options.rerun) for name, one in types.items()}
        # Each with the time from which its wait counts.
        self._waiting: _Line = collections.deque()
        self._waiting_alone: _Line = collections.deque()
        self.runs_one_alone = False
        self._ended = itertools.count()
        self._slots: set[Slot] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._overdue_timer: asyncio.TimerHandle | None = None

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._waiting_alone or any(True for _ in self._started()))

    @property
    def _horizon_s(self) -> float:
        """Work must be in hand for the round trips that fetch more."""
        return MOMENT_S + min(3 * self.round_trip_s, 1)

    def costs(self) -> dict[str, float]:
        """For each type, the part of a slot that one job fills until the horizon."""
        least, horizon_s = min(self.concurrency / MAX_JOBS_AHEAD, 1), self._horizon_s
        return {name: pace.cost(horizon_s, least) for name, pace in self._paces.items()}

    @property
    def types(self) -> Collection[str]:
        return self._paces

    def allowances(self) -> dict[str, int]:
        """For each type that is limited just now, how many more of its jobs may be held."""
        left = {}
        if self._caps:
            held = collections.Counter(job.type for job in self._started())
            left = {n: cap - held[n] - self._paces[n].waiting for n, cap in self._caps.items()}
        if len(self._inputs.troubled) >= self.concurrency:  # The store is out of reach.
            left |= {name: 0 for name, pace in self._paces.items() if pace.has_inputs}
        return left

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
        troubled = self._inputs.troubled
        fetching = sum(
            costs[job.type] for one, job in self._inputs.fetching.items() if one not in troubled
        )
        return self.concurrency - running - fetching - self.in_hand(costs)

    def in_hand(self, costs: dict[str, float]) -> float:
        """The cost of the jobs that are waiting for a slot."""
        return sum(costs[name] * pace.waiting for name, pace in self._paces.items())

    def held(self) -> Iterator[AttemptId]:
        yield from ((job.job_id, job.token) for job in self._started())
        for line in (self._waiting, self._waiting_alone):
            yield from ((job.job_id, job.token) for job, _ in line)

    def _started(self) -> Iterator[ClaimedJob]:
        yield from (slot.job for slot in self._slots if slot.job)
        yield from self._inputs.fetching.values()

    async def add(self, jobs: list[ClaimedJob]) -> None:
        """Never suspends, so a job is held from the moment that its claim is closed."""
        now = time.monotonic()
        for job in jobs:
            if not (pace := self._paces.get(job.type)):
                self._reporter.add(Report(job.job_id, job.token, "returned"))
            elif job.files and job.files.inputs:
                pace.fetch_s = pace.fetch_s or self._horizon_s
                self._inputs.fetch(job, functools.partial(self._fetched, now))
            else:
                pace.waiting += 1
                (self._waiting_alone if job.alone else self._waiting).append((job, now))
        await self._fill_slots()

    async def _fetched(self, began: float, job: ClaimedJob) -> None:
        pace, now = self._paces[job.type], time.monotonic()
        took_s = now - began
        pace.fetch_s = took_s if pace.mean_s is None else ((pace.fetch_s or took_s) + took_s) / 2
        pace.waiting += 1
        line = self._waiting_alone if job.alone else self._waiting
        line.append((job, now + _WAIT_PER_FETCH * took_s))
        await self._fill_slots()

    async def _fill_slots(self) -> None:
        if self._waiting_alone and not self.runs_one_alone:
            self.runs_one_alone = True
            self._spawn(self._work_alone())
        for _ in self._waiting or self._waiting_alone:
            if self._semaphore.locked() or self.runs_one_alone:
                self._watch_for_overdue()
                break
            await self._semaphore.acquire()
            self._spawn(self._work(self._waiting))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work, name="slot"))
        task.add_done_callback(self._tasks.discard)

    async def _work_alone(self) -> None:
        """Nothing is claimed or started meanwhile. It begins once the other slots have ended."""
        while self._waiting_alone:
            self._waiting_alone[0] = self._waiting_alone[0][0], math.inf  # It is next, so it stays.
            # Should this job kill the worker, the results of others had better be out by then.
            give_up_at = time.monotonic() + 1
            while self._slots or (not self._outbox.is_empty and time.monotonic() < give_up_at):
                await asyncio.sleep(_ALONE_POLL_S)
            await self._semaphore.acquire()
            await self._work(self._waiting_alone, just_one=True)
        self.runs_one_alone = False
        self.changed.set()
        await self._fill_slots()

    def stop(self, attempts: Collection[AttemptId] | None = None) -> None:
        """Stops these attempts, or all, and reports them as unspent."""
        self.hand_back(lambda job, _: attempts is None or (job.job_id, job.token) in attempts)
        self._inputs.stop(attempts)
        for slot in self._slots:
            if (job := slot.job) and (attempts is None or (job.job_id, job.token) in attempts):
                slot.stop(Report(job.job_id, job.token, "interrupted"))

    def hand_back(self, chosen: Callable[[ClaimedJob, float], bool]) -> None:
        """Returns the waiting jobs that are chosen, by job and time of arrival."""
        for line in (self._waiting, self._waiting_alone):
            for _ in range(len(line)):
                job, arrived = entry = line.popleft()
                if chosen(job, arrived):
                    self._paces[job.type].waiting -= 1
                    self._outbox.post(Report(job.job_id, job.token, "returned"))
                    self._reporter.flush()
                else:
                    line.append(entry)

    def _watch_for_overdue(self) -> None:
        """Jobs that did not start within moments go back, for a worker that is idle."""

        def check() -> None:
            self._overdue_timer = None
            too_early = time.monotonic() - 2 * self._horizon_s
            waiting = [*self._waiting, *self._waiting_alone]
            if any(since < too_early for _, since in waiting):
                self.hand_back(lambda _, arrived: arrived < too_early)
            if waiting:
                self._watch_for_overdue()

        if self._overdue_timer is None:
            self._overdue_timer = asyncio.get_running_loop().call_later(MOMENT_S / 2, check)

    def _wake_when_ending(self, after_s: float) -> None:
        asyncio.get_running_loop().call_later(max(after_s, 0) + 0.002, self.changed.set)

    async def _run_announced(self, slot: Slot, job: ClaimedJob, pace: Pace) -> Report:
        """For a job whose loss would be held against it: the web must first know that it began."""
        attempt = job.job_id, job.token
        job.once = pace.once = pace.once or job.once
        slot.clear_timer()
        try:
            started = await announce_start(self._link, job)
        except asyncio.CancelledError:
            started = slot.stopped_as = None
        if started is None:
            return Report(*attempt, "returned")
        slot.started = time.monotonic()
        slot.deadline = slot.started + job.timeout + pace.job_type.own_timeout_s
        slot.set_timer(slot.deadline)
        if job.once:
            self._runner.starts[attempt] = started
        try:
            return await self._runner.run(job, pace.job_type)
        finally:
            self._runner.starts.pop(attempt, None)

    async def _work(self, waiting: _Line, *, just_one: bool = False) -> None:
        slot = Slot()
        self._slots.add(slot)
        clock = time.monotonic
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
                    self._wake_when_ending(pace.mean_s - FETCH_MARGIN * pace.fetch_s)
                if job.alone or job.once or pace.once:
                    report = await self._run_announced(slot, job, pace)
                else:
                    report = await self._runner.run(job, pace.job_type)
                slot.job = None
                if slot.stopped_as:
                    report, slot.stopped_as = slot.stopped_as, None
                while slot.task.cancelling():  # The next job starts with a clean slate.
                    slot.task.uncancel()
                now = clock()
                keep = now - slot.started >= WORTH_KEEPING_S
                if keep or self._runner.scratches:
                    self._outbox.post(report, keep=keep)
                else:
                    self._reporter.add(report)
                # With many in hand, one job more or less is not worth waking a claim loop for.
                if len(waiting) < 2 * _WAKE_EVERY_JOBS or next(self._ended) % _WAKE_EVERY_JOBS == 0:
                    self.changed.set()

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
                if just_one:
                    break
        finally:
            slot.clear_timer()
            self._slots.discard(slot)
            self._semaphore.release()
            self._reporter.flush()  # Nothing is waiting, so no more reports are about to come.
