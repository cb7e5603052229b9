"""Chores that remove what is no longer wanted: old jobs, and then their files."""

import logging
import time

from app.queue import files, upkeep
from app.queue.database import Database
from app.queue.files import Trashed
from app.settings import WebSettings
from app.storage.store import Staged, Store, StoreUnavailable
from app.tasks import each

log = logging.getLogger("towline.web")
BATCH = 1000
_DAY_S = 86400
_LONGEST_PAUSE_S = 600
_SWEEP_EVERY_S = 10


class Retention:
    def __init__(self, db: Database, store: Store, settings: WebSettings) -> None:
        self._db, self._store = db, store
        self._keep_s = settings.retention_days * _DAY_S
        self._keep_failed_s = max(settings.retention_failed_days * _DAY_S, self._keep_s)
        self._after_id = 0

    async def prune_jobs(self) -> float:
        started = time.monotonic()
        keep = self._keep_s, self._keep_failed_s
        self._after_id = await upkeep.prune(self._db, self._after_id, BATCH, *keep) or 0
        if self._after_id:
            return 4 * (time.monotonic() - started)  # At most a fifth of one connection's time.
        return min(self._keep_s / 4, _LONGEST_PAUSE_S)

    async def sweep_files(self) -> float:
        seen = await files.sweep(self._db, BATCH)
        trash = await files.take_trash(self._db, BATCH)
        cleared, refusals = [], []

        async def clear(file: Trashed) -> None:
            try:
                if file.upload:  # First, so that it cannot be published after the delete.
                    await self._store.discard(Staged(file.id, file.key, file.upload))
                if file.ours:
                    await self._store.delete(file.key)
                cleared.append(file.id)
            except StoreUnavailable as error:
                refusals.append(error)

        await each(trash, clear, at_once=4)
        if cleared:
            await files.empty_trash(self._db, cleared)
        if refusals:
            log.warning("%d files could not be deleted yet: %s", len(refusals), refusals[0])
        return 0 if BATCH in (seen, len(trash)) else min(self._keep_s / 4, _SWEEP_EVERY_S)
