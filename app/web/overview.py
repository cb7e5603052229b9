"""The state of the whole: stats, and why a job waits."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from app.jobs.registry import Registry
from app.queue import jobs, losses, pauses, workers
from app.queue.database import Database
from app.web.hub import Hub
from app.wire import LARAVEL_JOB, JobSummary, Pause, Stats, WorkerInfo


class Overview:
    def __init__(self, db: Database, registry: Registry, hub: Hub, lease_s: float) -> None:
        self._db, self._hub = db, hub
        self._fingerprints = {name: job_type.fingerprint for name, job_type in registry.items()}
        self._lease_s = lease_s

    async def stats(self) -> Stats:
        return Stats(await jobs.counts(self._db), await self.paused(), await self._workers())

    async def paused(self) -> list[Pause]:
        return [Pause(**{scope: name}) for scope, name in await pauses.paused(self._db)]

    async def say_why_waiting(self, shown: Iterable[JobSummary]) -> None:
        if queued := [job for job in shown if job.status == "queued"]:
            paused, known = set(await pauses.paused(self._db)), await self._workers()
            timed = [job.id for job in queued if job.run_at]
            stopping = await losses.still_stopping(self._db, timed) if timed else set()
            hostless = await self._hub.why_waiting([j.id for j in queued if j.type == LARAVEL_JOB])
            for job in queued:
                reason = _held_back(job, paused, job.id in stopping) or hostless.get(job.id)
                job.waiting_for = reason or _no_worker_free(job, known)

    async def _workers(self) -> list[WorkerInfo]:
        return await workers.known(self._db, self._lease_s, self._fingerprints)


def _held_back(
    job: JobSummary, paused: Collection[tuple[str, str | None]], stopping: bool
) -> str | None:
    for scope, name in (("type", job.type), ("queue", job.queue), ("group", job.group)):
        if (scope, name) in paused:
            return f'the {scope} "{name}" is paused'
    if job.run_at and stopping:
        return f"its cancelled run to stop, which will be by {_in_words(job.run_at)}"
    if job.run_at:
        return f"its {'retry' if job.attempts else 'time'}, at {_in_words(job.run_at)}"
    return None


def _no_worker_free(job: JobSummary, known: list[WorkerInfo]) -> str:
    able = [w for w in known if job.type in w.types and (w.queues is None or job.queue in w.queues)]
    if online := [worker for worker in able if worker.online]:
        if all(worker.not_claiming for worker in online):
            return f"{online[0].name}, which takes no jobs while {online[0].not_claiming}"
        return "a free slot: the workers that run it are busy"
    reason = f'no online worker runs {job.type} from the queue "{job.queue}"'
    if able:
        last = max(able, key=lambda worker: worker.seen_at)
        reason += f" ({last.name} was last seen at {_in_words(last.seen_at)})"
    return reason


def _in_words(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
