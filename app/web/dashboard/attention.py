"""What needs a person, worst first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from app.spans import duration
from app.web.dashboard.backlog import Backlog
from app.web.dashboard.rendering import ago, counted, link
from app.web.waiting import Why
from app.wire import DELIVERY_PREFIX, Alert, JobSummary, Pause, WorkerInfo

LONG_WAIT = timedelta(minutes=5)
MOST_FAILURES = 2000  # Counting them all could take seconds.
_SECOND = timedelta(seconds=1)
_MISSED_FOR = timedelta(days=1)


class Concern(NamedTuple):
    level: Literal["bad", "warn", "note"]
    what: str
    why: str
    href: str


def of_maintenance(down_since: datetime | None, now: datetime) -> Iterator[Concern]:
    if down_since:
        so_far = duration(max((now - down_since) // _SECOND, 1))
        why = f"For {so_far}; jobs wait until you run towline up"
        yield Concern("bad", "Towline is down for maintenance", why, "/jobs?status=queued")


def of_alerts(alerts: Iterable[Alert], now: datetime) -> Iterator[Concern]:
    pages = {"worker_offline": "/workers", "failures": "/jobs?status=failed"}
    for alert in alerts:
        href = pages.get(alert.name.partition(":")[0], "/queues")
        yield Concern("bad", alert.text, f"An alert, raised {ago(alert.since, now)}", href)


def of_waits(backlog: Backlog, reasons: Mapping[int, Why], now: datetime) -> Iterator[Concern]:
    queued = {(c.type, c.queue): c.jobs for c in backlog.census.counts if c.status == "queued"}
    for front in backlog.fronts:
        if not (why := reasons.get(front.job_id)) or why.kind == "paused":
            continue
        unserved, waited = why.kind == "unserved", now - front.since
        if unserved or waited > LONG_WAIT:
            jobs = counted(queued[front.type, front.queue], f"{front.type} job")
            yield Concern(
                "bad" if unserved else "warn",
                f"{jobs} queued, the oldest for {duration(max(waited // _SECOND, 1))}",
                f"Waiting: {why.words}",
                link("/jobs", status="queued", type=front.type, queue=front.queue),
            )


def of_failures(failed: Counter[str]) -> Iterator[Concern]:
    if failed:
        jobs = "At least " * (failed.total() >= MOST_FAILURES) + counted(failed.total(), "job")
        yield Concern(
            "bad",
            f"{jobs} failed in the last 24 hours",
            ", ".join(f"{jobs:,} {job_type}" for job_type, jobs in failed.most_common(4))
            + (", and others" if len(failed) > 4 else ""),
            link("/jobs", status="failed", type=min(failed) if len(failed) == 1 else None),
        )


def of_deliveries(
    backlog: Backlog, retrying: Iterable[JobSummary], answers: Mapping[int, str]
) -> Iterator[Concern]:
    """They are retried for days before they fail."""
    queued = backlog.by_type("queued")
    for job in retrying:
        what = f"Deliveries to {job.type.removeprefix(DELIVERY_PREFIX)} are being retried"
        why = f"{queued[job.type]:,} queued; {answers.get(job.id, 'no answer')}"
        yield Concern("warn", what, why, link("/jobs", status="queued", type=job.type))


def of_workers(
    workers: Sequence[WorkerInfo], alerts: Iterable[Alert], now: datetime
) -> Iterator[Concern]:
    told_of = {alert.name.partition(":")[2] for alert in alerts}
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
            if now - worker.seen_at < _MISSED_FOR and worker.name not in told_of:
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
