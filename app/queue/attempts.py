"""Attempts: starting them by a claim, and ending them."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import asyncpg
import msgspec
from msgspec import Raw

from app.limits import MAX_PROGRESS_CHARACTERS, excerpt
from app.protocol import AttemptId, ClaimedJob
from app.queue.database import Connection, Database
from app.wire import MAX_PRIORITY, JobFiles, Progress

decode_files = msgspec.json.Decoder(JobFiles).decode


def new_token() -> int:
    return secrets.randbits(63)


# A worker that has lost jobs must say what it still holds before it may take any lost one.
MustDeclare = asyncpg.ObjectNotInPrerequisiteStateError


@dataclass(slots=True)
class Claim:
    worker: str
    instance: int
    number: int
    costs: dict[str, float]
    queues: list[str] | None
    budget: float
    max_jobs: int
    grace_s: float | None = None  # Given, its jobs are held for their timeout plus this.
    token: int = field(default_factory=new_token)
    hub_rules: tuple[bool, int | None] | None = None  # towline.hub_claim's, where any apply.

    @property
    def holder(self) -> tuple[int, int, int, str, float | None]:
        """The last arguments of the SQL functions that start attempts."""
        return self.token, self.instance, self.number, self.worker, self.grace_s


class Turns:
    """For each priority, the seat of the group that was served last."""

    def __init__(self) -> None:
        self.last_seats: list[int | None] = []

    def served(self, priority: int, seat: int) -> None:
        assert priority <= MAX_PRIORITY
        self.last_seats += [None] * (priority + 1 - len(self.last_seats))
        self.last_seats[priority] = seat


_ARGUMENTS = "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12"
_CLAIM = f"SELECT * FROM towline.claim({_ARGUMENTS})"
_HUB_CLAIM = f"SELECT * FROM towline.hub_claim({_ARGUMENTS}, $13, $14)"


async def claim(
    db: Database, claim: Claim, turns: Turns, max_bytes: int, transaction: Connection | None = None
) -> list[ClaimedJob]:
    rows = await (transaction or db.functions).fetch(
        _HUB_CLAIM if claim.hub_rules else _CLAIM,
        list(claim.costs),
        list(claim.costs.values()),
        claim.queues,
        claim.budget,
        claim.max_jobs,
        max_bytes,
        turns.last_seats,
        *claim.holder,
        *(claim.hub_rules or ()),
    )
    for priority, seat in dict(map(itemgetter(9, 10), rows)).items():
        turns.served(priority, seat)
    token = claim.token
    return [
        ClaimedJob(
            job_id,
            token,
            type_,
            attempt,
            timeout_s,
            queue,
            group,
            Raw(payload),
            None if files is None else decode_files(files),
            alone or False,
        )
        for job_id, type_, attempt, timeout_s, queue, group, payload, files, alone, _, _ in rows
    ]


# Job id, token, outcome, result, error, and the wait before the job's next attempt, if it has one.
Ending = tuple[int, int, str, str | None, str | None, float | None]


class Ended(NamedTuple):
    missed: list[Ending]  # These attempts no longer held their jobs, and changed nothing.
    ready_types: list[str]


async def end_attempts(
    db: Database, endings: Sequence[Ending], transaction: Connection | None = None
) -> Ended:
    # The function wants each job once, and in order, which also keeps two calls from deadlocking.
    if len({ending[0] for ending in endings}) < len(endings):
        endings, stale = await _one_for_each_job(db, endings)
    else:
        stale = []
    batch = sorted(endings, key=itemgetter(0))
    ids, tokens, outcomes, results, errors, delays = zip(*batch, strict=True)
    row = await (transaction or db.functions).fetchrow(
        "SELECT * FROM towline.end_attempts($1, $2, $3, $4, $5, $6)",
        ids,
        tokens,
        outcomes if outcomes.count("done") < len(outcomes) else None,
        results if any(results) else None,
        errors if any(errors) else None,
        delays if delays.count(None) < len(delays) else None,
    )
    assert row
    return Ended(stale + [batch[i - 1] for i in row["missed"] or ()], row["ready_types"] or [])


async def _one_for_each_job(
    db: Database, endings: Sequence[Ending]
) -> tuple[list[Ending], list[Ending]]:
    """Sets aside all but one ending of each job, keeping the one that still holds it."""
    rows = await db.queries.fetch(
        "SELECT job_id, token FROM towline.running WHERE job_id = ANY ($1)",
        [ending[0] for ending in endings],
    )
    live = {(job_id, token) for job_id, token in rows}
    kept: dict[int, Ending] = {}
    for ending in sorted(endings, key=lambda ending: ending[:2] not in live):
        kept.setdefault(ending[0], ending)
    return list(kept.values()), [ending for ending in endings if ending is not kept[ending[0]]]


class Held(NamedTuple):
    type: str
    files: JobFiles


async def held(db: Database, attempt: AttemptId) -> Held | None:
    """The attempt's job, if the attempt still holds it."""
    row = await db.queries.fetchrow(
        """
        SELECT type, files FROM towline.running JOIN towline.jobs ON id = job_id
        WHERE job_id = $1 AND token = $2
        """,
        *attempt,
    )
    return None if row is None else Held(row["type"], decode_files(row["files"] or "{}"))


async def lock(transaction: Connection, attempt: AttemptId) -> bool:
    """Keeps anyone else from ending the attempt. False if it has already lost its job."""
    query = "SELECT true FROM towline.running WHERE job_id = $1 AND token = $2 FOR UPDATE"
    return bool(await transaction.fetchval(query, *attempt))


async def record_progress(db: Database, updates: Mapping[AttemptId, Progress]) -> None:
    for progress in updates.values():
        progress.message = progress.message and excerpt(progress.message, MAX_PROGRESS_CHARACTERS)
    await db.queries.execute(
        """
        UPDATE towline.running r SET progress = free.progress FROM (
            SELECT job_id, u.progress
            FROM unnest($1::bigint[], $2::bigint[], $3::text[]) u (job_id, token, progress)
            JOIN towline.running USING (job_id, token) FOR UPDATE OF running SKIP LOCKED) free
        WHERE r.job_id = free.job_id
        """,
        [job_id for job_id, _ in updates],
        [token for _, token in updates],
        [msgspec.json.encode(progress).decode() for progress in updates.values()],
    )


async def attempt_counts(db: Database, job_ids: Collection[int]) -> dict[int, asyncpg.Record]:
    rows = await db.functions.fetch("SELECT * FROM towline.attempt_counts($1)", job_ids)
    return {row["id"]: row for row in rows}


async def recorded_outcomes(db: Database, attempts: Collection[AttemptId]) -> dict[AttemptId, str]:
    """How those of these attempts that are on record ended."""
    rows = await db.queries.fetch(
        """
        SELECT job_id, token, status::text FROM towline.finished WHERE job_id = ANY ($1)
        UNION ALL
        SELECT job_id, token, outcome::text FROM towline.past_attempts WHERE job_id = ANY ($1)
        """,
        [job_id for job_id, _ in attempts],
    )
    return {(job_id, token): outcome for job_id, token, outcome in rows}


async def attempts_of_worker(db: Database, instance: int) -> dict[AttemptId, tuple[int, bool]]:
    """Each attempt that a worker is down for: its claim's number, and if it is known to have it."""
    rows = await db.queries.fetch(
        """
        SELECT job_id, token, claim_number, came_back IS TRUE OR exclusive_until IS NOT NULL
        FROM towline.running WHERE instance = $1
        """,
        instance,
    )
    return {(job_id, token): (number, had) for job_id, token, number, had in rows}
