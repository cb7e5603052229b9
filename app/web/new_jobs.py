"""Checking a posted job, and filling in its defaults."""

from msgspec import Raw, Struct

from app.errors import did_you_mean
from app.jobs.payload_fields import BadPayload
from app.jobs.registry import Registry
from app.limits import MIB, Limits, OverLimit
from app.protocol import NULL
from app.queue.enqueue import JobRow
from app.web.http import ApiError, Shape, invalid
from app.web.job_files import WithFiles, check_roles
from app.wire import DEFAULT_PRIORITY, DEFAULT_QUEUE, NewJob


class PostedJob(NewJob, gc=False):
    """Its JSON stays text, so that it comes back as it went in."""

    payload: Raw = Raw(b"{}")
    meta: Raw = NULL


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


def check_job(job: PostedJob, registry: Registry, limits: Limits) -> JobRow:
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
    if job_type.fields.has_checks:
        try:
            job_type.fields.read(job.payload)
        except BadPayload as error:
            raise invalid(str(error)) from None
    if job_type.options.inputs or job.save_to:
        check_roles(job, job_type.options)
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
        str(job.payload, "utf-8"),
    )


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
        if job.files or job.save_to
    ]


def _check_count(jobs: int, limits: Limits) -> None:
    if jobs > limits.batch_jobs:
        raise ApiError(
            413,
            "too_large",
            f"jobs has {jobs:,} entries, over the limit of {limits.batch_jobs:,}; "
            "split the batch, or raise MAX_BATCH_JOBS on the web",
        )
