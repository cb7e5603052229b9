"""The workers that have been heard from."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from app.protocol import Heartbeat
from app.queue.attempts import Claim
from app.queue.database import Database
from app.wire import WorkerInfo


class Standing(NamedTuple):
    stopped: bool
    lapsed: bool


async def record_heartbeat(db: Database, instance: int, beat: Heartbeat) -> Standing:
    row = await db.queries.fetchrow(
        """
        INSERT INTO towline.workers AS w
        VALUES ($1, $2, $3, $4, $5::integer, $6, now(), now(), $7, false, $8)
        ON CONFLICT (instance) DO UPDATE
        SET seen_at = now(), heartbeat_at = now(), stopped = w.stopped OR $7,
            types = CASE WHEN $5 IS NULL THEN w.types ELSE $3 END,
            concurrency = $5, definitions = $6, not_claiming = $8
        RETURNING stopped, lapsed
        """,
        instance,
        beat.worker,
        list(beat.definitions),
        beat.queues,
        beat.concurrency,
        msgspec.json.encode(beat.definitions).decode(),
        beat.leaving,
        beat.not_claiming,
    )
    assert row
    return Standing(*row)


async def extend_leases(db: Database, lease_s: float) -> None:
    """Gives workers that are about to lapse half a lease more, once."""
    await db.queries.execute(
        """
        UPDATE towline.workers SET heartbeat_at = now() - make_interval(secs => $1 / 2)
        WHERE instance = ANY (ARRAY(
            SELECT instance FROM towline.workers
            WHERE heartbeat_at < now() - make_interval(secs => $1 / 2)
              AND seen_at > now() - make_interval(secs => $1) FOR UPDATE SKIP LOCKED))
        """,
        lease_s,
    )


async def mark_declared(db: Database, instance: int) -> None:
    query = "UPDATE towline.workers SET lapsed = false WHERE instance = $1"
    await db.queries.execute(query, instance)


async def mark_stopped(db: Database, instances: Collection[int]) -> None:
    query = "UPDATE towline.workers SET stopped = true WHERE instance = ANY ($1)"
    await db.queries.execute(query, instances)


async def record_claimers(db: Database, claims: Collection[Claim]) -> None:
    seen = [
        {"instance": c.instance, "name": c.worker, "types": list(c.costs), "queues": c.queues}
        for c in claims
    ]
    await db.queries.execute(
        """
        INSERT INTO towline.workers AS w (instance, name, types, queues)
        SELECT instance, name, types, queues
        FROM json_populate_recordset(NULL::towline.workers, $1) ORDER BY instance
        ON CONFLICT (instance) DO UPDATE
        SET seen_at = now(), queues = excluded.queues,
            -- Our own worker's claims leave out a type that it has no room for just now.
            types = CASE WHEN w.concurrency IS NULL THEN excluded.types ELSE w.types END
        """,
        msgspec.json.encode(seen).decode(),
    )


async def known(db: Database, lease_s: float, fingerprints: Mapping[str, str]) -> list[WorkerInfo]:
    """Every worker that is online, and the last start of each that is not."""
    rows = await db.queries.fetch(
        """
        WITH starts AS (
            SELECT w.*, coalesce(r.jobs, 0) AS running,
                   r.jobs IS NOT NULL
                       OR NOT stopped AND seen_at > now() - make_interval(
                           -- A single-job worker may poll for 25 s, whatever the lease.
                           secs => greatest(
                               $1::float8, CASE WHEN concurrency IS NULL THEN 30 ELSE 3 END)
                       ) AS online,
                   row_number() OVER (PARTITION BY name ORDER BY seen_at DESC) AS age
            FROM towline.workers w LEFT JOIN (
                SELECT instance, count(*) AS jobs FROM towline.running GROUP BY instance
            ) r USING (instance)
            WHERE instance >= 0
        )
        SELECT name, online, seen_at, types, queues, concurrency, running, ARRAY(
            SELECT key FROM jsonb_each_text(definitions) WHERE value <> $2::jsonb ->> key),
            not_claiming
        FROM starts WHERE online OR age = 1 ORDER BY name, seen_at
        """,
        lease_s,
        msgspec.json.encode(fingerprints).decode(),
    )
    return [WorkerInfo(*row) for row in rows]
