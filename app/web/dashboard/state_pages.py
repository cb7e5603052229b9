"""The pages that list queues, workers, environments, schedules and deliveries."""

import asyncio
import heapq
from dataclasses import dataclass

from aiohttp import web

from app.jobs.registry import Registry
from app.queue import jobs, summaries, upkeep
from app.queue.database import Database
from app.web.dashboard import charts
from app.web.dashboard.backlog import MOST_ROWS, Backlog
from app.web.dashboard.door import Page
from app.web.dashboard.job_pages import PAGE_JOBS, Filter, job_list
from app.web.hub import Hub
from app.web.overview import Overview
from app.wire import delivery_type

_JOBS_A_WORKER = 6


@dataclass
class StatePages:
    db: Database
    registry: Registry
    overview: Overview
    hub: Hub

    async def queues(self, request: web.Request) -> Page:
        now = await upkeep.now(self.db)
        backlog, known, paused = await asyncio.gather(
            Backlog.read(self.db, charts.PERIODS["hour"], now),
            self.overview.workers(),
            self.overview.paused(),
        )
        defined = [name for name, one in self.registry.items() if not one.internal]
        values = {
            "now": now,
            "registry": self.registry,
            "paused": paused,
            "online": [worker for worker in known if worker.online],
            "queues": backlog.rows("queue", [one.queue for one in paused if one.queue]),
            "types": backlog.rows("type", defined + [one.type for one in paused if one.type]),
            "most": MOST_ROWS,
            "behind": backlog.census.behind,
        }
        return Page("queues", values)

    async def workers(self, request: web.Request) -> Page:
        known = sorted(await self.overview.workers(), key=lambda worker: not worker.online)
        running = await jobs.summaries(
            self.db, await summaries.running_ids(self.db, _JOBS_A_WORKER)
        )
        now = await upkeep.now(self.db)
        return Page("workers", {"now": now, "workers": known, "running": running})

    async def environments(self, request: web.Request) -> Page:
        return Page("environments", {"environments": await self.hub.environments()})

    async def schedules(self, request: web.Request) -> Page:
        schedules = await self.overview.schedules()
        return Page("schedules", {"now": await upkeep.now(self.db), "schedules": schedules})

    async def deliveries(self, request: web.Request) -> Page:
        now, types = await upkeep.now(self.db), set(map(delivery_type, self.registry.destinations))
        backlog = await Backlog.read(self.db, charts.PERIODS["hour"], now)
        rows = [row for row in backlog.rows("type", types) if row.name in types]
        found = [
            job
            for row in rows
            if row.counts
            for job in await Filter(type=row.name).newest(self.db, PAGE_JOBS)
        ]
        latest = heapq.nlargest(PAGE_JOBS, found, key=lambda job: job.id)
        values = {
            "now": now,
            "registry": self.registry,
            "paused": await self.overview.paused(),
            "destinations": rows,
        }
        return Page("deliveries", values | await job_list(self.db, self.overview, request, latest))
