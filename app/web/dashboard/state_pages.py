"""The pages about the whole: the overview, queues, workers and environments."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from aiohttp import web
from msgspec import Meta, Struct

from app.jobs.registry import Registry
from app.queue import jobs, summaries
from app.queue.database import Database
from app.queue.summaries import Census, Front
from app.web.dashboard import attention, charts
from app.web.dashboard.door import Page
from app.web.dashboard.job_pages import Filter
from app.web.http import Shape
from app.web.hub import Hub
from app.web.overview import Overview
from app.wire import Name

_MOST_ROWS = 100
_JOBS_A_WORKER = 6
_FAILURES = 5


class _ChartQuery(Struct):
    period: Annotated[Literal["hour", "day", "week"], Meta(description="hour, day or week")] = (
        "hour"
    )
    type: Name | None = None
    queue: Name | None = None


_CHART_QUERY = Shape(_ChartQuery)


class Row(NamedTuple):
    """One queue, or one type."""

    name: str
    counts: Counter[str]
    front: Front | None
    last_hour: charts.Bars
    workers: int


@dataclass
class StatePages:
    db: Database
    registry: Registry
    overview: Overview
    hub: Hub

    async def home(self, request: web.Request) -> Page:
        query, now = _CHART_QUERY.of_query(request), await summaries.now(self.db)
        period, day = charts.PERIODS[query.period], charts.PERIODS["day"]
        starts = period.starts(now)
        stats, (census, fronts), tallies, lately, failures = await asyncio.gather(
            self.overview.stats(),
            self._backlog(),
            summaries.activity(self.db, period.step_s, starts[0], query.type, query.queue),
            summaries.ended(self.db, day.step_s, day.starts(now)[0]),
            Filter(status="failed").newest(self.db, _FAILURES),
        )
        first = {job.id: job for job in await jobs.summaries(self.db, [f.job_id for f in fronts])}
        await self.overview.say_why_waiting(first.values())
        queued = {(c.type, c.queue): c.jobs for c in census.counts if c.status == "queued"}
        failed = Counter[str]()
        for count in census.counts:
            failed[count.type] += count.jobs if count.status == "failed" else 0
        waits = [
            (first[front.job_id], front.since, queued[front.type, front.queue])
            for front in fronts
            if front.job_id in first
        ]
        concerns = attention.worst_first(
            attention.of_workers(stats.workers, now),
            attention.of_waits(waits, now),
            attention.of_failures(lately, failed),
            attention.of_pauses(stats.paused),
        )
        ended = ((tally.starts_at, tally.measure, tally.jobs) for tally in tallies)
        values = {
            "now": now,
            "query": query,
            "census": census,
            "periods": charts.PERIODS,
            "stats": stats,
            "concerns": concerns,
            "front": fronts[0] if fronts else None,
            "failures": failures,
            "throughput": charts.bars(starts, ended),
            "waits": charts.lines(starts, tallies, "wait"),
            "runs": charts.lines(starts, tallies, "run"),
        }
        return Page("home", values)

    async def queues(self, request: web.Request) -> Page:
        now, hour = await summaries.now(self.db), charts.PERIODS["hour"]
        starts = hour.starts(now)[::2]  # Two minutes to a bar.
        (census, fronts), ended, known, paused = await asyncio.gather(
            self._backlog(),
            summaries.ended(self.db, hour.step_s, starts[0]),
            self.overview.workers(),
            self.overview.paused(),
        )
        online = [worker for worker in known if worker.online]

        def rows(scope: str, also: Iterable[str]) -> list[Row]:
            counts: dict[str, Counter[str]] = defaultdict(Counter, {n: Counter() for n in also})
            for count in census.counts:
                counts[getattr(count, scope)][count.status] += count.jobs
            lately: dict[str, list[tuple[datetime, str, int]]] = defaultdict(list)
            for one in ended:
                start = one.starts_at - (one.starts_at - starts[0]) % (starts[1] - starts[0])
                lately[getattr(one, scope)].append((start, one.status, one.jobs))
            longest = {getattr(front, scope): front for front in reversed(fronts)}
            served = [worker.types if scope == "type" else worker.queues for worker in online]
            # Rows keep their places from one refresh to the next, so only the cut is by size.
            names = sorted(counts, key=lambda n: (-counts[n]["queued"], -counts[n].total()))
            kept = {*names[:_MOST_ROWS], *filter(None, (getattr(p, scope) for p in paused))}
            return [
                Row(
                    name,
                    counts[name],
                    longest.get(name),
                    charts.bars(starts, lately[name]),
                    sum(some is None or name in some for some in served),
                )
                for name in sorted(kept, key=lambda name: (not counts[name], name))
            ]

        defined = [name for name, one in self.registry.items() if not one.internal]
        values = {"now": now, "behind": census.behind, "paused": paused, "most": _MOST_ROWS}
        tables = {"queue": rows("queue", ()), "type": rows("type", defined)}
        return Page("queues", values | {"tables": tables, "registry": self.registry})

    async def workers(self, request: web.Request) -> Page:
        known = await self.overview.workers()
        held = await summaries.running_on(self.db, _JOBS_A_WORKER)
        running = await jobs.summaries(self.db, [one for ids in held.values() for one in ids])
        known.sort(key=lambda worker: not worker.online)
        now = await summaries.now(self.db)
        return Page("workers", {"now": now, "workers": known, "running": running})

    async def environments(self, request: web.Request) -> Page:
        return Page("environments", {"environments": await self.hub.environments()})

    async def _backlog(self) -> tuple[Census, list[Front]]:
        """With the longest wait first."""
        census = await summaries.census(self.db)
        queued = sorted((c for c in census.counts if c.status == "queued"), key=lambda c: -c.jobs)
        fronts = await summaries.fronts(self.db, [(c.type, c.queue) for c in queued[:_MOST_ROWS]])
        return census, sorted(fronts, key=lambda front: front.since)
