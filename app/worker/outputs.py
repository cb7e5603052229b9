"""Storing one attempt's outputs, for as long as that takes."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from app.jobs.progress import ProgressBoard
from app.protocol import attempt_path
from app.tasks import each, reconnect_delays
from app.transfer import Transfer
from app.transport import Refused, Transport
from app.wire import Progress
from app.worker.link import LinkDown
from app.worker.reporter import NEVER_ACCEPTABLE, Reporter
from app.worker.spool import Parcel
from app.worker.transfers import FILES_AT_ONCE, telling


class Storing:
    """Its task raises only for what the web will never take, or what this disk has lost.

    It does not give up on "superseded": only a heartbeat's answer says so for sure.
    """

    def __init__(
        self, parcel: Parcel, transport: Transport, reporter: Reporter, board: ProgressBoard
    ) -> None:
        self.parcel = parcel
        self._transport, self._reporter, self._board = transport, reporter, board
        self._transfers: list[Transfer] = []
        self._moved_at = time.monotonic()
        self.had_trouble = False
        self.task = asyncio.create_task(self._store(), name="outputs")

    def has_moved_since(self, moment: float) -> bool:
        return max([self._moved_at, *(one.moved_at for one in self._transfers)]) > moment

    async def _store(self) -> None:
        self._board.say(self.parcel.attempt, Progress(1, "storing its outputs"))
        await each(self.parcel.outputs, self._upload, FILES_AT_ONCE)
        if self.parcel.report.publish:
            # The report goes by itself, since the web's answer to it waits for the store.
            await self._insist(
                "saving its outputs to their keys",
                lambda _: self._reporter.send([self.parcel.report]),
            )

    async def _upload(self, role: str) -> None:
        output = self.parcel.outputs[role]
        path = f"/worker/{attempt_path(*self.parcel.attempt)}/uploads/{role}"

        async def step(on_trouble: Callable[[Exception], None]) -> None:
            self._transfers.append(transfer := Transfer(self._transport, math.inf, on_trouble))
            try:
                with output.path.open("rb") as file:
                    await transfer.upload(path, file, output.name, direct=True)
                self._moved_at = time.monotonic()
            finally:
                self._transfers.remove(transfer)

        await self._insist(f"storing {role}", step)

    async def _insist(
        self, doing: str, step: Callable[[Callable[[Exception], None]], Awaitable[None]]
    ) -> None:
        tell = telling(self._board, self.parcel.attempt, doing)

        def on_trouble(error: Exception) -> None:
            self.had_trouble = True
            tell(error)

        delays = reconnect_delays(30)
        while True:
            try:
                await step(on_trouble)
                return
            except (Refused, LinkDown) as error:
                refusal = error if isinstance(error, Refused) else error.refusal
                if refusal and refusal.code == "already_ended":
                    return  # An earlier worker reported it, and died before it cleared its spool.
                if refusal and refusal.code in NEVER_ACCEPTABLE:
                    raise refusal from None
                on_trouble(refusal or error)
            await asyncio.sleep(next(delays))
