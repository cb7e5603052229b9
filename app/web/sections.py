"""What the job files' hooks, schedules and alerts refer to, checked as the web starts."""

import re

from msgspec import json

from app.errors import StartupError
from app.jobs.registry import Registry
from app.jobs.sections import Hook, MakesJobs
from app.limits import Limits, OverLimit
from app.queue.enqueue import JobRow
from app.web.http import ApiError, Shape
from app.web.job_files import WithFiles, named_files
from app.web.messages import check_destination
from app.web.new_jobs import PostedJob, check_job


def job_of_hook(name: str, hook: Hook, registry: Registry, limits: Limits) -> JobRow | None:
    """Without its payload. None for a hook that forwards."""
    if hook.job:
        return _job_of(f"[hooks.{name}]", name, hook, hook.job, None, registry, limits)
    _check_destination(f"[hooks.{name}]: forward", hook.forward or "", registry)
    return None


def jobs_of_schedules(registry: Registry, limits: Limits) -> dict[str, JobRow]:
    return {
        name: _job_of(f"[schedules.{name}]", name, one, one.job, one.payload, registry, limits)
        for name, one in registry.schedules.items()
    }


def check_alerts(registry: Registry) -> None:
    if registry.alerts:
        _check_destination("[alerts]: to", registry.alerts.to, registry)


def _check_destination(where: str, name: str, registry: Registry) -> None:
    try:
        check_destination(where, name, registry)
    except ApiError as error:
        raise StartupError(str(error)) from None


def _job_of(
    where: str,
    name: str,
    section: MakesJobs,
    job_type: str,
    payload: object,
    registry: Registry,
    limits: Limits,
) -> JobRow:
    fields = {field: getattr(section, field) for field in MakesJobs.__struct_fields__}
    fields |= {"type": job_type, "name": name, "payload": payload}
    if job_type in registry and registry[job_type].options.inputs:
        raise StartupError(
            f"{where}: {job_type} needs a file; name a web-side job, and have that queue it"
        )
    try:
        job = Shape(PostedJob).of_json(json.encode(fields).decode())
        row = check_job(job, registry, limits, payload_is_known=payload is not None)
    except (ApiError, OverLimit) as error:
        raise StartupError(f"{where}: {re.sub('^type ', 'job ', str(error))}") from None
    for named in named_files([WithFiles("", job, row)]):
        raise StartupError(
            f"{where}: {named.where[:-1]} may only name files of the step before; to name others, "
            "queue the chain from a web-side job"
        )
    return row
