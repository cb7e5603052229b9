"""The reasons for a worker to stop claiming although it has free slots."""

import asyncio
import logging
from pathlib import Path

from app.disk import spare_bytes
from app.settings import WorkerSettings
from app.worker.outbox import Outbox
from app.worker.spool import Spool

log = logging.getLogger("towline.worker")
_UPLOADS_PER_SLOT = 16
_LOOK_EVERY_S = 0.5


class Brakes:
    def __init__(
        self,
        settings: WorkerSettings,
        home: Path,
        spool: Spool,
        outbox: Outbox,
        changed: asyncio.Event,
    ) -> None:
        self._settings, self._home, self._spool, self._outbox = settings, home, spool, outbox
        self._changed = changed
        self._disk_is_full = spare_bytes(home) < 0
        self.lasting: str | None = None  # A reason that was there at two looks in a row.
        self.lasting_changed = asyncio.Event()

    def reason(self) -> str | None:
        """It completes the sentence "The worker takes no jobs while ..."."""
        if self._disk_is_full:
            return "the disk that has its STATE_DIR is full"
        if self._spool.size_bytes >= self._settings.worker_spool_bytes:
            return "its spool of undelivered work is full (WORKER_SPOOL_BYTES)"
        most_uploads = _UPLOADS_PER_SLOT * self._settings.worker_concurrency
        if self._outbox.reporter.is_full or self._outbox.uploads > most_uploads:
            return "its link is behind with what it has finished"
        return None

    async def watch_forever(self) -> None:
        before = None
        while True:
            was_on, self._disk_is_full = before or self.reason(), spare_bytes(self._home) < 0
            if not (reason := self.reason()) and was_on:
                self._changed.set()
            if reason == before and reason != self.lasting:
                if reason:
                    log.warning("taking no jobs while %s", reason)
                else:
                    log.info("taking jobs again")
                self.lasting = reason
                self.lasting_changed.set()
            before = reason
            await asyncio.sleep(_LOOK_EVERY_S)
