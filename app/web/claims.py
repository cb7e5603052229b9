"""Claims that wait for work. A parked claim holds a future, and no database connection."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

from app.jobs.job_type import jobs_and_window
from app.jobs.registry import Registry
from app.protocol import ClaimedJob
from app.queue import attempts
from app.queue.attempts import Claim, Turns
from app.queue.database import Database
from app.queue.enqueue import JobRow
from app.queue.maintenance import claim_trials
from app.web.hints import POLL_EVERY_S, Hints
from app.web.maintenance import Maintenance

FORGET_LINE_S = 3600
LONGEST_TIMED_WINDOW_S = 60  # For a rate with a longer one, the poll is soon enough.


@dataclass(eq=False)
class Line:
    """The claims that offer the same types and queues: any of them can take what another can."""

    types: frozenset[str]
    queues: frozenset[str] | None
    turns: Turns = field(default_factory=Turns)
    parked: dict[Parked, None] = field(default_factory=dict)  # Longest waiting first.
    looking: int = 0  # Claims that are asking the database, or have been woken to.
    hints: int = 0
    used_at: float = 0

    def take_parked(self) -> Parked | None:
        while self.parked:
            parked = next(iter(self.parked))
            del self.parked[parked]
            if not parked.poller_gone():
                return parked
            parked.wake()
        return None

    def wake_one(self) -> None:
        if parked := self.take_parked():
            parked.wake()


@dataclass(eq=False)
class Parked:
    line: Line
    claim: Claim
    poller_gone: Callable[[], bool]
    woken: asyncio.Future[ClaimedJob | None]
    dismissed: bool = False

    def wake(self, job: ClaimedJob | None = None) -> None:
        """With a job that is now this claim's, or with none to make it look."""
        if not self.woken.done():
            self.line.looking += 1
            self.woken.set_result(job)

    def expire(self) -> None:
        if self in self.line.parked:  # Otherwise a hand-off has it, and will wake it.
            del self.line.parked[self]
            self.wake()


class Claims:
    def __init__(
        self,
        db: Database,
        registry: Registry,
        hints: Hints,
        maintenance: Maintenance,
        max_bytes: int,
    ) -> None:
        self._db, self._hints, self._maintenance = db, hints, maintenance
        self._watched = set(filter(registry.is_watched, registry))
        rates = {name: rate for name, one in registry.items() if (rate := one.options.rate)}
        windows = {name: jobs_and_window(rate)[1] for name, rate in rates.items()}
        self._windows = {name: s for name, s in windows.items() if s <= LONGEST_TIMED_WINDOW_S}
        self._max_bytes = max_bytes
        self._lines: dict[Hashable, Line] = {}
        self._closing = False
        self.claimers: dict[int, Claim] = {}  # Since the chore last recorded them.
        self.jobs_claimed = 0
        hints.on("ready", self.wake)
        hints.on("dismiss", self._dismiss)

    async def take(
        self,
        claim: Claim,
        wait_s: float,
        poller_gone: Callable[[], bool],
        before_parking: Callable[[], Awaitable[object]] | None = None,
    ) -> list[ClaimedJob]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + wait_s
        self.claimers[claim.instance] = claim
        line = self._line_of(claim)
        line.used_at = deadline
        line.looking += 1
        try:
            while True:
                hints = line.hints
                is_up = self._maintenance.is_surely_up or not await self._maintenance.current()
                look = attempts.claim if is_up else claim_trials
                if jobs := await look(self._db, claim, line.turns, self._max_bytes):
                    self.jobs_claimed += len(jobs)
                    line.wake_one()  # There may be more.
                    if self._windows:
                        self._wake_as_rates_free(jobs)
                    return jobs
                left_s = deadline - loop.time()
                if left_s <= 0 or self._closing or poller_gone():
                    if line.hints != hints:
                        line.wake_one()
                    return []
                if before_parking:
                    await before_parking()
                if line.hints != hints:
                    continue  # Work arrived after our snapshot, and found nobody parked.
                parked = Parked(line, claim, poller_gone, loop.create_future())
                line.parked[parked] = None
                line.looking -= 1
                timer = loop.call_later(left_s, parked.expire)
                try:
                    job = await parked.woken
                finally:
                    timer.cancel()
                if job:
                    self.jobs_claimed += 1
                    return [job]
                if self._closing or parked.dismissed or poller_gone():
                    return []
        finally:
            line.looking -= 1

    def reserve(self, job: JobRow) -> Parked | None:
        """Takes out a parked claim that has nothing ahead of this job. The caller must wake it."""
        if job.delay_s or job.run_at or job.files or job.link or job.type in self._watched:
            return None
        if not self._maintenance.is_surely_up:
            return None
        for line in self._lines.values():
            if (
                line.parked
                and not line.looking
                and job.type in line.types
                and (line.queues is None or job.queue in line.queues)
                and (parked := line.take_parked())
            ):
                return parked
        return None

    def wake(self, job_type: str | None) -> None:
        # In no fixed order: a host that had to give a job back must not always be first for it.
        for line in random.sample(list(self._lines.values()), len(self._lines)):
            if job_type is None or job_type in line.types:
                line.hints += 1
                line.wake_one()

    async def poll_forever(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(POLL_EVERY_S)
            oldest = loop.time() - FORGET_LINE_S
            self._lines = {key: line for key, line in self._lines.items() if line.used_at > oldest}
            self.wake(None)

    def close(self) -> None:
        self._closing = True
        for line in self._lines.values():
            while line.parked:
                line.wake_one()

    def _wake_as_rates_free(self, jobs: list[ClaimedJob]) -> None:
        loop = asyncio.get_running_loop()
        for name in self._windows.keys() & {job.type for job in jobs}:
            loop.call_later(self._windows[name] + 0.002, self._hints.send, "ready", [name])

    def _dismiss(self, instance: str | None) -> None:
        """Answers a worker's parked claims. If it still wanted one, it claims again."""
        for line in self._lines.values():
            for parked in [one for one in line.parked if str(one.claim.instance) == instance]:
                parked.dismissed = True
                parked.expire()

    def _line_of(self, claim: Claim) -> Line:
        offer = frozenset(claim.costs), None if claim.queues is None else frozenset(claim.queues)
        # Hosts have different apps, so one cannot stand in for another.
        key = *offer, claim.instance if claim.hub_rules and claim.hub_rules[0] else None
        if key not in self._lines:
            self._lines[key] = Line(*offer)
        return self._lines[key]
