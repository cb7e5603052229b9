"""Maintenance mode, and the trial jobs that run in spite of it."""

import dataclasses
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from app.protocol import ClaimedJob
from app.queue import attempts
from app.queue.attempts import Claim, Turns
from app.queue.database import Database

_TRIAL_QUEUE = "\x01trial"  # No producer can name it.


class Down(NamedTuple):
    since: datetime
    secret_sha256: bytes | None


async def read(db: Database) -> Down | None:
    """Posts may wait for this, so it takes the pool that nothing else can fill."""
    row = await db.inserts.fetchrow("SELECT since, secret_sha256 FROM towline.maintenance")
    return None if row is None else Down(*row)


async def put_down(db: Database, secret_sha256: bytes | None) -> None:
    """Once more, it stops earlier trials too, and keeps the secret unless given another."""
    await db.queries.execute(
        """
        WITH stopped AS (DELETE FROM towline.trials)
        INSERT INTO towline.maintenance AS m (secret_sha256) VALUES ($1)
        ON CONFLICT (is_down) DO UPDATE SET secret_sha256 = coalesce($1, m.secret_sha256)
        """,
        secret_sha256,
    )


async def bring_up(db: Database) -> None:
    await db.queries.execute(
        "WITH over AS (DELETE FROM towline.trials) DELETE FROM towline.maintenance"
    )


async def running(db: Database) -> int:
    return int(await db.queries.fetchval("SELECT count(*) FROM towline.running"))


async def mark_trials(db: Database, job_ids: Collection[int]) -> None:
    """A repeated key may name a job from before the maintenance. That one stays where it is."""
    await db.queries.execute(
        """
        INSERT INTO towline.trials SELECT id FROM towline.jobs, towline.maintenance
        WHERE id = ANY ($1) AND created_at >= since ON CONFLICT DO NOTHING
        """,
        job_ids,
    )


async def trials_among(db: Database, job_ids: Collection[int]) -> set[int]:
    query = "SELECT job_id FROM towline.trials WHERE job_id = ANY ($1)"
    return {row[0] for row in await db.queries.fetch(query, job_ids)}


async def claim_trials(
    db: Database, claim: Claim, turns: Turns, max_bytes: int
) -> list[ClaimedJob]:
    """The ordinary claim, with all its rules, on a queue that exists only in this transaction."""
    async with db.transactions.acquire() as connection, connection.transaction():
        moved = await connection.execute(
            """
            UPDATE towline.ready SET queue = $1 WHERE ctid = ANY (ARRAY(
                SELECT r.ctid FROM towline.trials t,
                    LATERAL (SELECT * FROM towline.jobs WHERE id = t.job_id LIMIT 1) j,
                    LATERAL (
                        SELECT ctid FROM towline.ready
                        WHERE (type, queue, priority, seat, job_id)
                            = (j.type, j.queue, j.priority, towline.seat(j.group_name), j.id)
                        FOR UPDATE SKIP LOCKED) r
                WHERE j.type = ANY ($2) AND coalesce(j.queue = ANY ($3), true)
                  AND j.queue NOT IN (SELECT name FROM towline.pauses WHERE scope = 'queue')))
            """,
            _TRIAL_QUEUE,
            list(claim.costs),
            claim.queues,
        )
        if moved == "UPDATE 0":
            return []
        narrowed = dataclasses.replace(claim, queues=[_TRIAL_QUEUE])
        jobs = await attempts.claim(db, narrowed, turns, max_bytes, connection)
        await connection.execute(
            """
            UPDATE towline.ready r SET queue = (SELECT queue FROM towline.jobs WHERE id = r.job_id)
            WHERE type = ANY ($2) AND queue = $1
            """,
            _TRIAL_QUEUE,
            list(claim.costs),
        )
        return jobs
