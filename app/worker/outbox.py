"""An attempt's way from its end to the web: onto the disk, outputs to the store, then the report.

Nothing here gives up while the attempt can still win, and no trouble on the way fails its job.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Coroutine, Iterator
from pathlib import Path
from typing import Any

from app.disk import NO_ROOM
from app.jobs.runner import DISK_FULL, Runner
from app.jobs.scratch import Scratch
from app.protocol import AttemptId, Report
from app.streams import in_thread
from app.transport import Refused, Transport
from app.worker.link import Link
from app.worker.outputs import Storing
from app.worker.reporter import Reporter
from app.worker.spool import Parcel, Spool
from app.worker.transfers import cause

log = logging.getLogger("towline.worker")
WORTH_KEEPING_S = 1  # Quicker work goes to disk only once its delivery is in trouble.
_LOOK_EVERY_S = 0.25


class Outbox:
    def __init__(
        self, transport: Transport, link: Link, runner: Runner, spool: Spool, changed: asyncio.Event
    ) -> None:
        self._transport, self._link, self._runner, self._spool = transport, link, runner, spool
        self._changed = changed
        self.reporter = Reporter(link, runner.progress, on_sent=self._sent)
        self._on_their_way: dict[AttemptId, asyncio.Task[None]] = {}  # Not yet with the reporter.
        self._uploading: dict[AttemptId, Storing] = {}
        self._unwanted: set[AttemptId] = set()
        self._clearing: set[asyncio.Future[None]] = set()
        self._cannot_save = False

    @property
    def is_empty(self) -> bool:
        return not self._on_their_way and self.reporter.is_empty

    @property
    def is_moving(self) -> bool:
        """Whether anything is on its way that has met no trouble."""
        troubled = sum(one.had_trouble for one in self._uploading.values())
        going = self.reporter.is_sending or len(self._on_their_way) > troubled
        return going and not self._link.is_down

    @property
    def uploads(self) -> int:
        return len(self._uploading)

    def held(self) -> Iterator[AttemptId]:
        yield from self._on_their_way
        yield from ((report.job_id, report.token) for report in self.reporter.held())

    def post(self, report: Report, *, keep: bool = False) -> None:
        """With `keep`, it is on disk before it is first sent."""
        attempt = report.job_id, report.token
        scratch = self._runner.scratches.pop(attempt, None)
        if scratch and scratch.outputs and report.outcome == "done":
            self._start(attempt, self._pack(report, scratch, keep))
            return
        if scratch:
            self._clear(scratch)
        if keep:
            self._start(attempt, self._deliver(Parcel(report, {}), keep))
        else:
            self.reporter.add(report)
        self._changed.set()

    def resume(self, folder: Path) -> int:
        """Takes up what earlier workers left in the spool, and says how many jobs that is."""
        for parcel in (parcels := self._spool.open(folder)):
            self._start(parcel.attempt, self._deliver(parcel, keep=False))
        return len(parcels)

    def forget(self, superseded: Collection[AttemptId]) -> None:
        self.reporter.forget(superseded)
        for attempt in self._on_their_way.keys() & superseded:
            self._unwanted.add(attempt)
            if attempt in self._uploading:
                self._uploading[attempt].task.cancel()

    async def save_forever(self) -> None:
        """Saves the reports that have been waiting since the last look."""
        earlier: set[AttemptId] = set()
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            unsent = {(one.job_id, one.token): one for one in self.reporter.held()}
            stuck = [unsent[one] for one in unsent if self._link.is_down or one in earlier]
            earlier = set(unsent)
            stalled_at = time.monotonic() - 2 * _LOOK_EVERY_S
            stalled = [
                one.parcel
                for one in self._uploading.values()
                if one.had_trouble or not one.has_moved_since(stalled_at)
            ]
            await self._save([*(Parcel(report, {}) for report in stuck), *stalled])

    async def close(self) -> None:
        """Whatever is undelivered stays in the spool."""
        while len(self._on_their_way) > len(self._uploading):
            await asyncio.sleep(0.01)
        parcels = [one.parcel for one in self._uploading.values()]
        for task in (tasks := list(self._on_their_way.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._save([*parcels, *(Parcel(report, {}) for report in self.reporter.held())])
        await asyncio.gather(*self._clearing, self._spool.close())

    def _start(self, attempt: AttemptId, work: Coroutine[Any, Any, None]) -> None:
        self._on_their_way[attempt] = asyncio.create_task(work, name="outbox")

    def _clear(self, scratch: Scratch) -> None:
        self._clearing.add(clearing := in_thread(scratch.remove))
        clearing.add_done_callback(self._clearing.discard)

    def _sent(self, reports: list[Report]) -> None:
        if not self._spool.is_empty:
            self._spool.settle((report.job_id, report.token) for report in reports)
        self._changed.set()

    async def _pack(self, report: Report, scratch: Scratch, keep: bool) -> None:
        parcel = Parcel(report, {})
        try:
            await in_thread(self._spool.take_outputs, parcel, scratch.outputs)
        except OSError as error:
            parcel.report = _setback(parcel.attempt, error)
        self._clear(scratch)
        self._spool.count_outputs(parcel)
        await self._deliver(parcel, keep)

    async def _deliver(self, parcel: Parcel, keep: bool) -> None:
        attempt, report = parcel.attempt, parcel.report
        if keep:
            await self._save([parcel])
        if parcel.outputs and report.outcome == "done" and attempt not in self._unwanted:
            storing = Storing(parcel, self._transport, self.reporter, self._runner.progress)
            self._uploading[attempt] = storing
            try:
                await storing.task
            except asyncio.CancelledError:
                if self._on_their_way[attempt].cancelling():
                    raise
            except Exception as error:
                report = _setback(attempt, error)
            finally:
                del self._uploading[attempt]
        if attempt in self._unwanted:
            report = Report(*attempt, "interrupted")
        del self._on_their_way[attempt]
        self._unwanted.discard(attempt)
        if report.publish:
            self._sent([report])
        else:
            self.reporter.add(report)
            self.reporter.flush()

    async def _save(self, parcels: list[Parcel]) -> None:
        """Without a disk, delivery goes on from memory."""
        if new := [parcel for parcel in parcels if parcel.attempt not in self._spool]:
            try:
                await self._spool.save(new)
                self._cannot_save = False
            except OSError as error:
                if not self._cannot_save:
                    log.warning("results are only in memory, as the spool refuses them: %s", error)
                self._cannot_save = True
            self._changed.set()  # They may have been settled meanwhile, which frees the spool.


def _setback(attempt: AttemptId, error: Exception) -> Report:
    """For an output that the web will never take, or that this disk has lost or has no room for."""
    text = f"its outputs were not stored: {cause(error)}"
    log.warning("job %d: %s", attempt[0], text)
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return Report(*attempt, "interrupted", error=DISK_FULL)
    return Report(*attempt, "failed", error=text, fatal=isinstance(error, Refused))
