"""The workers that have been heard from."""

from collections.abc import Collection, Mapping

import msgspec

from app.protocol import Heartbeat
from app.queue.attempts import Claim
from app.queue.database import Database
from app.wire import WorkerInfo


async def record_heartbeat(db: Database, instance: int, beat: Heartbeat) -> None:
    await db.queries.execute(
        """
        INSERT INTO towline.workers AS w
        VALUES ($1, $2, $3, $4, $5::integer, $6, now(), now(), $7)
        ON CONFLICT (instance) DO UPDATE
        SET seen_at = now(), heartbeat_at = now(), stopped = w.stopped OR $7,
            types = CASE WHEN $5 IS NULL THEN w.types ELSE $3 END,
            concurrency = $5, definitions = $6
        """,
        instance,
        beat.worker,
        list(beat.definitions),
        beat.queues,
        beat.concurrency,
        msgspec.json.encode(beat.definitions).decode(),
        beat.leaving,
    )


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
        )
        SELECT name, online, seen_at, types, queues, concurrency, running, ARRAY(
            SELECT key FROM jsonb_each_text(definitions) WHERE value <> $2::jsonb ->> key)
        FROM starts WHERE online OR age = 1 ORDER BY name, seen_at
        """,
        lease_s,
        msgspec.json.encode(fingerprints).decode(),
    )
    return [WorkerInfo(*row) for row in rows]
