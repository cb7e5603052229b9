"""Puts the worker role together: its heartbeat, and the order in which it starts and stops."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Callable

from app.errors import StartupError, did_you_mean
from app.jobs.process import TERM_GRACE_S
from app.jobs.registry import Registry
from app.jobs.runner import Runner
from app.protocol import VERSION, Heartbeat, HeartbeatAnswer, Holdings, ProgressRequest
from app.settings import WorkerSettings
from app.tasks import background, first_of, reconnect_delays, wait_for
from app.transport import Transport
from app.wire import MAX_WAIT_S
from app.worker.claimer import ANSWER_WITHIN_S, Claimer
from app.worker.files import Files
from app.worker.home import Home
from app.worker.link import Link, LinkDown
from app.worker.reporter import Reporter
from app.worker.slots import Slots

log = logging.getLogger("towline.worker")
FIRST_BEAT_AFTER_S = 0.1  # Most quick jobs are over by then, and need none.
LAST_WORDS_S = 5
PROGRESS_EVERY_S = 0.5


def offered_types(settings: WorkerSettings, registry: Registry) -> Registry:
    for name in settings.worker_types:
        if name not in registry:
            fix = did_you_mean(name, registry)
            raise StartupError(f'WORKER_TYPES: "{name}" is not defined in APP_JOBS; {fix}')
    offered = {}
    shared = {"WHISPER_MODEL": settings.whisper_model, "WORKER_CORES": str(settings.worker_cores)}
    for name in settings.worker_types or registry:
        job_type = dataclasses.replace(registry[name], settings=shared)
        if reason := job_type.why_not_here():
            unasked_for = job_type.built_in and not settings.worker_types
            log.log(
                logging.INFO if unasked_for else logging.WARNING, "skipping %s: %s", name, reason
            )
        else:
            offered[name] = job_type
    if not offered:
        raise StartupError("WORKER_TYPES: none of them can run here; install what they need")
    return offered


class Worker:
    def __init__(self, settings: WorkerSettings, registry: Registry) -> None:
        self._settings = settings
        self.types = offered_types(settings, registry)
        self._instance = secrets.randbits(63)
        self._home = Home(settings.state_dir, self._instance)
        self._home.open()
        self._transport = Transport(
            settings.web_api_base, settings.worker_token, require_https=settings.require_https
        )
        self._link = Link(self._transport)
        concurrency = settings.worker_concurrency
        self._runner = Runner(concurrency, settings.worker_cores, self._home.scratch)
        self._reporter = Reporter(self._link)
        self._files = files = Files(self._transport, self._runner, self._reporter, concurrency)
        self._slots = Slots(self.types, concurrency, self._runner, files, self._reporter)
        self._claimer = Claimer(
            settings,
            self._instance,
            self._link,
            self._slots,
            backed_up=lambda: self._reporter.is_full or files.is_full,
            on_closed=self._claim_closed,
        )
        self._beat_every_s = float(MAX_WAIT_S)
        self._busy = asyncio.Event()
        self._claim_failed = asyncio.Event()
        self._stop, self._hurry = asyncio.Event(), asyncio.Event()
        self.connected = asyncio.Event()

    def stop(self) -> None:
        """Starts a graceful stop. A second call ends the grace period."""
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def run(self) -> None:
        try:
            async with background(
                heartbeat=self._beat_forever(),
                reports=self._reporter.send_forever(self._slots.changed),
                progress=self._send_progress_forever(),
            ):
                async with background(claims=self._connect_and_claim()):
                    await wait_for(self._stop, self._settings.worker_max_time or None)
                await self._wind_down()
        finally:
            self._slots.stop()
            await self._until(lambda: self._slots.is_empty, TERM_GRACE_S + 1)
            await self._runner.close()
            await self._transport.close()
            await asyncio.to_thread(self._home.close)

    async def _connect_and_claim(self) -> None:
        for delay_s in reconnect_delays(10):
            with contextlib.suppress(LinkDown):
                await self._beat()
                break
            await asyncio.sleep(delay_s)
        self.connected.set()
        self._busy.set()  # Restarts the heartbeat's timer, now that the lease is known.
        settings = self._settings
        log.info(
            "worker %s runs %s, %d at a time, for %s",
            settings.worker_name,
            ", ".join(self.types),
            settings.worker_concurrency,
            settings.web_api_base,
        )
        await self._claimer.claim_forever()

    async def _wind_down(self) -> None:
        """Claims have stopped; heartbeats and reports go on until the end."""
        self._slots.hand_back(lambda *_: True)
        self._files.stop_fetching()
        if not self._stop.is_set():
            log.info("WORKER_MAX_TIME is up: stopping once the running jobs have ended")
            await self._until(lambda: self._holds_nothing() or self._stop.is_set(), None)
        grace_s = self._settings.worker_grace_seconds
        if not self._slots.is_empty:
            log.info("running jobs have %g s to end; signal again to hand them back now", grace_s)
        await self._until(lambda: self._holds_nothing() or self._hurry.is_set(), grace_s)
        self._slots.stop()
        await self._until(self._holds_nothing, TERM_GRACE_S + LAST_WORDS_S)
        if not self._holds_nothing():
            log.warning("some jobs could not be reported; they will run again after their lease")
        elif self.connected.is_set():
            with contextlib.suppress(LinkDown):
                await self._beat(leaving=True)

    def _holds_nothing(self) -> bool:
        return self._slots.is_empty and self._reporter.is_empty

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _claim_closed(self, failed: bool) -> None:
        self._busy.set()
        if failed:
            self._claim_failed.set()

    async def _send_progress_forever(self) -> None:
        board = self._runner.progress
        while True:
            await board.wait()
            await asyncio.sleep(PROGRESS_EVERY_S / 2)  # A job that is over by then sends none.
            held = set(self._slots.held())
            if updates := {one: said for one, said in board.take().items() if one in held}:
                request = ProgressRequest(VERSION, list(updates.items()))
                try:
                    await self._link.post("/worker/progress", request, dict, ANSWER_WITHIN_S)
                except LinkDown:
                    board.put_back(updates)
                    await asyncio.sleep(self._beat_every_s / 4)
                await asyncio.sleep(PROGRESS_EVERY_S / 2)

    async def _beat_forever(self) -> None:
        """Beats while jobs are held. An idle worker has no lease to keep: its claim shows it."""
        delays = reconnect_delays(10)
        while True:
            await wait_for(self._busy, self._beat_every_s / 2)
            await asyncio.sleep(FIRST_BEAT_AFTER_S)
            in_doubt = self._claim_failed.is_set()
            if self._holds_nothing() and not in_doubt and not self._claimer.is_receiving:
                self._busy.clear()
                continue
            self._busy.set()
            self._claim_failed.clear()
            try:
                # A failed claim may have stranded jobs, which only a fresh heartbeat frees.
                beat = self._beat(wait_s=self._beat_every_s, claim_failed=in_doubt)
                await first_of(beat, self._claim_failed.wait())
                delays = reconnect_delays(10)
            except LinkDown:
                if in_doubt:
                    self._claim_failed.set()
                await asyncio.sleep(min(next(delays), self._beat_every_s / 2))

    async def _beat(
        self, *, wait_s: float = 0, claim_failed: bool = False, leaving: bool = False
    ) -> None:
        settings, claimer = self._settings, self._claimer
        beat = Heartbeat(
            settings.worker_name,
            instance=self._instance,
            holdings=Holdings(
                [*self._slots.held(), *self._reporter.held()],
                list(claimer.open),
                claimer.next_number,
            ),
            definitions={name: job_type.fingerprint for name, job_type in self.types.items()},
            queues=list(settings.worker_queues) or None,
            concurrency=settings.worker_concurrency,
            claim_failed=claim_failed,
            leaving=leaving,
            wait=wait_s,
        )
        # A stalled link must leave time for another try within the lease.
        silence_s = wait_s * 1.5 if wait_s else LAST_WORDS_S
        answer = await self._link.post("/worker/heartbeat", beat, HeartbeatAnswer, silence_s)
        self._beat_every_s = claimer.wait_s = min(answer.lease / 3, MAX_WAIT_S)
        self._runner.limits = answer.limits
        if answer.stop:
            self._reporter.forget(set(answer.stop))
            self._slots.stop(set(answer.stop))
