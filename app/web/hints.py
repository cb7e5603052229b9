"""Hints that something has changed: to this process at once, and to the others by NOTIFY.

A hint is sent after its commit and may be lost. Whoever waits for one also polls.
"""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec

from app.queue import notify
from app.queue.database import DATABASE_ERRORS, Database
from app.tasks import reconnect_delays

log = logging.getLogger("towline.web")

# ready: jobs of the named type can be claimed. scheduled: a job has been put off until later.
# ended: some job has finished. stop: the named worker instance holds a job that it must stop.
# dismiss: the named worker instance may have given up on its parked claims.
# access: the tokens or the maintenance mode have changed.
Topic = Literal["ready", "scheduled", "ended", "stop", "dismiss", "access"]
Hint = tuple[Topic, str | None]  # None stands for any name.
COALESCE_S = 0.01
POLL_EVERY_S = 2  # Covers a lost hint.


class Hints:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._origin = secrets.token_hex(8)
        self._receivers: dict[Topic, list[Callable[[str | None], None]]] = defaultdict(list)
        self._unsent: set[Hint] = set()
        self._has_unsent = asyncio.Event()

    def on(self, topic: Topic, receive: Callable[[str | None], None]) -> None:
        self._receivers[topic].append(receive)

    def send(self, topic: Topic, names: Iterable[str | None] = (None,)) -> None:
        for name in names:
            self._deliver(topic, name)
            self._unsent.add((topic, name))
            self._has_unsent.set()

    async def notify_forever(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            hints, self._unsent = self._unsent, set()
            message = msgspec.json.encode([self._origin, hints])
            if len(message) > notify.MAX_MESSAGE_BYTES:
                message = msgspec.json.encode([self._origin, {(topic, None) for topic, _ in hints}])
            try:
                await notify.notify(self._db, message.decode())
            except DATABASE_ERRORS:
                log.debug("a hint was lost", exc_info=True)
            await asyncio.sleep(COALESCE_S)

    async def listen_forever(self, url: str) -> None:
        delays = reconnect_delays(5)
        complained = False

        def listening() -> None:
            nonlocal delays, complained
            delays, complained = reconnect_delays(5), False
            for topic in self._receivers:
                self._deliver(topic, None)  # Anything may have happened meanwhile.

        while True:
            try:
                await notify.listen(url, listening, self._hear)
            except (*DATABASE_ERRORS, ValueError) as error:
                if not complained:
                    log.warning(
                        "cannot LISTEN, so polling until it is back: %s", type(error).__name__
                    )
                complained = True
            await asyncio.sleep(next(delays))

    def _deliver(self, topic: Topic, name: str | None) -> None:
        for receive in self._receivers[topic]:
            receive(name)

    def _hear(self, message: str) -> None:
        try:
            origin, hints = msgspec.json.decode(message, type=tuple[str, list[Hint]])
        except msgspec.DecodeError:  # From a later version, or from someone else.
            return
        if origin != self._origin:
            for topic, name in hints:
                self._deliver(topic, name)
