"""Checking a posted job, and filling in its defaults."""

from typing import Annotated

from msgspec import Raw, Struct

from app.errors import did_you_mean
from app.jobs.payload_fields import BadPayload
from app.jobs.registry import Registry
from app.limits import MIB, Limits, OverLimit
from app.protocol import NULL
from app.queue.enqueue import JobRow, Link, StepRow
from app.web.chains import PostedStep, check_step, files_offered
from app.web.http import ApiError, Shape, invalid
from app.web.job_files import WithFiles, check_roles
from app.web.messages import check_destination
from app.wire import DEFAULT_PRIORITY, DEFAULT_QUEUE, STEPS, NewJob


class PostedJob(NewJob, gc=False):
    """Its JSON stays text, so that it comes back as it went in."""

    payload: Raw = Raw(b"{}")
    meta: Raw = NULL
    then: Annotated[list[PostedStep], STEPS] | None = None  # type: ignore[assignment]

    @property
    def may_name_files(self) -> bool:
        return bool(self.files or self.save_to or self.then)


class PostedBatch(Struct, forbid_unknown_fields=True):
    jobs: list[PostedJob]


class _Unread(Struct, gc=False):
    pass


class _CountedBatch(Struct):
    jobs: list[_Unread] = []


_BATCH, _COUNTED_BATCH = Shape(PostedBatch), Shape(_CountedBatch)


def unknown_type(field: str, name: str, registry: Registry) -> ApiError:
    if name in registry:
        return ApiError(
            422, "unknown_type", f'{field} "{name}" is internal to Towline; use your own'
        )
    fix = did_you_mean(name, [one.name for one in registry.values() if not one.internal])
    message = f'{field} "{name}" is not in the web\'s APP_JOBS; {fix}'
    return ApiError(422, "unknown_type", message)


def check_job(
    job: PostedJob, registry: Registry, limits: Limits, *, payload_is_known: bool = True
) -> JobRow:
    """An error's text starts with the name of the field. Files are looked up afterwards."""
    job_type = registry.get(job.type)
    if job_type is None or job_type.internal:
        raise unknown_type("type", job.type, registry)
    limits.check(job.payload, "payload")
    meta = None
    if job.meta is not NULL:
        limits.check(job.meta, "meta")
        meta = str(job.meta, "utf-8")
    if job.run_at:
        if job.delay:
            raise invalid("delay cannot be given with run_at; give one of them")
        if not 1970 <= job.run_at.year < 9999:
            raise invalid("run_at must be between the years 1970 and 9998")
    if job_type.fields.has_checks and payload_is_known:
        try:
            job_type.fields.read(job.payload)
        except BadPayload as error:
            raise invalid(str(error)) from None
    if job_type.options.inputs or job.save_to:
        check_roles(job, job_type)
    return JobRow(
        job.type,
        job.queue or DEFAULT_QUEUE,
        DEFAULT_PRIORITY if job.priority is None else job.priority,
        job.max_attempts or job_type.options.max_attempts,
        job.timeout or job_type.options.timeout,
        job.group,
        job.key,
        meta,
        job.delay,
        job.run_at,
        None,
        job.name,
        _link(job, registry, limits) if job.notify or job.then else None,
        str(job.payload, "utf-8"),
    )


def _link(job: PostedJob, registry: Registry, limits: Limits) -> Link:
    if job.notify:
        check_destination("notify", job.notify, registry)
    steps: list[StepRow] = []
    offered = files_offered(registry[job.type], job.files or ())
    for step in job.then or ():
        try:
            job_type = registry.get(step.type)
            if job_type is None or job_type.internal:
                raise unknown_type("type", step.type, registry)
            limits.check(step.payload, "payload")
            row = check_step(step, job_type, offered)
        except (ApiError, OverLimit) as error:
            error.args = (f"then[{len(steps)}].{error}",)
            raise
        steps.append(row)
        inputs = {*row.takes, *(step.files or ())}
        if row.takes_outputs and offered is None:  # What it will be given is not known either.
            continue
        offered = files_offered(
            job_type, inputs | (offered or set()) if row.takes_outputs else inputs
        )
    return Link(job.notify, steps or None)


def check_batch(
    text: str, registry: Registry, limits: Limits
) -> tuple[list[JobRow], list[WithFiles]]:
    if len(text) > MIB:  # Millions of tiny jobs would take much memory to decode.
        _check_count(len(_COUNTED_BATCH.of_json(text).jobs), limits)
    batch = _BATCH.of_json(text)
    _check_count(len(batch.jobs), limits)
    rows: list[JobRow] = []
    try:
        for job in batch.jobs:
            rows.append(check_job(job, registry, limits))
    except (ApiError, OverLimit) as error:
        error.args = (f"jobs[{len(rows)}].{error}",)
        raise
    return rows, [
        WithFiles(f"jobs[{index}].", job, rows[index])
        for index, job in enumerate(batch.jobs)
        if job.may_name_files
    ]


def _check_count(jobs: int, limits: Limits) -> None:
    if jobs > limits.batch_jobs:
        raise ApiError(
            413,
            "too_large",
            f"jobs has {jobs:,} entries, over the limit of {limits.batch_jobs:,}; "
            "split the batch, or raise MAX_BATCH_JOBS on the web",
        )
