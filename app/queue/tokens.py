"""Named tokens. Only their hashes are stored."""

from collections.abc import Collection
from typing import NamedTuple
from uuid import UUID

from app.access import NewToken, TokenInfo
from app.queue.database import Database

_SHOWN = "name, kind, types, queues, created_at, revoked_at"


class StoredToken(NamedTuple):
    sha256: bytes
    seal: UUID
    info: TokenInfo


async def create(db: Database, new: NewToken, sha256: bytes) -> TokenInfo | None:
    """None if a token that is not revoked has the name."""
    row = await db.queries.fetchrow(
        f"""
        INSERT INTO towline.tokens AS t (name, kind, types, queues, sha256)
        VALUES ($1, $2, $3, $4, $5)
        ON CONFLICT (name) DO UPDATE
        SET kind = $2, types = $3, queues = $4, sha256 = $5, created_at = now(), revoked_at = NULL
        WHERE t.revoked_at IS NOT NULL
        RETURNING {_SHOWN}
        """,
        new.name,
        new.kind,
        new.types,
        new.queues,
        sha256,
    )
    return None if row is None else TokenInfo(*row)


async def revoke(db: Database, name: str) -> TokenInfo | None:
    row = await db.queries.fetchrow(
        f"""
        UPDATE towline.tokens SET revoked_at = coalesce(revoked_at, now()) WHERE name = $1
        RETURNING {_SHOWN}
        """,
        name,
    )
    return None if row is None else TokenInfo(*row)


async def stored(db: Database) -> list[StoredToken]:
    """Posts may wait for this, so it takes the pool that nothing else can fill."""
    rows = await db.inserts.fetch(
        f"SELECT sha256, seal, {_SHOWN} FROM towline.tokens ORDER BY name"
    )
    return [StoredToken(sha256, seal, TokenInfo(*shown)) for sha256, seal, *shown in rows]


_WITHIN = "coalesce(j.type = ANY ($2), true) AND coalesce(j.queue = ANY ($3), true)"
Names = Collection[str] | None  # None for all.


async def jobs_within(db: Database, ids: Collection[int], types: Names, queues: Names) -> set[int]:
    query = f"SELECT id FROM towline.jobs j WHERE id = ANY ($1) AND {_WITHIN}"
    return {row[0] for row in await db.queries.fetch(query, ids, types, queues)}


async def files_outside(
    db: Database, ids: Collection[UUID], types: Names, queues: Names
) -> set[UUID]:
    """Those that are inputs or outputs of jobs, and of none that is within the limits."""
    rows = await db.scans.fetch(
        f"""
        WITH uses AS NOT MATERIALIZED (
            SELECT id AS file_id, job_id FROM towline.files WHERE job_id IS NOT NULL
            UNION ALL SELECT file_id, job_id FROM towline.inputs)
        SELECT f.id FROM unnest($1::uuid[]) f (id)
        WHERE EXISTS (SELECT FROM uses WHERE file_id = f.id) AND NOT EXISTS (
            SELECT FROM uses JOIN towline.jobs j ON j.id = job_id
            WHERE file_id = f.id AND {_WITHIN})
        """,
        ids,
        types,
        queues,
    )
    return {row[0] for row in rows}
