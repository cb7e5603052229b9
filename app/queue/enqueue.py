"""Storing new jobs."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import astuple

from app.protocol import ClaimedJob
from app.queue.attempts import Claim
from app.queue.database import Database


class JobRow(Struct, gc=False):
    """A checked job with its defaults filled in. In the order of towline.enqueue's arguments."""

    type: str
    queue: str
    group: str | None
    priority: int
    max_attempts: int
    timeout_s: float
    delay_s: float | None
    run_at: datetime | None
    key: str | None
    meta: str | None
    payload: str


class Stored(NamedTuple):
    ids: list[int]
    duplicates: list[int]  # Positions, from 0, of the jobs whose key was taken.
    handed_over: ClaimedJob | None
    any_delayed: bool


async def enqueue(db: Database, jobs: Sequence[JobRow], claim: Claim | None = None) -> Stored:
    """One commit. A claim may come only with one job that is due now, and that it could take."""
    columns = list(zip(*map(astuple, jobs), strict=True))
    optional = [column if any(column) else None for column in columns[6:10]]
    row = await db.functions.fetchrow(
        "SELECT * FROM towline.enqueue("
        "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)",
        *columns[:6],
        *optional,
        columns[10],
        *(claim.holder if claim else [None] * 5),
    )
    assert row
    ids, duplicates, handed_over = row
    claimed = None
    if claim and handed_over:
        job = jobs[0]
        claimed = ClaimedJob(
            ids[0], claim.token, job.type, 1, job.timeout_s, job.queue, job.group, Raw(job.payload)
        )
    return Stored(ids, [i - 1 for i in duplicates or ()], claimed, any(optional[:2]))
