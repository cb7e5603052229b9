"""The web's own upkeep. Each chore makes one bounded pass, and says when the next is due."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from app.protocol import Report
from app.queue import job_types, losses, receipts, upkeep, workers
from app.queue.database import Database
from app.web.alerts import Alerter
from app.web.claims import Claims
from app.web.hints import POLL_EVERY_S, Hints
from app.web.hub import Hub
from app.web.leadership import Leadership
from app.web.maintenance import Maintenance
from app.web.outcomes import Outcomes
from app.web.retention import Retention
from app.web.schedules import Schedules
from app.web.summarising import Summariser
from app.web.vacuum import Vacuum

log = logging.getLogger("towline.web")
BATCH_JOBS = 5000
BATCH_RECEIPTS = 50_000


@dataclass
class Chores:
    db: Database
    leadership: Leadership
    claims: Claims
    outcomes: Outcomes
    retention: Retention
    hub: Hub
    schedules: Schedules
    alerter: Alerter
    hints: Hints
    maintenance: Maintenance
    lease_s: float

    def __post_init__(self) -> None:
        self._scheduled = asyncio.Event()
        self._recorded: dict[int, float] = {}  # When each worker instance last was.
        self.hints.on("scheduled", lambda _: self._scheduled.set())

    def loops(self) -> dict[str, Coroutine[Any, Any, None]]:
        """Every web promotes and ticks, so that jobs are on time even with no leader."""
        repeat, while_up = self.leadership.repeat, self.maintenance.while_up
        the_leaders = [
            Summariser(self.db).summarise,
            self.check_alerts,
            self.tidy,
            self.forget_receipts,
            self.retention.prune_jobs,
            self.retention.sweep_files,
            self.hub.cancel_for_vanished_apps,
            self.hub.forget_old_posts,
        ]
        return {
            "elect": repeat(self.leadership.elect),
            "promote": repeat(self.promote, self._scheduled),
            "schedules": repeat(while_up(self.schedules.tick)),
            "claimers": repeat(self.record_claimers),
            "vacuum": repeat(Vacuum(self.db, self.claims, self.lease_s).vacuum),
            "release": repeat(self.release_stale, leader_only=True),
            **{one.__name__: repeat(while_up(one), leader_only=True) for one in the_leaders},
        }

    async def promote(self) -> float:
        """Makes delayed jobs and retries claimable when their time comes."""
        types, next_due_s = await upkeep.promote(self.db, BATCH_JOBS)
        self.hints.send("ready", types)
        return POLL_EVERY_S if next_due_s is None else min(next_due_s, POLL_EVERY_S)

    async def release_stale(self) -> float:
        tick_s = self.lease_s / 20
        patience_s = self.lease_s - tick_s  # So that a job is back within its lease, not after.
        stale = await losses.stale(self.db, patience_s, BATCH_JOBS)
        # Silence proves nothing while this web could not have heard.
        if self.leadership.listening_for_s() < patience_s or not stale:
            return tick_s
        silent = [(row["job_id"], row["token"]) for row in stale if not row["overdue"]]
        await self.outcomes.release(silent, "the worker went silent")
        late = "Timeout: the worker reported nothing in time"
        await self.outcomes.record(
            [Report(row[0], row[1], "failed", error=late) for row in stale if row["overdue"]]
        )
        names = ", ".join(sorted({row["worker"] for row in stale}))
        log.warning("took back %d jobs from silent workers: %s", len(stale), names)
        return 0 if len(stale) == BATCH_JOBS else tick_s

    async def record_claimers(self) -> float:
        """A claim shows that its worker is there. Writing that here keeps it off the hot path."""
        now, claimers = time.monotonic(), self.claims.claimers
        lately = now - self.lease_s / 10
        self._recorded = {one: at for one, at in self._recorded.items() if at > lately}
        if due := [claimers.pop(one) for one in claimers.keys() - self._recorded]:
            await workers.record_claimers(self.db, due)
            self._recorded |= {claim.instance: now for claim in due}
        return 0.25

    async def check_alerts(self) -> float:
        could_hear = self.leadership.listening_for_s() > self.lease_s
        return await self.alerter.check(could_hear_workers=could_hear)

    async def tidy(self) -> float:
        await upkeep.fold_tallies(self.db)
        await upkeep.forget_old_workers(self.db)
        await upkeep.forget_old_stops(self.db)
        await job_types.forget_old_starts(self.db)
        return 30

    async def forget_receipts(self) -> float:
        return 0 if await receipts.forget_old(self.db, BATCH_RECEIPTS) == BATCH_RECEIPTS else 60
