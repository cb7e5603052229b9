"""Keeps a producer whose token is limited within its types and queues. To it the rest is absent."""

from collections.abc import Collection
from uuid import UUID

from app.queue import tokens
from app.queue.database import Database
from app.web.bearers import Bearer
from app.web.http import ApiError


def check_new(bearer: Bearer, where: str, job_type: str, queue: str) -> None:
    if not bearer.allows(job_type, queue):
        raise bearer.out_of_limits(
            f'{where}type "{job_type}" in the queue "{queue}" is not allowed'
        )


def check_pause(bearer: Bearer, scope: str, name: str) -> None:
    if not may_pause(bearer, scope, name):
        raise bearer.out_of_limits(f'the {scope} "{name}" may have jobs of others')


def may_pause(bearer: Bearer, scope: str, name: str) -> bool:
    """Only if every job that the pause can hold is within the limits."""
    if scope == "type" and bearer.queues is None:
        return bearer.types is None or name in bearer.types
    if scope == "queue" and bearer.types is None:
        return bearer.queues is None or name in bearer.queues
    return not bearer.is_limited


async def sees_jobs(db: Database, bearer: Bearer, job_ids: Collection[int]) -> bool:
    return await tokens.jobs_within(db, job_ids, bearer.types, bearer.queues) == set(job_ids)


async def check_repeats(db: Database, bearer: Bearer, job_ids: Collection[int]) -> None:
    """A key belongs to its type, whatever the queue."""
    if bearer.queues is not None and not await sees_jobs(db, bearer, job_ids):
        message = "key is taken by a job in a queue that this token cannot see; use another key"
        raise ApiError(409, "key_taken", message)


async def hidden_files(db: Database, bearer: Bearer, file_ids: Collection[UUID]) -> set[UUID]:
    """An upload that no job has yet is open to whoever knows its random id."""
    if not (bearer.is_limited and file_ids):
        return set()
    return await tokens.files_outside(db, file_ids, bearer.types, bearer.queues)
