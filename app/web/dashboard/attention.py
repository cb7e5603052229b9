"""What needs a person, worst first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from app.queue.summaries import Ended
from app.web.dashboard.rendering import ago, counted, duration, link
from app.wire import JobSummary, Pause, WorkerInfo

LONG_WAIT = timedelta(minutes=5)
_MISSED_FOR = timedelta(days=1)


class Concern(NamedTuple):
    level: Literal["bad", "warn", "note"]
    what: str
    why: str
    href: str


def of_waits(
    fronts: Iterable[tuple[JobSummary, datetime, int]], now: datetime
) -> Iterator[Concern]:
    """Given the longest waiting job of a type and queue, since when, and how many are queued."""
    for job, since, queued in fronts:
        why = job.waiting_for or ""
        unserved = why.startswith("no online")
        if not why.endswith("is paused") and (unserved or now - since > LONG_WAIT):
            waited = duration(max((now - since) // timedelta(seconds=1), 1))
            yield Concern(
                "bad" if unserved else "warn",
                f"{counted(queued, f'{job.type} job')} queued, the oldest for {waited}",
                f"Waiting for {why}" if not unserved else why[0].upper() + why[1:],
                link("/jobs", status="queued", type=job.type, queue=job.queue),
            )


def of_failures(lately: Iterable[Ended], kept: Counter[str]) -> Iterator[Concern]:
    """Retrying a type's failed jobs ends the concern, though the chart still shows them."""
    failed = Counter[str]()
    for ended in lately:
        failed[ended.type] += ended.jobs if ended.status == "failed" else 0
    if not (failed := failed & kept):
        return
    (worst, _), *others = failed.most_common()
    yield Concern(
        "bad",
        f"{counted(failed.total(), 'job')} failed in the last 24 hours",
        ", ".join(f"{jobs:,} {job_type}" for job_type, jobs in failed.most_common(4))
        + (", and others" if len(failed) > 4 else ""),
        link("/jobs", status="failed", type=None if others else worst),
    )


def of_workers(workers: Sequence[WorkerInfo], now: datetime) -> Iterator[Concern]:
    if not workers:
        why = "Start one with APP_ROLE=worker, WEB_API_BASE and WORKER_TOKEN"
        yield Concern("warn", "No worker has connected yet", why, "/workers")
    elif not any(worker.online for worker in workers):
        last = max(workers, key=lambda worker: worker.seen_at)
        why = f"{last.name} was last seen {ago(last.seen_at, now)}"
        yield Concern("bad", "No worker is online", why, "/workers")
        return
    for worker in workers:
        if not worker.online:
            if now - worker.seen_at < _MISSED_FOR:
                why = f"Last seen {ago(worker.seen_at, now)}"
                yield Concern("note", f"{worker.name} is offline", why, "/workers")
            continue
        if worker.not_claiming:
            why = f"While {worker.not_claiming}"
            yield Concern("bad", f"{worker.name} takes no jobs", why, "/workers")
        if worker.drift:
            what = f"{worker.name} defines {counted(len(worker.drift), 'type')} unlike the web"
            why = f"Give both the same definition of {', '.join(worker.drift)}"
            yield Concern("warn", what, why, "/workers")


def of_pauses(paused: Iterable[Pause]) -> Iterator[Concern]:
    for pause in paused:
        scope = "type" if pause.type else "queue" if pause.queue else "group"
        what = f"The {scope} {getattr(pause, scope)} is paused"
        yield Concern("note", what, "Its jobs are kept, and do not start", "/queues")


def worst_first(*concerns: Iterable[Concern]) -> list[Concern]:
    every = [concern for some in concerns for concern in some]
    return sorted(every, key=lambda concern: ("bad", "warn", "note").index(concern.level))
