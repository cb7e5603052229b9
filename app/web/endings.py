"""Requests that wait for a job to end. One query looks after them all."""

import asyncio
import contextlib

from app.queue import jobs
from app.queue.database import DATABASE_ERRORS, Database
from app.tasks import wait_for
from app.web.hints import POLL_EVERY_S, Hints
from app.wire import ENDED


class Endings:
    def __init__(self, db: Database, hints: Hints) -> None:
        self._db = db
        self._waiting: dict[asyncio.Event, int] = {}
        self._look = asyncio.Event()
        self._closing = False
        hints.on("ended", lambda _: self._look.set() if self._waiting else None)

    async def wait(self, job_id: int, wait_s: float) -> None:
        if self._closing:
            return
        ended = asyncio.Event()
        self._waiting[ended] = job_id
        self._look.set()  # It may have ended since the caller looked.
        try:
            await wait_for(ended, wait_s)
        finally:
            del self._waiting[ended]

    async def watch_forever(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await wait_for(self._look, POLL_EVERY_S)
            self._look.clear()
            if not self._waiting:
                continue
            started = loop.time()
            with contextlib.suppress(*DATABASE_ERRORS):
                statuses = await jobs.statuses(self._db, list(set(self._waiting.values())))
                for ended, job_id in self._waiting.items():
                    if statuses.get(job_id) in ENDED:
                        ended.set()
            # However many wait, looking takes no more than a quarter of one connection's time.
            await asyncio.sleep(min(3 * (loop.time() - started), POLL_EVERY_S))

    def close(self) -> None:
        self._closing = True
        for ended in self._waiting:
            ended.set()
