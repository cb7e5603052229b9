"""Group commit: requests that arrive during one insert share the next. There is no timer."""

import asyncio
import collections
import operator
from typing import NamedTuple

import asyncpg

from app.queue import receipts
from app.queue.database import UNAVAILABLE, Database
from app.queue.enqueue import FileGone, JobRow, Post, Stored, enqueue, hand_off
from app.tasks import reconnect_delays
from app.web.claims import Claims
from app.web.hints import Hints
from app.web.http import ApiError, invalid

SHARE_UP_TO_BYTES = 64 * 1024  # A larger request gains nothing, and would hold up small ones.
MAX_REQUESTS_SHARING = 256
CROWD = 16
KEY_PATIENCE_S = 5
_key_of = operator.attrgetter("key")


class Receipt(NamedTuple):
    ids: list[int]
    any_duplicate: bool


_Request = tuple[list[JobRow], str | None, asyncio.Future[Receipt | None]]


class Intake:
    def __init__(self, db: Database, claims: Claims, hints: Hints) -> None:
        self._db, self._claims, self._hints = db, claims, hints
        # An app's open transaction can hold a key, so requests with keys share apart from the rest.
        self._waiting: dict[bool, collections.deque[_Request]] = {}
        self._committers: dict[bool, asyncio.Task[None]] = {}  # The loop holds tasks only weakly.

    async def accept(
        self, jobs: list[JobRow], size_bytes: int, receipt_key: str | None = None
    ) -> Receipt:
        """Returns once the jobs are committed, all of them or none.

        A `receipt_key` that has been seen stores nothing, and gets the first answer again.
        """
        if not jobs:
            return Receipt([], False)
        if size_bytes <= SHARE_UP_TO_BYTES:
            keyed = any(map(_key_of, jobs))
            if keyed not in self._waiting:
                self._waiting[keyed] = collections.deque()
                committer = self._commit_waiting(keyed)
                self._committers[keyed] = asyncio.create_task(committer, name="group commit")
            committed: asyncio.Future[Receipt | None] = asyncio.get_running_loop().create_future()
            self._waiting[keyed].append((jobs, receipt_key, committed))
            if receipt := await committed:
                return receipt
        return await self._commit_alone(jobs, receipt_key)

    async def _commit_waiting(self, keyed: bool) -> None:
        waiting = self._waiting[keyed]
        most = max(len(waiting) // 2, CROWD)
        try:
            while waiting:
                # Half a crowd goes first, so that one half is answered while the other commits.
                count = min(len(waiting), MAX_REQUESTS_SHARING, most)
                most = MAX_REQUESTS_SHARING
                await self._commit_together([waiting.popleft() for _ in range(count)], waiting)
                await asyncio.sleep(0)  # Requests that have just been read join the next commit.
        finally:
            del self._waiting[keyed]

    async def _commit_together(
        self, requests: list[_Request], waiting: collections.deque[_Request]
    ) -> None:
        shared: list[JobRow] = []
        posts: list[Post] = []
        for jobs, receipt_key, _ in requests:
            if receipt_key:
                posts.append((receipt_key, len(shared) + 1, len(shared) + len(jobs)))
            shared += jobs
        try:
            stored = await self._store(shared, posts)
        except Exception as error:
            if isinstance(error, asyncpg.PostgresError) and not isinstance(error, UNAVAILABLE):
                # A statement that Postgres refused wrote nothing, so each request can try alone.
                for _, _, committed in requests:
                    if not committed.done():
                        committed.set_result(None)
                return
            # After a lost connection it may have committed, and another try could double its jobs.
            # Those still waiting fail too, or each would wait out the same outage in turn.
            for _, _, committed in (*requests, *waiting):
                if not committed.done():
                    committed.set_exception(error)
            waiting.clear()
            return
        start, duplicates = 0, set(stored.duplicates)
        for jobs, _, committed in requests:
            end = start + len(jobs)
            if not committed.done():
                repeats = bool(duplicates) and not duplicates.isdisjoint(range(start, end))
                committed.set_result(Receipt(stored.ids[start:end], repeats))
            start = end

    async def _commit_alone(self, jobs: list[JobRow], receipt_key: str | None) -> Receipt:
        loop = asyncio.get_running_loop()
        deadline, delays = loop.time() + KEY_PATIENCE_S, reconnect_delays(1)
        while True:
            try:
                stored = await self._store(
                    jobs, [(receipt_key, 1, len(jobs))] if receipt_key else []
                )
                return Receipt(stored.ids, bool(stored.duplicates))
            except receipts.AlreadyAnswered as error:
                if not (receipt_key and error.table_name == "receipts"):
                    raise
                if first := await receipts.find(self._db, receipt_key):
                    return Receipt(*first)
            except asyncpg.LockNotAvailableError:
                if loop.time() > deadline:
                    message = "key is held by a database transaction that is still open; try again"
                    raise ApiError(503, "key_busy", message, {"Retry-After": "1"}) from None
            except FileGone:
                message = "files names an upload that has just expired; upload it again"
                raise invalid(message) from None
            await asyncio.sleep(next(delays))  # Here, where the wait holds no connection.

    async def _store(self, jobs: list[JobRow], posts: list[Post]) -> Stored:
        if len(jobs) == 1 and (parked := self._claims.reserve(jobs[0])):
            try:
                async with self._db.inserts.acquire() as connection:
                    key = posts[0][0] if posts else None
                    if claimed := await hand_off(connection, jobs[0], parked.claim, key):
                        parked.wake(claimed)  # Before the connection's release, which takes time.
                        return Stored([claimed.job_id], [])
            finally:
                parked.wake()
        stored = await enqueue(self._db, jobs, posts=posts)
        self._hints.send("ready", {job.type for job in jobs})
        if stored.any_delayed:
            self._hints.send("scheduled")
        return stored
