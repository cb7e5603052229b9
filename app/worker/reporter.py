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
NEVER_ACCEPTABLE = ("bad_json", "invalid", "too_deep", "too_large")  # By the web's own word.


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
        self._refused: dict[AttemptId, Report] = {}
        self._has_refused = asyncio.Event()
        self._added, self._due = asyncio.Event(), asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self.is_sending and not self._refused

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent or self._batches)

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
        return itertools.chain(self._unsent, *self._batches, self._refused.values())

    def forget(self, superseded: Collection[AttemptId]) -> None:
        """Their results are not wanted. Word that they have stopped still is."""
        for attempt in self._refused.keys() & superseded:
            self.add(self._refused.pop(attempt))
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
                await self._send_or_narrow_down()
                delays, most = reconnect_delays(5), min(2 * most, protocol.MAX_REPORTS)
            except LinkDown:
                # It may be the link, or its size for the link: try fewer, and others first.
                batch = self._batches.pop()
                most = max(len(batch) // 2, 1)
                for report in batch:
                    self.add(report)
                self.flush()
                await asyncio.sleep(next(delays))

    async def _send_or_narrow_down(self) -> None:
        """Finds the reports that are refused, so that they hold up no others."""
        batch = self._batches[-1]
        try:
            await self.send(batch)
        except LinkDown as error:
            if not (error.refusal and error.refusal.status < 500):
                raise
            if len(batch) == 1:
                self._set_aside(batch[0], error.refusal)
                self._batches.pop()
            else:
                await self.send([])  # If that is refused too, no report is to blame.
                self._batches[-1:] = batch[len(batch) // 2 :], batch[: len(batch) // 2]
        else:
            self._on_sent(self._batches.pop())

    def _set_aside(self, report: Report, refusal: Refused) -> None:
        attempt = report.job_id, report.token
        if refusal.code in NEVER_ACCEPTABLE and report.outcome == "done":
            error = f"the web cannot take its result: {refusal.message}"
            self.add(Report(*attempt, "failed", error=error, fatal=True))
            return
        tell = telling(self._board, attempt, f"sending its result of {len(report.result):,} bytes")
        tell(refusal)
        self._refused[attempt] = report
        self._has_refused.set()

    async def resend_refused_forever(self) -> None:
        """One at a time and in turn, ever more slowly until one gets through."""
        delays = reconnect_delays(30)
        while True:
            if not self._refused:
                self._has_refused.clear()
                await self._has_refused.wait()
                delays = reconnect_delays(30)
                continue
            attempt, report = next(iter(self._refused.items()))
            self._refused[attempt] = self._refused.pop(attempt)
            try:
                await self.send([report])
            except LinkDown:
                await asyncio.sleep(next(delays))
            else:
                delays = reconnect_delays(30)
                if self._refused.pop(attempt, None):
                    self._on_sent([report])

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
