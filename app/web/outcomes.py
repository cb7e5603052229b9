"""Deciding what the end of an attempt means for its job, and recording it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, get_args

from app.jobs.job_type import Options, retry_delay_s
from app.jobs.registry import Registry
from app.limits import excerpt
from app.protocol import NULL, AttemptId, ChildEnd, Report
from app.queue import attempts, losses
from app.queue.attempts import Ended, Ending
from app.queue.database import Connection, Database
from app.storage.store import Store, StoreUnavailable
from app.web.hints import Hints
from app.web.hub import Hub
from app.web.publishing import Unpublishable, publish_and_end
from app.wire import LARAVEL_JOB, Progress


class Outcomes:
    def __init__(
        self, db: Database, store: Store, registry: Registry, hub: Hub, hints: Hints, lease_s: float
    ) -> None:
        self._db, self._store, self._registry, self._hints = db, store, registry, hints
        self._hub, self._lease_s = hub, lease_s

    async def record(self, reports: Sequence[Report]) -> list[AttemptId]:
        """Returns the attempts that were superseded. A repeated report is not among them."""
        if not (missed := await self._record(reports)):
            return []
        late = {
            (one.job_id, one.token): one for one in reports if (one.job_id, one.token) in missed
        }
        if back := await losses.give_back(self._db, missed):
            missed = missed - back | await self._record([late[attempt] for attempt in back])
        await self.confirm_stops(missed)
        recorded = await attempts.recorded_outcomes(self._db, missed)
        return sorted(one for one in missed if not _repeats(late[one], recorded.get(one)))

    async def end_within(self, transaction: Connection, done: Report) -> Ended:
        """Records a success as part of the caller's transaction. `announce` follows its commit."""
        ended = await attempts.end_attempts(self._db, [_done(done)], transaction)
        if ended.missed and await losses.give_back(self._db, [(done.job_id, done.token)]):
            return await attempts.end_attempts(self._db, [_done(done)], transaction)
        return ended

    def announce(self, ended: Ended) -> set[AttemptId]:
        """Wakes what waited for these ends. Returns the attempts that did not hold their jobs."""
        self._hints.send("ready", ended.ready_types)
        self._hints.send("ended")
        return {one[:2] for one in ended.missed}

    async def put_back(self, unstarted: Iterable[AttemptId]) -> None:
        """Queues jobs again as if they had never been claimed."""
        await self._end([(job_id, token, "returned", None, None, 0) for job_id, token in unstarted])

    async def release(self, lost: Iterable[AttemptId], reason: str) -> None:
        """Takes the jobs of a worker that has vanished, with a line in their history."""
        await self._release("lost", dict.fromkeys(lost, reason))

    async def confirm_stops(self, ended: Collection[AttemptId], dead: Collection[int] = ()) -> None:
        if await losses.confirm_stops(self._db, ended, dead):
            self._hints.send("scheduled")
            self._hints.send("ready")

    async def _record(self, reports: Sequence[Report]) -> set[AttemptId]:
        """Returns the attempts that did not hold their jobs."""
        delays = await self._retry_delays(
            [report.job_id for report in reports if report.outcome == "failed" and not report.fatal]
        )
        endings: list[Ending] = []
        to_publish: list[Ending] = []
        children: list[Report] = []
        interrupted: dict[AttemptId, str | None] = {}
        not_running = set()
        for report in reports:
            job_id, token, outcome = report.job_id, report.token, report.outcome
            if outcome == "done":
                (to_publish if report.publish else endings).append(_done(report))
            elif outcome == "failed" and not report.fatal and job_id not in delays:
                not_running.add((job_id, token))  # Were it back by now, it would get no retry.
            elif outcome == "failed":
                error = excerpt(report.error or "the worker gave no reason")
                delay_s = None if report.fatal else delays.get(job_id)
                delay_s = None if delay_s is None else max(delay_s, report.delay)
                endings.append((job_id, token, outcome, None, error, delay_s))
            elif outcome in ("returned", "snoozed"):
                endings.append((job_id, token, outcome, None, None, report.delay))
            elif outcome == "interrupted":
                interrupted[job_id, token] = excerpt(report.error) if report.error else None
            else:
                children.append(report)
        if children:
            endings += await self._hub.endings(children)
        missed = await self._end(endings) | await self._release("interrupted", interrupted)
        for one in to_publish:
            missed |= await self._publish(one)
        return missed | not_running

    async def _retry_delays(self, job_ids: list[int]) -> Mapping[int, float | None]:
        """For those of these failed jobs that are running. None for one with no attempts left."""
        if not job_ids:
            return {}
        delays: dict[int, float | None] = {}
        of_the_hub = {}
        for job_id, job in (await attempts.attempt_counts(self._db, job_ids)).items():
            if not job["has_more"]:
                delays[job_id] = None
            elif job["type"] == LARAVEL_JOB:
                of_the_hub[job_id] = job["attempts"]
            else:
                job_type = self._registry.get(job["type"])
                options = job_type.options if job_type else Options()
                delays[job_id] = retry_delay_s(options, job["attempts"])
        return delays | await self._hub.retry_delays(of_the_hub) if of_the_hub else delays

    async def _publish(self, ending: Ending) -> set[AttemptId]:
        try:
            ended = await publish_and_end(self._db, self._store, ending)
        except Unpublishable as error:
            failure = Report(*ending[:2], "failed", error=str(error), fatal=error.fatal)
            return await self._record([failure])
        except StoreUnavailable as error:  # Its worker's word may find the row locked by a retry.
            why = Progress(1, f"saving its outputs to their keys, and trying again after: {error}")
            await attempts.record_progress(self._db, {ending[:2]: why})
            raise
        return self.announce(ended)

    async def _release(
        self, how: Literal["lost", "interrupted"], reasons: Mapping[AttemptId, str | None]
    ) -> set[AttemptId]:
        if not reasons:
            return set()
        released = await losses.release(self._db, how, reasons, disk_pause_s=self._lease_s)
        self._hints.send("ready", released.ready_types)
        self._hints.send("ended")
        self._hints.send("scheduled")
        self._hints.send("stop", map(str, released.instances))  # One that is there says so at once.
        return set(released.missed)

    async def _end(self, endings: list[Ending]) -> set[AttemptId]:
        if not endings:
            return set()
        ended = await attempts.end_attempts(self._db, endings)
        if any(ending[5] for ending in endings):
            self._hints.send("scheduled")
        return self.announce(ended)


def _done(report: Report) -> Ending:
    result = None if report.result == NULL else str(report.result, "utf-8")
    return report.job_id, report.token, "done", result, None, None


def _repeats(report: Report, recorded: str | None) -> bool:
    if report.outcome in get_args(ChildEnd):  # The hub has decided what each is recorded as.
        return recorded in ("done", "released")
    return report.outcome == (recorded or "returned")
