"""Keeps a producer whose token is limited within its types and queues. To it the rest is absent."""

import itertools
from collections.abc import Awaitable, Callable, Collection, Sequence
from uuid import UUID

from app.queue import jobs, tokens
from app.queue.database import Database
from app.queue.enqueue import JobRow
from app.web.bearers import Bearer
from app.web.control import no_such_job
from app.web.http import ApiError, invalid
from app.web.job_files import WithFiles, file_id_of, named_files, not_found
from app.wire import DEFAULT_QUEUE, DELIVERY_PREFIX, Job, JobSummary


async def check_new(
    db: Database, bearer: Bearer, rows: Sequence[JobRow], with_files: Sequence[WithFiles]
) -> None:
    for row in rows:
        queue = row.queue
        _check_lane(bearer, row.type, queue)
        for step in (row.link and row.link.steps) or ():
            _check_lane(bearer, step.type, queue := step.queue or queue)
    named = {
        file_id: (f"{one.where}files.{role}", given)
        for one in named_files(with_files)
        for role, given in one.files.items()
        if isinstance(given, str) and (file_id := file_id_of(given))
    }
    for file_id in await hidden_files(db, bearer, named.keys()):
        field, given = named[file_id]
        raise invalid(f"{field} {not_found(given)}")
    keys = [(row.type, row.key) for row in rows if row.key]
    if bearer.queues and keys and await tokens.any_key_outside(db, keys, bearer.queues):
        message = "key is taken by a job in a queue that this token cannot see; use another key"
        raise ApiError(409, "key_taken", message)


def _check_lane(bearer: Bearer, job_type: str, queue: str) -> None:
    if not bearer.allows(job_type, queue):
        raise bearer.out_of_limits(f'the type "{job_type}" in the queue "{queue}" is not allowed')


async def check_job(db: Database, bearer: Bearer, job_id: int, *, to_change: bool = False) -> None:
    """A change to a chain's job is made to the step that the chain has come to."""
    if not bearer.is_limited:
        return
    if not await _visible(db, bearer, [job_id]):
        raise no_such_job()
    step = await jobs.latest_step(db, job_id) if to_change else None
    if step and not await _visible(db, bearer, [step["id"]]):
        raise bearer.out_of_limits(f"job {job_id} has gone on to a step that is not allowed")


async def hide_children(db: Database, bearer: Bearer, job: Job) -> None:
    """It may learn how the delivery of its own job went."""
    if bearer.is_limited and job.children:
        seen = await _visible(db, bearer, [child.id for child in job.children])
        job.children = [
            one for one in job.children if one.id in seen or one.type.startswith(DELIVERY_PREFIX)
        ]


async def newest(
    bearer: Bearer,
    job_type: str | None,
    queue: str | None,
    look: Callable[[str | None, str | None], Awaitable[list[JobSummary]]],
) -> list[JobSummary]:
    """Looks in each of the token's lanes that the filters leave. Deliveries are still to hide."""
    lanes = itertools.product(_among(bearer.types, job_type), _among(bearer.queues, queue))
    found = [job for lane in lanes for job in await look(*lane)]
    return sorted(found, key=lambda job: job.id, reverse=True)


def _among(allowed: frozenset[str] | None, asked: str | None) -> Collection[str | None]:
    if allowed is None:
        return [asked]
    return allowed if asked is None else allowed & {asked}


def check_pause(bearer: Bearer, scope: str, name: str) -> None:
    if not may_pause(bearer, scope, name):
        raise bearer.out_of_limits(f'the {scope} "{name}" may have jobs of others')


def may_pause(bearer: Bearer, scope: str, name: str) -> bool:
    """Only if every job that the pause can hold is within the limits."""
    if scope == "type" and bearer.types and not bearer.queues:
        return name in bearer.types
    if scope == "queue" and bearer.queues and not bearer.types:
        return name in bearer.queues and name != DEFAULT_QUEUE  # It has everyone's deliveries.
    return not bearer.is_limited


async def hidden_files(db: Database, bearer: Bearer, file_ids: Collection[UUID]) -> set[UUID]:
    """An upload that no job has yet is open to whoever knows its random id."""
    if not (bearer.is_limited and file_ids):
        return set()
    lanes = await tokens.lanes_of_files(db, list(file_ids))
    return {one for one, uses in lanes.items() if not any(bearer.allows(*lane) for lane in uses)}


async def _visible(db: Database, bearer: Bearer, job_ids: list[int]) -> set[int]:
    lanes = await tokens.lanes_of_jobs(db, job_ids)
    return {job_id for job_id, lane in lanes.items() if bearer.allows(*lane)}
