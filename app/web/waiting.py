"""Why a queued job waits, in words."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from app.jobs.registry import Registry
from app.queue.job_types import Room
from app.spans import roughly
from app.wire import JobSummary, WorkerInfo


class Why(NamedTuple):
    # "paused" by a person, "unserved" until one acts, or "passing" by itself.
    kind: Literal["paused", "unserved", "passing"]
    words: str


@dataclass
class Situation:
    now: datetime
    registry: Registry
    paused: Collection[tuple[str, str | None]]
    workers: list[WorkerInfo]
    rooms: Mapping[str, Room]
    put_off: Mapping[int, str]  # "stopping" or "snoozed", for the delayed jobs that are.
    hostless: Mapping[int, str]
    in_maintenance: Collection[int]

    def why(self, job: JobSummary) -> Why:
        if job.id in self.in_maintenance:
            return Why("paused", "the end of maintenance (towline up)")
        for scope, name in (("type", job.type), ("queue", job.queue), ("group", job.group)):
            if (scope, name) in self.paused:
                return Why("paused", f'the {scope} "{name}" is paused')
        if words := self._held_back(job):
            return Why("passing", words)
        if words := self.hostless.get(job.id):
            return Why("unserved", words)
        return self._no_slot(job)

    def _held_back(self, job: JobSummary) -> str | None:
        if job.run_at:
            moment = f"{job.run_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
            match self.put_off.get(job.id):
                case "stopping":
                    return f"its cancelled run to stop, which will be by {moment}"
                case "snoozed":
                    return f"the end of its snooze, at {moment}"
            return f"its {'retry' if job.attempts else 'time'}, at {moment}"
        if (room := self.rooms.get(job.type)) and (job_type := self.registry.get(job.type)):
            if room.by_limit is not None and room.by_limit <= 0:
                return f"the limit of {job_type.options.limit} running at once for {job.type}"
            if room.by_rate is not None and room.by_rate <= 0:
                return f"the rate limit of {job_type.options.rate} for {job.type}"
        return None

    def _no_slot(self, job: JobSummary) -> Why:
        job_type = self.registry.get(job.type)
        if job_type and job_type.on_web:
            return Why("passing", "a free slot on the web")
        of_type = [worker for worker in self.workers if job.type in worker.types]
        able = [w for w in of_type if w.queues is None or job.queue in w.queues]
        if online := [worker for worker in able if worker.online]:
            if all(worker.not_claiming for worker in online):
                words = f"{online[0].name}, which takes no jobs while {online[0].not_claiming}"
                return Why("passing", words)
            return Why("passing", "a free slot: the workers that run it are busy")
        if not job_type and not of_type:
            words = f"{job.type} to be defined again: it is no longer in the web's APP_JOBS"
            return Why("unserved", words)
        reason = f"no online worker runs {job.type}"
        if any(worker.online for worker in of_type):
            reason += f' from the queue "{job.queue}"'
        if able:
            last = max(able, key=lambda worker: worker.seen_at)
            ago = roughly((self.now - last.seen_at).total_seconds())
            reason += f" ({last.name} last seen {ago} ago)"
        return Why("unserved", reason)
