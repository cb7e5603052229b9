"""The overview: what needs attention, the figures now, and the charts."""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from app.queue import jobs, summaries, upkeep
from app.queue.database import Database
from app.web.dashboard import attention, charts
from app.web.dashboard.attention import Concern
from app.web.dashboard.backlog import Backlog
from app.web.dashboard.door import Page
from app.web.dashboard.job_pages import PAGE_JOBS, Filter
from app.web.http import Shape
from app.web.overview import Overview
from app.wire import DELIVERY_PREFIX, Name, Stats

_FAILURES = 5
_PeriodName = Annotated[Literal["hour", "day", "week"], Meta(description="hour, day or week")]


class _ChartQuery(Struct):
    period: _PeriodName = "hour"
    type: Name | None = None
    queue: Name | None = None


_CHART_QUERY = Shape(_ChartQuery)


@dataclass
class HomePage:
    db: Database
    overview: Overview

    async def show(self, request: web.Request) -> Page:
        query, now = _CHART_QUERY.of_query(request), await upkeep.now(self.db)
        period = charts.PERIODS[query.period]
        starts = period.starts(now)
        stats, backlog, tallies, failures = await asyncio.gather(
            self.overview.stats(),
            Backlog.read(self.db, charts.PERIODS["hour"], now),
            summaries.activity(self.db, period.step_s, starts[0], query.type, query.queue),
            Filter(status="failed").newest(self.db, _FAILURES),
        )
        ended = ((tally.starts_at, tally.measure, tally.jobs) for tally in tallies)
        values = {
            "now": now,
            "query": query,
            "periods": charts.PERIODS,
            "stats": stats,
            "backlog": backlog,
            "concerns": await self._concerns(stats, backlog, now),
            "failures": failures,
            "throughput": charts.bars(starts, ended),
            "waits": charts.lines(starts, tallies, "wait"),
            "runs": charts.lines(starts, tallies, "run"),
        }
        return Page("home", values)

    async def _concerns(self, stats: Stats, backlog: Backlog, now: datetime) -> list[Concern]:
        first = await jobs.summaries(self.db, [front.job_id for front in backlog.fronts])
        reasons = await self.overview.say_why_waiting(first)
        failed = await summaries.still_failed(self.db, now - timedelta(1), attention.MOST_FAILURES)
        retrying = []
        for job_type in backlog.by_type("queued"):
            if job_type.startswith(DELIVERY_PREFIX):
                queued = await Filter("queued", job_type).newest(self.db, PAGE_JOBS)
                retrying += [job for job in queued if job.attempts][:1]
        answers = await summaries.last_words(self.db, retrying)
        return attention.worst_first(
            attention.of_maintenance(stats.down_since, now),
            attention.of_alerts(stats.alerts, now),
            attention.of_workers(stats.workers, stats.alerts, now),
            attention.of_waits(backlog, reasons, now),
            attention.of_failures(failed),
            attention.of_deliveries(backlog, retrying, answers),
            attention.of_pauses(stats.paused),
        )
