"""The web's own upkeep. Each chore makes one bounded pass, and says when the next is due."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from app.protocol import Report
from app.queue import job_types, losses, receipts, upkeep, workers
from app.queue.database import DATABASE_ERRORS, Database
from app.tasks import wait_for
from app.web.alerts import Alerter
from app.web.claims import Claims
from app.web.hints import POLL_EVERY_S, Hints
from app.web.hub import Hub
from app.web.maintenance import Maintenance
from app.web.outcomes import Outcomes
from app.web.retention import Retention
from app.web.schedules import Schedules
from app.web.summarising import Summariser
from app.web.vacuum import Vacuum

log = logging.getLogger("towline.web")
BATCH_JOBS = 5000
BATCH_RECEIPTS = 50_000
SHORTEST_PAUSE_S = 0.01


class Chores:
    def __init__(
        self,
        db: Database,
        claims: Claims,
        outcomes: Outcomes,
        retention: Retention,
        hub: Hub,
        schedules: Schedules,
        alerter: Alerter,
        hints: Hints,
        maintenance: Maintenance,
        lease_s: float,
        publish: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._db, self._claims, self._outcomes, self._hints = db, claims, outcomes, hints
        self._retention, self._hub, self._lease_s = retention, hub, lease_s
        self._schedules, self._alerter = schedules, alerter
        self._maintenance, self._publish = maintenance, publish
        self._scheduled = asyncio.Event()
        self._listening_since = self._looked_at = time.monotonic()
        self._candidate, self._leading = secrets.randbits(63), asyncio.Event()
        self._recorded: dict[int, float] = {}  # When each worker instance last was.
        hints.on("scheduled", lambda _: self._scheduled.set())

    def loops(self) -> dict[str, Coroutine[Any, Any, None]]:
        """Every web promotes and ticks, so that jobs are on time even with no leader."""
        while_up = self._maintenance.while_up
        return {
            "elect": self._repeat(self.elect),
            "promote": self._repeat(self.promote, self._scheduled),
            "schedules": self._repeat(while_up(self._schedules.tick)),
            "claimers": self._repeat(self.record_claimers),
            "vacuum": self._repeat(Vacuum(self._db, self._claims, self._lease_s).vacuum),
            "release": self._repeat(self.release_stale, leader_only=True),
            "summarise": self._repeat(while_up(Summariser(self._db).summarise), leader_only=True),
            "alerts": self._repeat(while_up(self.check_alerts), leader_only=True),
            "tidy": self._repeat(while_up(self.tidy), leader_only=True),
            "receipts": self._repeat(while_up(self.forget_receipts), leader_only=True),
            "prune": self._repeat(while_up(self._retention.prune_jobs), leader_only=True),
            "sweep": self._repeat(while_up(self._retention.sweep_files), leader_only=True),
            "vanished": self._repeat(
                while_up(self._hub.cancel_for_vanished_apps), leader_only=True
            ),
            "posts": self._repeat(while_up(self._hub.forget_old_posts), leader_only=True),
        }

    @contextlib.asynccontextmanager
    async def taking_part(self) -> AsyncIterator[None]:
        """SQL knows this web's types before its first request; another leads once it has gone."""
        try:
            await self.elect()
            if not self._leading.is_set():
                await self._publish(False)
            yield
        finally:
            with contextlib.suppress(*DATABASE_ERRORS):
                await upkeep.lead(self._db, self._candidate, 0)

    async def elect(self) -> float:
        """The leader's job files decide. Two webs that both think they lead do no harm."""
        term_s = self._lease_s / 4
        if not await upkeep.lead(self._db, self._candidate, term_s):
            self._leading.clear()
        elif not self._leading.is_set():
            await self._publish(True)
            log.info("this web does the chores")
            self._leading.set()
        self._note_listening()
        return term_s / 3

    def _note_listening(self) -> float:
        """For how long this process and its database could have heard a worker."""
        now = time.monotonic()
        if now - self._looked_at > self._lease_s / 3:
            self._listening_since = now
        self._looked_at = now
        return now - self._listening_since

    async def promote(self) -> float:
        """Makes delayed jobs and retries claimable when their time comes."""
        types, next_due_s = await upkeep.promote(self._db, BATCH_JOBS)
        self._hints.send("ready", types)
        return POLL_EVERY_S if next_due_s is None else min(next_due_s, POLL_EVERY_S)

    async def release_stale(self) -> float:
        tick_s = self._lease_s / 20
        patience_s = self._lease_s - tick_s  # So that a job is back within its lease, not after.
        stale = await losses.stale(self._db, patience_s, BATCH_JOBS)
        if self._note_listening() < patience_s or not stale:  # Otherwise silence proves nothing.
            return tick_s
        silent = [(row["job_id"], row["token"]) for row in stale if not row["overdue"]]
        await self._outcomes.release(silent, "the worker went silent")
        late = "Timeout: the worker reported nothing in time"
        await self._outcomes.record(
            [Report(row[0], row[1], "failed", error=late) for row in stale if row["overdue"]]
        )
        names = ", ".join(sorted({row["worker"] for row in stale}))
        log.warning("took back %d jobs from silent workers: %s", len(stale), names)
        return 0 if len(stale) == BATCH_JOBS else tick_s

    async def record_claimers(self) -> float:
        """A claim shows that its worker is there. Writing that here keeps it off the hot path."""
        now, claimers = time.monotonic(), self._claims.claimers
        lately = now - self._lease_s / 10
        self._recorded = {one: at for one, at in self._recorded.items() if at > lately}
        if due := [claimers.pop(one) for one in claimers.keys() - self._recorded]:
            await workers.record_claimers(self._db, due)
            self._recorded |= {claim.instance: now for claim in due}
        return 0.25

    async def check_alerts(self) -> float:
        return await self._alerter.check(could_hear_workers=self._note_listening() > self._lease_s)

    async def tidy(self) -> float:
        await upkeep.fold_tallies(self._db)
        await upkeep.forget_old_workers(self._db)
        await upkeep.forget_old_stops(self._db)
        await job_types.forget_old_starts(self._db)
        return 30

    async def forget_receipts(self) -> float:
        return 0 if await receipts.forget_old(self._db, BATCH_RECEIPTS) == BATCH_RECEIPTS else 60

    async def _repeat(
        self,
        chore: Callable[[], Awaitable[float]],
        wake: asyncio.Event | None = None,
        *,
        leader_only: bool = False,
    ) -> None:
        wake = wake or asyncio.Event()
        failing = False
        while True:
            if leader_only:
                await self._leading.wait()
            wake.clear()
            try:
                pause_s = await chore()
                failing = False
            except DATABASE_ERRORS as error:
                if not failing:
                    log.warning(
                        "the chore %s failed, and will keep trying: %r", chore.__name__, error
                    )
                pause_s, failing = 1, True
            await asyncio.sleep(SHORTEST_PAUSE_S)
            await wait_for(wake, pause_s - SHORTEST_PAUSE_S)
