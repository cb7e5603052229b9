"""Sends live output. It keeps clear of the Link, so its troubles are never taken for an outage."""

import asyncio
import logging
import time

from app.jobs.live_output import OutputBoard
from app.protocol import VERSION, OutputRequest
from app.tasks import reconnect_delays
from app.transfer import CUTS, is_final
from app.transport import Refused, Transport
from app.worker.reporter import ANSWER_WITHIN_S

log = logging.getLogger("towline.worker")
SEND_EVERY_S = 0.2


class OutputSender:
    def __init__(self, transport: Transport, board: OutputBoard) -> None:
        self._transport, self._board = transport, board
        self._sending = self._refused = False

    @property
    def is_idle(self) -> bool:
        return not (self._sending or self._board.news.is_set())

    async def send_forever(self) -> None:
        while True:
            await self._board.news.wait()
            self._sending = True
            took_s = await self._send(OutputRequest(VERSION, self._board.take()))
            self._sending = False
            # A slow link stays free for heartbeats and reports two thirds of the time.
            await asyncio.sleep(max(SEND_EVERY_S, 2 * took_s))

    async def _send(self, request: OutputRequest) -> float:
        """Until the web has it or will never take it. Says how long the last try took."""
        delays = reconnect_delays(5)
        while True:
            started = time.monotonic()
            try:
                await self._transport.request(
                    "POST", "/worker/output", request, silence_s=ANSWER_WITHIN_S
                )
                self._refused = False
            except (Refused, OSError, *CUTS) as error:
                if not (isinstance(error, Refused) and is_final(error)):
                    await asyncio.sleep(next(delays))
                    continue
                if not self._refused:
                    log.warning("live output is being dropped, as the web refuses it: %s", error)
                self._refused = True
            return time.monotonic() - started
