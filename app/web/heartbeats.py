"""Answering heartbeats: renew the worker's lease, and compare what it holds with the queue."""

import asyncio
import hashlib
import logging

from app.jobs.registry import Registry
from app.protocol import AttemptId, Heartbeat, Holdings
from app.queue import attempts, losses, workers
from app.queue.database import Database
from app.tasks import wait_for
from app.web.hints import Hints
from app.web.outcomes import Outcomes

log = logging.getLogger("towline.web")


def instance_for_name(worker: str) -> int:
    """A worker on the single-job routes sends a name alone."""
    return int.from_bytes(hashlib.sha256(worker.encode()).digest()[:8]) >> 1


class Heartbeats:
    def __init__(
        self, db: Database, registry: Registry, outcomes: Outcomes, hints: Hints, lease_s: float
    ) -> None:
        self._lease_s = lease_s
        self._db, self._registry, self._outcomes, self._hints = db, registry, outcomes, hints
        self._parked: dict[asyncio.Event, str] = {}
        self._closing = False
        hints.on("stop", self._wake)

    async def answer(self, beat: Heartbeat, wait_s: float) -> list[AttemptId]:
        """The attempts that the worker must stop.

        With none, the answer is held back until one of the worker's jobs is cancelled. The worker
        then beats again, so a cancel takes moments although heartbeats are far apart.
        """
        instance = beat.instance
        assert instance is not None
        woken = asyncio.Event()
        self._parked[woken] = str(instance)
        if beat.claim_failed or beat.leaving:
            self._hints.send("dismiss", [str(instance)])
        try:
            standing = await workers.record_heartbeat(self._db, instance, beat)
            if beat.holdings is None or (standing.stopped and not beat.leaving):
                return []
            if is_new := beat.holdings.next_claim == 0 and not beat.wait:
                self._welcome(beat)
            stop = await self._compare(instance, beat.holdings)
            if standing.lapsed:
                await workers.mark_declared(self._db, instance)
            if beat.predecessors:
                await self._bury(beat.predecessors)
            if beat.outage > self._lease_s / 3:
                await workers.extend_leases(self._db, self._lease_s)
            if beat.outage or is_new:
                await losses.hold_lost_jobs(self._db, self._lease_s / 2)
            if not stop and not self._closing:
                await wait_for(woken, wait_s)
            return stop
        finally:
            del self._parked[woken]

    def close(self) -> None:
        self._closing = True
        self._wake(None)

    async def _compare(self, instance: int, holdings: Holdings) -> list[AttemptId]:
        ours = await attempts.attempts_of_worker(self._db, instance)
        theirs = set(holdings.attempts)
        # The answer to a claim that was open, or not yet sent, may still be on its way.
        stranded = {
            attempt: has_begun
            for attempt, (number, has_begun) in ours.items()
            if attempt not in theirs
            and number < holdings.next_claim
            and number not in holdings.open_claims
        }
        await self._outcomes.put_back(one for one in stranded if not stranded[one])
        await self._outcomes.release(filter(stranded.get, stranded), "its worker no longer had it")
        if gone := theirs - ours.keys():
            gone -= await losses.give_back(self._db, gone, instance, holdings.next_claim)
        if not gone:
            return []
        recorded = await attempts.recorded_outcomes(self._db, gone)
        return [attempt for attempt in gone if recorded.get(attempt) not in ("done", "failed")]

    async def _bury(self, dead: list[int]) -> None:
        """Frees the jobs that these instances had not finished, without waiting for their lease."""
        await workers.mark_stopped(self._db, dead)
        for instance in dead:
            held = await attempts.attempts_of_worker(self._db, instance)
            await self._outcomes.release(held, "the worker died")
        await self._outcomes.confirm_stops([], dead)

    def _welcome(self, beat: Heartbeat) -> None:
        for name, fingerprint in beat.definitions.items():
            if name not in self._registry:
                log.warning(
                    "worker %s runs %s, which is not in the web's APP_JOBS", beat.worker, name
                )
            elif self._registry[name].fingerprint != fingerprint:
                log.warning("worker %s defines %s differently from the web", beat.worker, name)

    def _wake(self, instance: str | None) -> None:
        for woken, parked_instance in self._parked.items():
            if instance in (None, parked_instance):
                woken.set()
