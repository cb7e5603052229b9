"""The web as a worker for its own jobs. It claims, beats and reports as any other does."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from typing import Any, NamedTuple

from app.jobs.failures import Failure
from app.jobs.registry import Registry
from app.jobs.runner import failure_report
from app.protocol import MAX_REPORTS, AttemptId, ClaimedJob, Heartbeat, Holdings, Report
from app.queue import losses
from app.queue.attempts import Claim
from app.queue.database import DATABASE_ERRORS, Database
from app.tasks import until, wait_for
from app.web.claims import Claims
from app.web.heartbeats import Heartbeats
from app.web.outcomes import Outcomes
from app.wire import MAX_WAIT_S

log = logging.getLogger("towline.web")
_FIRST_BEAT_AFTER_S = 0.1
_TRY_AGAIN_S = 0.5
_LAST_WORDS_S = 2


class Pool(NamedTuple):
    """Slots that no other type can fill, so that a dead destination delays only its own jobs."""

    types: Collection[str]
    slots: int
    run: Callable[[ClaimedJob], Awaitable[Report | None]]
    close: Callable[[], Awaitable[None]] | None = None
    users_code: bool = False  # It could be what has been killing the web.


class WebJobs:
    def __init__(
        self,
        db: Database,
        registry: Registry,
        claims: Claims,
        outcomes: Outcomes,
        heartbeats: Heartbeats,
        lease_s: float,
        pools: Sequence[Pool],
    ) -> None:
        self._db, self._registry, self._claims, self._pools = db, registry, claims, pools
        self._outcomes, self._heartbeats, self._lease_s = outcomes, heartbeats, lease_s
        self._name, self._instance = f"web on {socket.gethostname()}", -1 - secrets.randbits(62)
        self._numbers, self._open_claims = itertools.count(1), set[int]()
        self._running: dict[AttemptId, asyncio.Task[None]] = {}
        self._unsent: list[Report] = []
        self._has_unsent, self._must_beat = asyncio.Event(), asyncio.Event()
        self._in_doubt = self._closing = False

    def loops(self) -> dict[str, Coroutine[Any, Any, None]]:
        claiming = {f"claim {min(one.types)}": self._claim_forever(one) for one in self._pools}
        return claiming | {"web beat": self._beat_forever(), "web reports": self._report_forever()}

    def stop_claiming(self) -> None:
        self._closing = True

    async def finish(self, within_s: float) -> None:
        """Lets the running jobs end, and hands back the rest unspent."""
        await self._until_idle(within_s)
        for task in self._running.values():
            task.cancel()
        await self._until_idle(_LAST_WORDS_S)
        for pool in self._pools:
            if pool.close:
                await pool.close()

    async def _until_idle(self, within_s: float) -> None:
        await until(lambda: not (self._running or self._unsent or self._open_claims), within_s)

    async def _claim_forever(self, pool: Pool) -> None:
        busy: set[asyncio.Task[None]] = set()
        freed = asyncio.Event()

        async def until_fewer_than(count: int) -> None:
            while len(busy) >= count:
                freed.clear()
                await freed.wait()

        def ended(task: asyncio.Task[None]) -> None:
            busy.discard(task)
            freed.set()

        while not self._closing:
            await until_fewer_than(pool.slots)
            while len(self._unsent) > MAX_REPORTS:
                await asyncio.sleep(_TRY_AGAIN_S)
            for job in await self._claim(pool.types, pool.slots - len(busy)):
                job.alone = job.alone and pool.users_code
                # Whatever was started before it, it waits for; and nothing is claimed meanwhile.
                task = self._start(pool, job, after=list(busy) if job.alone or _alone(busy) else [])
                busy.add(task)
                task.add_done_callback(ended)
            if _alone(busy):
                await until_fewer_than(1)

    async def _claim(self, types: Collection[str], free: int) -> list[ClaimedJob]:
        if self._closing:
            return []
        self._open_claims.add(number := next(self._numbers))
        claim = Claim(self._name, self._instance, number, dict.fromkeys(types, 1), None, free, free)
        try:
            return await self._claims.take(claim, MAX_WAIT_S, lambda: False)
        except DATABASE_ERRORS:
            self._in_doubt = True  # It may have taken jobs, which only a heartbeat frees.
            self._must_beat.set()
        finally:
            self._open_claims.discard(number)
        await asyncio.sleep(_TRY_AGAIN_S)
        return []

    def _start(
        self, pool: Pool, job: ClaimedJob, after: list[asyncio.Task[None]]
    ) -> asyncio.Task[None]:
        attempt = job.job_id, job.token
        # What stands if it is stopped before it has an outcome.
        report: Report | None = Report(*attempt, "returned")

        async def run() -> None:
            nonlocal report
            if after:
                await asyncio.wait(after)
            if await self._may_begin(job):
                report = Report(*attempt, "interrupted")
                report = await pool.run(job)

        def ended(task: asyncio.Task[None]) -> None:
            nonlocal report
            if not task.cancelled() and (error := task.exception()):
                report = failure_report(job, Failure.of(error), with_output=False)
            del self._running[attempt]
            if report:
                self._unsent.append(report)
                self._has_unsent.set()

        task = asyncio.create_task(run(), name="alone" if job.alone else job.type)
        task.add_done_callback(ended)
        self._running[attempt] = task
        self._must_beat.set()
        return task

    async def _may_begin(self, job: ClaimedJob) -> bool:
        once = not self._registry[job.type].options.rerun
        while once or job.alone:
            with contextlib.suppress(*DATABASE_ERRORS):
                attempt = job.job_id, job.token
                return (await losses.begin(self._db, attempt, alone=job.alone, once=once)).held
            await asyncio.sleep(_TRY_AGAIN_S)
        return True

    async def _report_forever(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            while batch := self._unsent[:MAX_REPORTS]:
                try:
                    await self._outcomes.record(batch)
                    del self._unsent[: len(batch)]
                except DATABASE_ERRORS as error:
                    log.debug("the web could not record its own jobs yet: %r", error)
                    await asyncio.sleep(_TRY_AGAIN_S)

    async def _beat_forever(self) -> None:
        while True:
            if not (self._running or self._unsent or self._in_doubt):
                self._must_beat.clear()
                await wait_for(self._must_beat, None)
            await asyncio.sleep(_FIRST_BEAT_AFTER_S)  # Most jobs are over by then, and need none.
            if self._running or self._unsent or self._in_doubt:
                try:
                    await self._beat()
                except DATABASE_ERRORS:
                    self._in_doubt = True
                    await asyncio.sleep(_TRY_AGAIN_S)

    async def _beat(self) -> None:
        held = [*self._running, *((one.job_id, one.token) for one in self._unsent)]
        holdings = Holdings(held, list(self._open_claims), next(self._numbers))
        slots = sum(pool.slots for pool in self._pools)
        beat = Heartbeat(self._name, instance=self._instance, holdings=holdings, concurrency=slots)
        self._in_doubt = False
        for attempt in await self._heartbeats.answer(beat, self._lease_s / 3):
            if task := self._running.get(attempt):
                task.cancel()


def _alone(tasks: Collection[asyncio.Task[None]]) -> bool:
    return any(task.get_name() == "alone" for task in tasks)
