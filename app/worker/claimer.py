"""The claim loops. One parks on the web when idle; the other joins in while there is a backlog."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from app import protocol
from app.protocol import ClaimedJob, ClaimRequest, Dismissal
from app.settings import WorkerSettings
from app.tasks import reconnect_delays, wait_for
from app.worker.link import Link, LinkDown
from app.worker.slots import Slots

CLAIM_LOOPS = 2  # With more, claims crowd out the reports, which go one at a time.
ANSWER_WITHIN_S = 10
_LEAST_ROOM = 0.01
_DISMISS_AGAIN_S = 1


class OpenClaim(NamedTuple):
    budget: float
    answer_due_at: float
    types: Collection[str]


class Claimer:
    def __init__(
        self,
        settings: WorkerSettings,
        instance: int,
        link: Link,
        slots: Slots,
        backed_up: Callable[[], object],
    ) -> None:
        self._settings, self._instance, self._link, self._slots = settings, instance, link, slots
        self._backed_up = backed_up
        self.in_doubt = (
            False  # A claim has failed, so there are no more until a heartbeat is heard.
        )
        self.failed, self.brought_jobs = asyncio.Event(), asyncio.Event()  # For the heartbeat.
        self.wait_s = 0.0
        self.next_number = 0
        self.open: dict[int, OpenClaim] = {}  # By number.
        self._backlog = False
        self._backing_off = 0
        self._watching = asyncio.Lock()
        self._last_cost = 1.0

    @property
    def is_receiving(self) -> bool:
        """An answer is late. It may be a large one on a slow link, whose jobs need their lease."""
        return any(claim.answer_due_at < time.monotonic() for claim in self.open.values())

    async def claim_forever(self) -> None:
        # With one slot, answers that overtook each other would break the queue's order.
        async with asyncio.TaskGroup() as loops:
            for _ in range(min(CLAIM_LOOPS, self._slots.concurrency)):
                loops.create_task(self._loop(), name="claim")

    async def _loop(self) -> None:
        delays = reconnect_delays(10)
        while True:
            async with self._watching:  # One loop is enough to wake each time that a job ends.
                while not (ask := self._next_ask()):
                    await self._wait_for_change()
            try:
                await self._claim(*ask)
                delays = reconnect_delays(10)
            except LinkDown:
                self._backlog = False
                self._backing_off += 1
                await asyncio.sleep(next(delays))
                self._backing_off -= 1
            await asyncio.sleep(0)  # Lets the jobs start before the next request is made.
            self._slots.changed.set()

    @property
    def _is_parked(self) -> bool:
        return bool(self.open) and not self._backlog

    def _is_offered(self, name: str) -> bool:
        return any(name in claim.types for claim in self.open.values())

    def _could_offer_more(self) -> bool:
        left = self._slots.allowances()
        return any(left.get(one, 1) > 0 and not self._is_offered(one) for one in self._slots.types)

    def _next_ask(self) -> tuple[dict[str, float], float] | None:
        """The costs and the budget to claim with now, if anything is to be claimed."""
        if self._backing_off or self.in_doubt or self._is_parked:
            return None
        if self._slots.runs_one_alone or self._backed_up():
            return None
        costs = self._slots.costs()
        if not (budget := self._budget(costs)):
            return None
        for name, left in self._slots.allowances().items():
            # One claim at a time offers it, priced so that the budget buys no more than are left.
            if left > 0 and not self._is_offered(name):
                costs[name] = max(costs[name], budget / left * 1.000001)
            else:
                del costs[name]
        return (costs, budget) if costs else None

    async def _wait_for_change(self) -> None:
        self._slots.changed.clear()
        if self._is_parked and self._could_offer_more():
            with contextlib.suppress(LinkDown):
                dismissal = Dismissal(protocol.VERSION, self._instance)
                await self._link.post("/worker/dismiss", dismissal, dict, ANSWER_WITHIN_S)
            await wait_for(self._slots.changed, _DISMISS_AGAIN_S)
        else:
            await self._slots.changed.wait()

    def _budget(self, costs: dict[str, float]) -> float:
        # A claim that parks must have a slot free, or it would take a job from an idle worker.
        room = self._slots.room(costs, fetch_ahead=self._backlog)
        room -= sum(claim.budget for claim in self.open.values())
        full_claim = self._last_cost * protocol.MAX_CLAIM_JOBS
        # A few large claims are cheaper than many small ones, so wait until half has been used up.
        worth_asking = min(self._slots.in_hand(costs), full_claim)
        if room < max(worth_asking - _LEAST_ROOM, _LEAST_ROOM):
            return 0
        return min(room, full_claim) if self._backlog else room

    async def _claim(self, costs: dict[str, float], budget: float) -> None:
        number, wait_s = self.next_number, 0 if self._backlog else self.wait_s
        request = ClaimRequest(
            protocol.VERSION,
            self._settings.worker_name,
            self._instance,
            number,
            costs,
            list(self._settings.worker_queues) or None,
            budget,
            wait_s,
        )
        self.next_number += 1
        sent_at = time.monotonic()
        self.open[number] = OpenClaim(budget, sent_at + wait_s + self.wait_s / 4, costs.keys())
        try:
            # Soon after a parked claim's time, since the answer that is lost may have had jobs.
            slack_s = min(max(wait_s / 4, 2), ANSWER_WITHIN_S) if wait_s else ANSWER_WITHIN_S
            jobs = await self._link.post(
                "/worker/claims", request, list[ClaimedJob], wait_s + slack_s
            )
        except BaseException:
            self.in_doubt = True
            self.failed.set()
            raise
        finally:
            del self.open[number]
        await self._slots.add(jobs)

        if not wait_s:
            self._slots.round_trip_s += (time.monotonic() - sent_at - self._slots.round_trip_s) / 4
        spent = sum(costs.get(job.type, 1) for job in jobs)
        self._backlog = spent > budget - _LEAST_ROOM or len(jobs) == protocol.MAX_CLAIM_JOBS
        if jobs:
            self._last_cost = spent / len(jobs)
            self.brought_jobs.set()
