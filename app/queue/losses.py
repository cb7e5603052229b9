"""Attempts that end with no outcome: taking their jobs away, and giving them back."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import asyncpg

from app.protocol import EXCLUSIVE_MARGIN_S, AttemptId, StartAnswer
from app.queue.database import Database


def _columns(attempts: Collection[AttemptId]) -> tuple[list[int], list[int]]:
    return [job_id for job_id, _ in attempts], [token for _, token in attempts]


async def begin(db: Database, attempt: AttemptId, *, alone: bool, once: bool) -> StartAnswer:
    """Notes what a loss of the attempt would mean from now on."""
    query = "SELECT * FROM towline.begin_attempt($1, $2, $3, $4)"
    margin_s = EXCLUSIVE_MARGIN_S if once else None
    row = await db.functions.fetchrow(query, *attempt, alone, margin_s)
    return StartAnswer(*row) if row else StartAnswer(held=False)


async def stale(db: Database, lease_s: float, limit: int) -> list[asyncpg.Record]:
    """Attempts whose worker has left or been silent, or that are past their deadline.

    `overdue` is for the last kind, where that is a plain failure.
    """
    return await db.queries.fetch(
        """
        SELECT r.job_id, r.token, r.worker,
               r.deadline IS NOT NULL AND r.exclusive_until IS NULL AS overdue
        FROM towline.running r LEFT JOIN towline.workers w USING (instance)
        WHERE w.stopped AND r.deadline IS NULL OR now() > greatest(r.exclusive_until, coalesce(
            r.deadline, greatest(r.started_at, w.heartbeat_at) + make_interval(secs => $1)))
        LIMIT $2
        """,
        lease_s,
        limit,
    )


class Released(NamedTuple):
    missed: list[AttemptId]
    ready_types: list[str]
    instances: list[int]  # The workers that have lost jobs.


async def release(
    db: Database,
    how: Literal["lost", "interrupted"],
    reasons: Mapping[AttemptId, str | None],
    disk_pause_s: float = 0,
) -> Released:
    attempts = sorted(reasons)
    row = await db.functions.fetchrow(
        "SELECT * FROM towline.release($1, $2, $3, $4, $5)",
        *_columns(attempts),
        how,
        [reasons[attempt] for attempt in attempts],
        disk_pause_s,
    )
    assert row
    missed = [attempts[i - 1] for i in row["missed"] or ()]
    return Released(missed, row["ready_types"] or [], row["instances"] or [])


async def give_back(
    db: Database,
    attempts: Collection[AttemptId],
    holder: int | None = None,
    next_claim: int | None = None,
) -> set[AttemptId]:
    """Those of the attempts that hold their jobs afterwards."""
    ordered = sorted(attempts)
    query = "SELECT towline.give_back($1, $2, $3, $4)"
    held = await db.functions.fetchval(query, *_columns(ordered), holder, next_claim)
    return {ordered[i - 1] for i in held}


async def hold_lost_jobs(db: Database, hold_s: float) -> None:
    await db.functions.execute("SELECT towline.hold_lost_jobs($1)", hold_s)


async def confirm_stops(
    db: Database, attempts: Collection[AttemptId], instances: Collection[int] = ()
) -> bool:
    """Whether anything may have been waiting for one of them."""
    query = "SELECT towline.confirm_stops($1, $2, $3)"
    return bool(await db.functions.fetchval(query, *_columns(attempts), instances))
