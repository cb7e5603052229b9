"""The chore that vacuums the hot tables, and names whatever holds that back."""

import logging
import time

from app.queue import upkeep
from app.queue.database import Database
from app.web.claims import Claims

log = logging.getLogger("towline.web")
VACUUM_AFTER_JOBS = 10_000


class Vacuum:
    def __init__(self, db: Database, claims: Claims, lease_s: float) -> None:
        self._db, self._claims, self._lease_s = db, claims, lease_s
        self._vacuumed_at_jobs = 0
        self._blocker: tuple[str, str] | None = None
        self._blocked_since, self._warned = 0.0, False

    async def vacuum(self) -> float:
        """Claims step over dead index entries, and autovacuum looks only once a minute."""
        due = self._claims.jobs_claimed - self._vacuumed_at_jobs >= VACUUM_AFTER_JOBS
        if due or self._blocker:
            was_blocked = self._blocker
            if await self._is_still_blocked():
                return 1
            due = due or bool(was_blocked)
        if not due:
            return 0.5
        self._vacuumed_at_jobs = self._claims.jobs_claimed
        started = time.monotonic()
        await upkeep.vacuum_hot_tables(self._db)
        return max(0.5, 20 * (time.monotonic() - started))  # At most a twentieth of the time.

    async def _is_still_blocked(self) -> bool:
        """Whether the oldest snapshot is the one from before, so that a vacuum is no use."""
        blocker, now = await upkeep.vacuum_blocker(self._db), time.monotonic()
        if blocker is None or blocker != self._blocker:
            if self._warned:
                log.info("vacuum is no longer held back")
            self._blocker, self._blocked_since, self._warned = blocker, now, False
            return False
        if not self._warned and now - self._blocked_since > self._lease_s:
            log.warning(
                "%s has held a snapshot for %d s or more, which holds back vacuum and slows "
                "claims; end that transaction",
                blocker[0],
                now - self._blocked_since,
            )
            self._warned = True
        return True
