"""Sends reports to the web in batches, and keeps each until the web has it."""

import asyncio
import logging
from collections.abc import Iterator

from app import protocol
from app.limits import MIB
from app.protocol import AttemptId, Report, ReportAnswer, ReportRequest
from app.tasks import reconnect_delays, wait_for
from app.worker.link import Link, LinkDown

log = logging.getLogger("towline.worker")
LINGER_S = 0.1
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
        self._added, self._due = asyncio.Event(), asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._unsent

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
        return ((report.job_id, report.token) for report in self._unsent)

    async def send_forever(self, sent: asyncio.Event) -> None:
        while True:
            if not self._unsent:
                self._added.clear()
                await self._added.wait()
            # A request for each quick job would cost more than the job.
            await wait_for(self._due, LINGER_S)
            count, size = self._next_batch()
            if count == len(self._unsent):
                self._due.clear()
            await self._deliver(self._unsent[:count])
            del self._unsent[:count]
            self._unsent_bytes -= size
            sent.set()

    def _next_batch(self) -> tuple[int, int]:
        if self._unsent_bytes <= BATCH_BYTES and len(self._unsent) <= protocol.MAX_REPORTS:
            return len(self._unsent), self._unsent_bytes
        count = size = 0
        for report in self._unsent[: protocol.MAX_REPORTS]:
            if count and size + _size(report) > BATCH_BYTES:
                break
            count, size = count + 1, size + _size(report)
        return count, size

    async def _deliver(self, reports: list[Report]) -> None:
        for delay_s in reconnect_delays(5):
            try:
                request = ReportRequest(protocol.VERSION, reports)
                answer = await self._link.post("/worker/reports", request, ReportAnswer, 40)
            except LinkDown as error:
                if error.body_refused and len(reports) > 1:
                    await self._deliver(reports[: len(reports) // 2])
                    await self._deliver(reports[len(reports) // 2 :])
                    return
                if error.body_refused:
                    reports = [_as_failure(reports[0], error)]
                await asyncio.sleep(delay_s)
            else:
                for job_id, _ in answer.superseded:
                    log.info("job %d was cancelled, or given to another worker", job_id)
                return


def _as_failure(report: Report, refusal: LinkDown) -> Report:
    error = (
        f"a result of {len(report.result):,} bytes was refused ({refusal}); if by a proxy, "
        "raise its limit for a body (client_max_body_size in nginx)"
    )
    return Report(report.job_id, report.token, "failed", error=error, fatal=True)
