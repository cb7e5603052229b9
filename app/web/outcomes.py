"""Deciding what the end of an attempt means for its job, and recording it."""

from collections.abc import Iterable, Sequence

from app.jobs.job_type import Options, retry_delay_s
from app.jobs.registry import Registry
from app.limits import excerpt
from app.protocol import NULL, AttemptId, Report
from app.queue import attempts
from app.queue.attempts import Ending
from app.queue.database import Database
from app.storage.store import Store
from app.web.hints import Hints
from app.web.publishing import Unpublishable, publish_and_end


class Outcomes:
    def __init__(self, db: Database, store: Store, registry: Registry, hints: Hints) -> None:
        self._db, self._store, self._registry, self._hints = db, store, registry, hints

    async def record(self, reports: Sequence[Report]) -> list[AttemptId]:
        """Returns the attempts that were superseded. A repeated report is not among them."""
        delays = await self._retry_delays(
            [report.job_id for report in reports if report.outcome == "failed" and not report.fatal]
        )
        endings: list[Ending] = []
        to_publish: list[Ending] = []
        for report in reports:
            job_id, token, outcome = report.job_id, report.token, report.outcome
            if outcome == "done":
                result = None if report.result is NULL else str(report.result, "utf-8")
                ending = job_id, token, outcome, result, None, None
                (to_publish if report.publish else endings).append(ending)
            elif outcome == "failed":
                error = excerpt(report.error or "the worker gave no reason")
                delay_s = None if report.fatal else delays.get(job_id)
                endings.append((job_id, token, outcome, None, error, delay_s))
            else:
                endings.append((job_id, token, outcome, None, None, 0))
        too_late = await self._end(endings)
        for one in to_publish:
            too_late += await self._publish(one)
        missed = {one[:2]: one[2] for one in too_late}
        if not missed:
            return []
        recorded = await attempts.recorded_outcomes(self._db, missed)
        return [
            attempt
            for attempt, outcome in missed.items()
            if recorded.get(attempt, "returned") != outcome
        ]

    async def put_back(self, unstarted: Iterable[AttemptId]) -> None:
        """Queues jobs again as if they had never been claimed."""
        await self._end([(job_id, token, "returned", None, None, 0) for job_id, token in unstarted])

    async def release(self, lost: Iterable[AttemptId], reason: str) -> None:
        """Queues the jobs of a worker that has vanished, unspent, with a line in their history."""
        await self._end([(job_id, token, "lost", None, reason, 0) for job_id, token in lost])

    async def _retry_delays(self, job_ids: list[int]) -> dict[int, float]:
        """For those of these failed jobs that have attempts left."""
        if not job_ids:
            return {}
        delays = {}
        for job_id, job in (await attempts.attempt_counts(self._db, job_ids)).items():
            if job["attempts"] < job["max_attempts"]:
                job_type = self._registry.get(job["type"])
                options = job_type.options if job_type else Options()
                delays[job_id] = retry_delay_s(options, max(job["attempts"], 1))
        return delays

    async def _publish(self, ending: Ending) -> list[Ending]:
        try:
            ended = await publish_and_end(self._db, self._store, ending)
        except Unpublishable as error:
            failure = Report(*ending[:2], "failed", error=str(error), fatal=error.fatal)
            return [ending] if await self.record([failure]) else []
        self._hints.send("ended")
        return ended.missed

    async def _end(self, endings: list[Ending]) -> list[Ending]:
        if not endings:
            return []
        ended = await attempts.end_attempts(self._db, endings)
        self._hints.send("ready", ended.ready_types)
        self._hints.send("ended")
        if any(ending[5] for ending in endings):
            self._hints.send("scheduled")
        return ended.missed
