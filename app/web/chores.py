"""The web's own upkeep. Each chore makes one bounded pass, and says when the next is due."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from app.protocol import Report
from app.queue import attempts, upkeep, workers
from app.queue.database import DATABASE_ERRORS, Database
from app.tasks import wait_for
from app.web.claims import Claims
from app.web.hints import POLL_EVERY_S, Hints
from app.web.outcomes import Outcomes
from app.web.retention import Retention

log = logging.getLogger("towline.web")
BATCH_JOBS = 5000
VACUUM_AFTER_JOBS = 10_000
SHORTEST_PAUSE_S = 0.01


class Chores:
    def __init__(
        self,
        db: Database,
        claims: Claims,
        outcomes: Outcomes,
        retention: Retention,
        hints: Hints,
        lease_s: float,
    ) -> None:
        self._db, self._claims, self._outcomes, self._hints = db, claims, outcomes, hints
        self._retention, self._lease_s = retention, lease_s
        self._scheduled = asyncio.Event()
        self._listening_since = self._looked_at = time.monotonic()
        self._vacuumed_at_jobs = 0
        self._recorded: dict[int, float] = {}  # When each worker instance last was.
        hints.on("scheduled", lambda _: self._scheduled.set())

    def loops(self) -> dict[str, Coroutine[Any, Any, None]]:
        return {
            "promote": self._repeat(self.promote, self._scheduled),
            "release": self._repeat(self.release_stale),
            "claimers": self._repeat(self.record_claimers),
            "vacuum": self._repeat(self.vacuum),
            "tidy": self._repeat(self.tidy),
            "prune": self._repeat(self._retention.prune_jobs),
            "sweep": self._repeat(self._retention.sweep_files),
        }

    async def promote(self) -> float:
        """Makes delayed jobs and retries claimable when their time comes."""
        types, next_due_s = await upkeep.promote(self._db, BATCH_JOBS)
        self._hints.send("ready", types)
        return POLL_EVERY_S if next_due_s is None else min(next_due_s, POLL_EVERY_S)

    async def release_stale(self) -> float:
        tick_s = self._lease_s / 20
        patience_s = self._lease_s - tick_s  # So that a job is back within its lease, not after.
        stale = await attempts.stale_attempts(self._db, patience_s, BATCH_JOBS)
        # Silence proves nothing while this process or its database could not have heard anyone.
        now = time.monotonic()
        if now - self._looked_at > self._lease_s / 3:
            self._listening_since = now
        self._looked_at = now
        if not stale or now - self._listening_since < patience_s:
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

    async def vacuum(self) -> float:
        """Claims step over dead index entries, and autovacuum looks only once a minute."""
        if self._claims.jobs_claimed - self._vacuumed_at_jobs < VACUUM_AFTER_JOBS:
            return 0.5
        self._vacuumed_at_jobs = self._claims.jobs_claimed
        started = time.monotonic()
        await upkeep.vacuum_hot_tables(self._db)
        return max(0.5, 20 * (time.monotonic() - started))  # At most a twentieth of the time.

    async def tidy(self) -> float:
        await upkeep.fold_tallies(self._db)
        await upkeep.forget_old_workers(self._db)
        return 30

    async def _repeat(
        self, chore: Callable[[], Awaitable[float]], wake: asyncio.Event | None = None
    ) -> None:
        wake = wake or asyncio.Event()
        failing = False
        while True:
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
