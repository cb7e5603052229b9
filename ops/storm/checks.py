"""The promises, checked against the producer's records and the handlers' journal."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from app.wire import ENDED, Job, JobSummary, PastAttempt
from storm.journal import Run
from storm.orders import Order

PLANNED = "planned in run "
UNKNOWN = "outcome unknown"


class Violation(NamedTuple):
    rule: str
    evidence: str


def check_listing(orders: list[Order], listed: list[JobSummary]) -> Iterator[Violation]:
    for key, jobs in Counter(job.key for job in listed).items():
        if jobs > 1:
            yield Violation("one job for a key", f"{key} has {jobs} jobs")
    acknowledged = {(job_id, order.key) for order in orders for job_id in order.ids}
    for job_id, key in acknowledged ^ {(job.id, job.key) for job in listed}:
        where = "acknowledged, not listed" if (job_id, key) in acknowledged else "only listed"
        yield Violation("accepted means kept", f"job {job_id} ({key}) is {where}")


def check_order(order: Order, runs: list[Run]) -> Iterator[Violation]:
    """`runs` are its job's, in the order in which they began."""
    for rule, problem in _problems(order, runs):
        facts = f"{order}\n    {runs}"
        yield Violation(rule, f"job {sorted(order.ids)} ({order.type}): {problem}\n    {facts}")


def _problems(order: Order, runs: list[Run]) -> Iterator[tuple[str, str]]:
    if len(order.ids) > 1:
        yield "one job for a key", "its key was acknowledged with several ids"
    if order.type == "chaos.once":
        for earlier, later in itertools.combinations(runs, 2):
            if earlier.last_line > later.first_line:
                yield "no overlap", f"run {earlier.id} was alive after {later.id} began"
        if len(runs) > 1 + order.retries_sent:
            yield "no rerun", f"it ran {len(runs)} times"
    job = order.final
    if job is None or order.seen is None or job.status not in ENDED:
        yield "every job ends", f"it is {job.status if job else 'not to be found'}"
        return
    if _outcome(order.seen) != _outcome(job) and not _may_change(order, order.seen, job):
        yield "one outcome", f"it was {_outcome(order.seen)}, and is {_outcome(job)}"
    for end in filter(None, (order.retried, job)):
        if not _is_explained(order, end):
            yield "faults fail no job", f"{end.status} at attempt {end.attempts}: {end.error}"
    if len(runs) > len(job.history):
        yield "every run is on record", f"{len(runs)} runs, {len(job.history)} in its history"
    for problem in _not_its_own(order, job, {run.id: run for run in runs}):
        yield "the attempt's own outcome", problem


def _outcome(job: Job) -> tuple[object, ...]:
    return job.status, job.result, job.error, job.files, job.worker, job.finished_at


def _may_change(order: Order, seen: Job, job: Job) -> bool:
    late_result = (seen.error or "").startswith(UNKNOWN) and job.status == "done"
    return late_result or (seen.status != "done" and order.retries_sent > 1)


def _is_explained(order: Order, job: Job) -> bool:
    """A fault spends no attempt, so the order alone says how its job ends, with two exceptions."""
    failures, error = order.payload.get("failures", 0), job.error or ""
    if job.status == "done":
        return job.attempts == failures + 1
    if job.status == "cancelled":
        return order.cancel_after_s is not None
    if error.startswith("worker lost"):
        return sum(past.outcome == "lost" for past in job.history) >= 2 + 5
    if error.startswith(UNKNOWN):
        cut_short = any(past.outcome in ("lost", "interrupted") for past in job.history[-1:])
        return order.type == "chaos.once" and cut_short
    return PLANNED in error and job.attempts == failures == job.max_attempts


def _not_its_own(order: Order, job: Job, runs: dict[str, Run]) -> Iterator[str]:
    done = [past for past in job.history if past.outcome == "done"]
    if len(done) != (job.status == "done"):
        yield f"it is {job.status}, and its history has {len(done)} done attempts"
    elif done:
        if not isinstance(job.result, dict) or job.result.get("key") != order.key:
            yield f"its result is {job.result}"
        elif not _made_by(runs.get(job.result["run"]), done[0]):
            yield f"its result is from {runs.get(job.result['run'])}, not from {done[0]}"
        if order.source_bytes and not order.output_is_right:
            yield "its output file is not the one that goes with its result"
    for past in job.history:
        _, planned, run_id = (past.error or "").partition(PLANNED)
        if planned and not _made_by(runs.get(run_id), past):
            yield f"an error is from {runs.get(run_id)}, not from {past}"


def _made_by(run: Run | None, attempt: PastAttempt) -> bool:
    """A loss leaves the number as it was, so only the time tells one worker's two tries apart."""
    return (
        run is not None
        and run.ended
        and (run.worker, run.attempt) == (attempt.worker, attempt.attempt)
        and attempt.started_at.timestamp() <= run.began_at <= attempt.finished_at.timestamp()
    )
