"""The worker's heartbeat: it says what it holds, and learns what to stop."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from app.jobs.registry import Registry
from app.jobs.runner import Runner
from app.protocol import MAX_REPORTS, VERSION, Heartbeat, HeartbeatAnswer, Holdings, ProgressRequest
from app.settings import WorkerSettings
from app.tasks import first_of, reconnect_delays, wait_for
from app.wire import MAX_WAIT_S
from app.worker.brakes import Brakes
from app.worker.claimer import ANSWER_WITHIN_S, Claimer
from app.worker.link import Link, LinkDown
from app.worker.outbox import Outbox
from app.worker.slots import Slots

FIRST_BEAT_AFTER_S = 0.1  # Most quick jobs are over by then, and need none.
PROMPT_ANSWER_S = 5
PROGRESS_EVERY_S = 0.5


@dataclass
class Heart:
    settings: WorkerSettings
    instance: int
    types: Registry
    link: Link
    runner: Runner
    slots: Slots
    outbox: Outbox
    claimer: Claimer
    brakes: Brakes
    predecessors: list[int] = field(default_factory=list)  # Until the web has heard of them.
    every_s: float = MAX_WAIT_S
    web_wants_apps: bool = False

    @property
    def holds_nothing(self) -> bool:
        return self.slots.is_empty and self.outbox.is_empty

    async def beat_until_heard(self, *, declare: bool = True) -> HeartbeatAnswer:
        delays = reconnect_delays(10)
        while True:
            with contextlib.suppress(LinkDown):
                return await self.beat(declare=declare)
            await asyncio.sleep(min(next(delays), self.every_s / 2))

    async def beat_forever(self) -> None:
        """Beats while jobs are held. An idle worker has no lease to keep: its claim shows it."""
        claimer, news = self.claimer, self.brakes.lasting_changed
        while True:
            if self.holds_nothing and not (claimer.in_doubt or self.brakes.lasting):
                claimer.brought_jobs.clear()
                woken = wait_for(claimer.brought_jobs, self.every_s / 2)
                await first_of(woken, claimer.failed.wait(), news.wait())
            await asyncio.sleep(FIRST_BEAT_AFTER_S)
            must_tell = claimer.in_doubt or news.is_set() or self.brakes.lasting
            if self.holds_nothing and not must_tell and not claimer.is_receiving:
                continue
            claimer.failed.clear()
            news.clear()
            if not claimer.in_doubt:
                with contextlib.suppress(LinkDown):
                    await first_of(
                        self.beat(wait_s=self.every_s), claimer.failed.wait(), news.wait()
                    )
                    continue
            # A failed claim may have stranded jobs, which only a fresh heartbeat frees.
            await self.beat_until_heard()
            if not claimer.failed.is_set():
                claimer.in_doubt = False
                self.slots.changed.set()

    async def beat(
        self, *, wait_s: float = 0, leaving: bool = False, declare: bool = True
    ) -> HeartbeatAnswer:
        settings, claimer = self.settings, self.claimer
        held = [*self.slots.held(), *self.outbox.held()]
        beat = Heartbeat(
            settings.worker_name,
            instance=self.instance,
            holdings=Holdings(held, list(claimer.open), claimer.next_number) if declare else None,
            definitions={name: job_type.fingerprint for name, job_type in self.types.items()},
            queues=list(settings.worker_queues) or None,
            concurrency=settings.worker_concurrency,
            claim_failed=claimer.in_doubt,
            leaving=leaving,
            predecessors=self.predecessors,
            outage=time.monotonic() - down_since if (down_since := self.link.down_since) else 0,
            not_claiming=self.brakes.lasting,
            wait=wait_s,
        )
        # A stalled link must leave time for another try within the lease.
        silence_s = wait_s * 1.5 if wait_s else PROMPT_ANSWER_S
        answer = await self.link.post("/worker/heartbeat", beat, HeartbeatAnswer, silence_s)
        self.predecessors = []
        if declare and self.link.down_since == down_since:
            self.link.down_since = None
        self.every_s = claimer.wait_s = min(answer.lease / 3, MAX_WAIT_S)
        self.runner.limits, self.web_wants_apps = answer.limits, answer.wants_apps
        if stop := set(answer.stop):
            self.outbox.forget(stop)
            self.slots.stop(stop)
        return answer

    async def send_progress_forever(self) -> None:
        board = self.runner.progress
        while True:
            await board.wait()
            await asyncio.sleep(PROGRESS_EVERY_S / 2)  # A job that is over by then sends none.
            held = {*self.slots.held(), *self.outbox.held()}
            if updates := {one: said for one, said in board.take().items() if one in held}:
                request = ProgressRequest(VERSION, list(updates.items())[:MAX_REPORTS])
                try:
                    await self.link.post("/worker/progress", request, dict, ANSWER_WITHIN_S)
                except LinkDown:
                    board.put_back(updates)
                    await asyncio.sleep(self.every_s / 4)
                await asyncio.sleep(PROGRESS_EVERY_S / 2)
