"""Puts the worker role together, and keeps the order in which it starts and stops."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time

from app.errors import StartupError, did_you_mean
from app.jobs.process import TERM_GRACE_S
from app.jobs.registry import Registry
from app.jobs.runner import Runner
from app.settings import WorkerSettings
from app.tasks import background, first_of, until, wait_for
from app.transport import Transport
from app.worker.apps import announce_forever
from app.worker.brakes import Brakes
from app.worker.claimer import Claimer
from app.worker.heartbeat import Heart
from app.worker.home import Home
from app.worker.inputs import Inputs
from app.worker.link import Link, LinkDown
from app.worker.live_output import OutputSender
from app.worker.outbox import Outbox
from app.worker.slots import Slots
from app.worker.spool import Spool

log = logging.getLogger("towline.worker")
LAST_WORDS_S = 5


def offered_types(settings: WorkerSettings, registry: Registry) -> Registry:
    for name in settings.worker_types:
        if name not in registry:
            fix = did_you_mean(name, registry)
            raise StartupError(f'WORKER_TYPES: "{name}" is not defined in APP_JOBS; {fix}')
    offered = Registry()
    for name in settings.worker_types or [name for name in registry if not registry[name].on_web]:
        job_type = dataclasses.replace(registry[name], settings=settings)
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
        self.types = types = offered_types(settings, registry)
        instance, concurrency = secrets.randbits(63), settings.worker_concurrency
        self._home = home = Home(settings.state_dir, instance)
        home.open()
        self._transport = transport = Transport(
            settings.web_api_base, settings.worker_token, require_https=settings.require_https
        )
        changed, spool = asyncio.Event(), Spool()
        self._link = link = Link(transport)
        self._runner = runner = Runner(concurrency, settings.worker_cores, home.scratch)
        self._outbox = outbox = Outbox(transport, link, runner, spool, changed)
        self._inputs = inputs = Inputs(transport, runner, outbox, changed)
        self._slots = slots = Slots(types, concurrency, runner, inputs, outbox, link, changed)
        self._brakes = brakes = Brakes(settings, home.path, spool, outbox, changed)
        self._claimer = claimer = Claimer(settings, instance, link, slots, brakes.reason)
        self._heart = Heart(settings, instance, types, link, runner, slots, outbox, claimer, brakes)
        self._output = OutputSender(transport, runner.output)
        self._stop, self._hurry = asyncio.Event(), asyncio.Event()
        self.connected = asyncio.Event()

    def stop(self) -> None:
        """Starts a graceful stop. A second call ends the grace period."""
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def run(self) -> None:
        stop_at = time.monotonic() + (self._settings.worker_max_time or float("inf"))

        async def time_to_stop() -> None:
            left_s = stop_at - time.monotonic()
            await wait_for(self._stop, left_s if self._settings.worker_max_time else None)

        try:
            await first_of(self._connect(), time_to_stop())
            if self.connected.is_set():
                async with background(
                    heartbeat=self._heart.beat_forever(),
                    progress=self._heart.send_progress_forever(),
                    output=self._output.send_forever(),
                    reports=self._outbox.reporter.send_forever(),
                    refused=self._outbox.reporter.resend_refused_forever(),
                    watchdog=self._runner.watchdog.keep_alive_forever(),
                    spool=self._outbox.save_forever(),
                    brakes=self._brakes.watch_forever(),
                    apps=announce_forever(self._settings, self._link, self._heart),
                ):
                    async with background(claims=self._claimer.claim_forever()):
                        await time_to_stop()
                    await self._wind_down()
            elif not self._link.is_down:  # The web may have heard its first word.
                await self._say_goodbye()
        finally:
            self._slots.stop()
            await until(lambda: self._slots.is_empty, TERM_GRACE_S + 1)
            await self._runner.close()
            await self._outbox.close()
            await self._transport.close()
            await asyncio.to_thread(self._home.close)

    async def _connect(self) -> None:
        """What dead workers here had finished is declared before anything is claimed."""
        heart, settings = self._heart, self._settings
        welcome = await heart.beat_until_heard(declare=False)
        spool, heart.predecessors = self._home.inherit(welcome.cluster)
        if undelivered := self._outbox.resume(spool):
            log.info("delivering %d jobs that an earlier worker left in the spool", undelivered)
        await heart.beat_until_heard()
        self.connected.set()
        log.info(
            "worker %s runs %s, %d at a time, for %s",
            settings.worker_name,
            ", ".join(self.types),
            settings.worker_concurrency,
            settings.web_api_base,
        )

    async def _wind_down(self) -> None:
        """Claims have stopped; heartbeats and reports go on until the end."""
        heart, grace_s = self._heart, self._settings.worker_grace_seconds
        self._slots.hand_back(lambda *_: True)
        self._inputs.stop()

        def nothing_to_wait_for() -> bool:
            return self._slots.is_empty and not self._outbox.is_moving

        if not self._stop.is_set():
            log.info("WORKER_MAX_TIME is up: stopping once the running jobs have ended")
            await until(lambda: nothing_to_wait_for() or self._stop.is_set(), None)
        if not self._slots.is_empty:
            log.info("running jobs have %g s to end; signal again to hand them back now", grace_s)
        await until(lambda: nothing_to_wait_for() or self._hurry.is_set(), grace_s)
        self._slots.stop()
        await until(lambda: self._slots.is_empty, TERM_GRACE_S + 1)
        await until(lambda: heart.holds_nothing, LAST_WORDS_S if self._outbox.is_moving else 1)
        await self._say_goodbye()
        await until(lambda: self._output.is_idle or self._link.is_down, LAST_WORDS_S)

    async def _say_goodbye(self) -> None:
        if self._heart.holds_nothing:
            with contextlib.suppress(LinkDown):
                await self._heart.beat(leaving=True)
        else:
            log.warning("what is undelivered waits in %s for the next start", self._home.path)
