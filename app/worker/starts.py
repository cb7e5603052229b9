"""Telling the web that a job is about to begin, for the jobs where that matters."""

import asyncio
import contextlib

from app.jobs.context import Started
from app.jobs.process import TERM_GRACE_S
from app.jobs.watchdog_program import boot_clock
from app.protocol import EXCLUSIVE_MARGIN_S, VERSION, ClaimedJob, Start, StartAnswer
from app.tasks import reconnect_delays
from app.worker.link import Link, LinkDown

ANSWER_WITHIN_S = 10
KILL_AFTER_TIMEOUT_S = TERM_GRACE_S + 2  # A worker that is awake has stopped it by then.


async def announce_start(link: Link, job: ClaimedJob) -> Started | None:
    """None if it must go back. The watchdog's time for it is well within its new lease.

    For a job that is no longer ours it never returns: a heartbeat gets that back, or stops it.
    """
    start = Start(VERSION, (job.job_id, job.token), job.alone, job.once)
    delays = reconnect_delays(5)
    while True:
        sent_at = boot_clock()
        with contextlib.suppress(LinkDown):
            answer = await link.post("/worker/start", start, StartAnswer, ANSWER_WITHIN_S)
            now = boot_clock()
            if answer.paused:
                return None
            if answer.held and now - sent_at < EXCLUSIVE_MARGIN_S / 2:
                return Started(now + job.timeout + KILL_AFTER_TIMEOUT_S, answer.retried)
        await asyncio.sleep(next(delays))
