"""Sends reports to the web in batches, and keeps each until the web has it."""

import asyncio
import logging
from collections.abc import Collection, Iterator

from app import protocol
from app.limits import MIB
from app.protocol import AttemptId, Report, ReportAnswer, ReportRequest
from app.tasks import reconnect_delays, wait_for
from app.worker.link import Link, LinkDown

log = logging.getLogger("towline.worker")
LINGER_S = 0.2
ANSWER_WITHIN_S = 40  # Longer than the web waits for its database.
BATCH_BYTES = MIB // 2  # Under nginx's default limit for a body.
MAX_UNSENT_BYTES = 64 * MIB
_REPORT_BYTES = 64


def _size(report: Report) -> int:
    return _REPORT_BYTES + len(report.result) + (4 * len(report.error) if report.error else 0)


class Reporter:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._unsent: list[Report] = []
        self._unsent_bytes = 0
        self._sending: list[Report] = []
        self._added, self._due = asyncio.Event(), asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._unsent and not self._sending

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

    def held(self) -> Iterator[AttemptId]:
        return ((report.job_id, report.token) for report in self._unsent + self._sending)

    def forget(self, superseded: Collection[AttemptId]) -> None:
        self._unsent = [one for one in self._unsent if (one.job_id, one.token) not in superseded]
        self._unsent_bytes = sum(map(_size, self._unsent))

    async def send_forever(self, sent: asyncio.Event) -> None:
        delays, most = reconnect_delays(5), protocol.MAX_REPORTS
        while True:
            if not self._unsent:
                self._added.clear()
                await self._added.wait()
            # A request for each quick job would cost more than the job.
            await wait_for(self._due, LINGER_S)
            batch = self._sending = self._take(most)
            try:
                await self._send(batch)
                delays, most = reconnect_delays(5), min(2 * most, protocol.MAX_REPORTS)
            except LinkDown as error:
                # One report may be to blame, so try fewer, and let the others go first.
                most = max(len(batch) // 2, 1)
                if error.body_refused and len(batch) == 1:
                    batch = [_as_failure(batch[0], error)]
                for report in batch:
                    self.add(report)
                self._sending = []
                self.flush()
                await asyncio.sleep(0.01 if error.body_refused and most > 1 else next(delays))
            self._sending = []
            sent.set()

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

    async def _send(self, reports: list[Report]) -> None:
        request = ReportRequest(protocol.VERSION, reports)
        answer = await self._link.post("/worker/reports", request, ReportAnswer, ANSWER_WITHIN_S)
        for job_id, _ in answer.superseded:
            log.info("job %d was cancelled, or given to another worker", job_id)


def _as_failure(report: Report, refusal: LinkDown) -> Report:
    error = (
        f"a result of {len(report.result):,} bytes was refused ({refusal}); if by a proxy, "
        "raise its limit for a body (client_max_body_size in nginx)"
    )
    return Report(report.job_id, report.token, "failed", error=error, fatal=True)
