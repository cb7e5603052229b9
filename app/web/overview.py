"""The state of the whole: stats, schedules, alerts, and why a job waits."""

from collections.abc import Iterable
from datetime import datetime

from app.jobs.registry import Registry
from app.queue import alerts, job_types, jobs, pauses, schedules, upkeep, workers
from app.queue.database import Database
from app.web.hub import Hub
from app.web.maintenance import Maintenance
from app.web.waiting import Situation, Why
from app.wire import LARAVEL_JOB, Alert, JobSummary, Pause, ScheduleInfo, Stats, WorkerInfo


class Overview:
    def __init__(
        self, db: Database, registry: Registry, hub: Hub, maintenance: Maintenance, lease_s: float
    ) -> None:
        self._maintenance = maintenance
        self._db, self._registry, self._hub = db, registry, hub
        self._fingerprints = {name: job_type.fingerprint for name, job_type in registry.items()}
        self._limited = {n for n, one in registry.items() if one.options.limit or one.options.rate}
        self._lease_s = lease_s

    async def stats(self) -> Stats:
        counts, down = await jobs.counts(self._db), await self.down_since()
        return Stats(counts, await self.paused(), await self.workers(), await self.alerts(), down)

    async def down_since(self) -> datetime | None:
        down = await self._maintenance.current()
        return down.since if down else None

    async def paused(self) -> list[Pause]:
        return [Pause(**{scope: name}) for scope, name in await pauses.paused(self._db)]

    async def workers(self) -> list[WorkerInfo]:
        return await workers.known(self._db, self._lease_s, self._fingerprints)

    async def alerts(self) -> list[Alert]:
        return await alerts.open_alerts(self._db)

    async def schedules(self) -> list[ScheduleInfo]:
        defined = self._registry.schedules
        return [
            ScheduleInfo(job=defined[row["name"]].job, **row)
            for row in await schedules.known(self._db)
            if row["name"] in defined
        ]

    async def say_why_waiting(self, shown: Iterable[JobSummary]) -> dict[int, Why]:
        """Fills in `waiting_for`, and returns the reasons by the jobs' ids."""
        if not (queued := [job for job in shown if job.status == "queued"]):
            return {}
        limited = self._limited.intersection(job.type for job in queued)
        timed = [job.id for job in queued if job.run_at]
        situation = Situation(
            await upkeep.now(self._db),
            self._registry,
            set(await pauses.paused(self._db)),
            await self.workers(),
            await job_types.rooms(self._db, limited) if limited else {},
            await jobs.why_put_off(self._db, timed) if timed else {},
            await self._hub.why_waiting([job.id for job in queued if job.type == LARAVEL_JOB]),
            await self._maintenance.held_among({job.id for job in queued}),
        )
        reasons = {job.id: situation.why(job) for job in queued}
        for job in queued:
            job.waiting_for = reasons[job.id].words
        return reasons
