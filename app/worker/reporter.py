"""Sends reports to the web in batches, and keeps each until the web has it."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection, Iterator

from app import protocol
from app.jobs.progress import ProgressBoard
from app.limits import MIB
from app.protocol import AttemptId, Report, ReportAnswer, ReportRequest
from app.tasks import reconnect_delays, wait_for
from app.transport import Refused
from app.worker.link import Link, LinkDown
from app.worker.transfers import telling

log = logging.getLogger("towline.worker")
LINGER_S = 0.2
ANSWER_WITHIN_S = 40  # Longer than the web waits for its database.
BATCH_BYTES = MIB // 2  # Under nginx's default limit for a body.
MAX_UNSENT_BYTES = 64 * MIB
_REPORT_BYTES = 64
_NEVER_ACCEPTABLE = ("bad_json", "invalid", "too_deep", "too_large")


def _size(report: Report) -> int:
    return _REPORT_BYTES + len(report.result) + (4 * len(report.error) if report.error else 0)


class Reporter:
    def __init__(
        self, link: Link, board: ProgressBoard, on_sent: Callable[[list[Report]], None]
    ) -> None:
        self._link, self._board, self._on_sent = link, board, on_sent
        self._unsent: list[Report] = []
        self._unsent_bytes = 0
        # The batch being sent comes last. Those before it are halves of one that was refused.
        self._batches: list[list[Report]] = []
        self._set_aside: dict[AttemptId, Report] = {}
        self._troubles: dict[AttemptId, tuple[Callable[[Exception], None], Iterator[float]]] = {}
        self._added, self._due = asyncio.Event(), asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._unsent and not self._batches and not self._set_aside

    @property
    def is_full(self) -> bool:
        return len(self._unsent) > 2 * protocol.MAX_REPORTS or self._unsent_bytes > MAX_UNSENT_BYTES

    def add(self, report: Report) -> None:
        self._unsent.append(report)
        self._unsent_bytes += _size(report)
        self._added.set()
        if len(self._unsent) == protocol.MAX_CLAIM_JOBS:
            self.flush()

    def flush(self) -> None:
        """Sends without lingering for more."""
        self._due.set()

    def held(self) -> Iterator[Report]:
        return itertools.chain(self._unsent, *self._batches, self._set_aside.values())

    def forget(self, superseded: Collection[AttemptId]) -> None:
        """Their results are not wanted. Word that they have stopped still is."""
        for attempt in self._set_aside.keys() & superseded:
            self._take_up(attempt)
        self._unsent = [
            Report(*attempt, "interrupted")
            if (attempt := (one.job_id, one.token)) in superseded
            else one
            for one in self._unsent
        ]
        self._unsent_bytes = sum(map(_size, self._unsent))

    async def send_forever(self) -> None:
        delays, most = reconnect_delays(5), protocol.MAX_REPORTS
        while True:
            if not self._batches:
                if not self._unsent:
                    self._added.clear()
                    await self._added.wait()
                # A request for each quick job would cost more than the job.
                await wait_for(self._due, LINGER_S)
                self._batches.append(self._take(most))
            try:
                await self.send(self._batches[-1])
            except LinkDown as error:
                batch, refusal = self._batches.pop(), error.refusal
                if refusal and refusal.status < 500:
                    self._narrow_down(batch, refusal)
                    await asyncio.sleep(min(next(delays), 0.5))
                    continue
                # It may be the link, or its size for the link: try fewer, and others first.
                most = max(len(batch) // 2, 1)
                for report in batch:
                    self.add(report)
                self.flush()
                await asyncio.sleep(next(delays))
            else:
                delays, most = reconnect_delays(5), min(2 * most, protocol.MAX_REPORTS)
                self._on_sent(batch := self._batches.pop())
                for report in batch if self._troubles else ():
                    self._troubles.pop((report.job_id, report.token), None)

    def _narrow_down(self, batch: list[Report], refusal: Refused) -> None:
        """Finds the reports that are refused, so that they hold up no others."""
        if len(batch) > 1:
            self._batches += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
            return
        (report,) = batch
        attempt = report.job_id, report.token
        if refusal.code in _NEVER_ACCEPTABLE and report.outcome == "done":
            error = f"the web cannot take its result: {refusal.message}"
            self.add(Report(*attempt, "failed", error=error, fatal=True))
            return
        doing = f"sending its result of {len(report.result):,} bytes"
        tell, delays = self._troubles.setdefault(
            attempt, (telling(self._board, attempt, doing), reconnect_delays(30))
        )
        tell(refusal)
        self._set_aside[attempt] = report
        asyncio.get_running_loop().call_later(next(delays), self._take_up, attempt)

    def _take_up(self, attempt: AttemptId) -> None:
        if report := self._set_aside.pop(attempt, None):
            self.add(report)

    def _take(self, most: int) -> list[Report]:
        count, size = len(self._unsent), self._unsent_bytes
        if count > most or size > BATCH_BYTES:
            count = size = 0
            for report in self._unsent[:most]:
                if count and size + _size(report) > BATCH_BYTES:
                    break
                count, size = count + 1, size + _size(report)
        batch, self._unsent = self._unsent[:count], self._unsent[count:]
        self._unsent_bytes -= size
        if not self._unsent:
            self._due.clear()
        return batch

    async def send(self, reports: list[Report]) -> None:
        """One try, now."""
        request = ReportRequest(protocol.VERSION, reports)
        answer = await self._link.post("/worker/reports", request, ReportAnswer, ANSWER_WITHIN_S)
        for job_id, _ in answer.superseded:
            log.info("job %d was cancelled, or given to another worker", job_id)
