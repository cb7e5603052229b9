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


async def lanes_of_jobs(db: Database, ids: list[int]) -> dict[int, tuple[str, str]]:
    """Each job's type and queue."""
    query = "SELECT id, type, queue FROM towline.jobs WHERE id = ANY ($1)"
    return {row[0]: (row[1], row[2]) for row in await db.queries.fetch(query, ids)}


async def lanes_of_files(db: Database, ids: list[UUID]) -> dict[UUID, list[tuple[str, str]]]:
    """The types and queues of the jobs whose input or output each is, if it is any's."""
    rows = await db.scans.fetch(
        """
        SELECT file_id, array_agg(DISTINCT (type, queue)) FROM (
            SELECT id, job_id FROM towline.files WHERE id = ANY ($1)
            UNION ALL SELECT file_id, job_id FROM towline.inputs WHERE file_id = ANY ($1)
        ) uses (file_id, job_id) JOIN towline.jobs ON id = job_id GROUP BY file_id
        """,
        ids,
    )
    return {row[0]: row[1] for row in rows}


async def any_key_outside(
    db: Database, types_and_keys: list[tuple[str, str]], queues: Collection[str]
) -> bool:
    found = await db.queries.fetchval(
        """
        SELECT true FROM unnest($1::text[], $2::text[]) u (type, key)
        JOIN towline.jobs USING (type, key) WHERE queue <> ALL ($3) LIMIT 1
        """,
        *zip(*types_and_keys, strict=True),
        list(queues),
    )
    return bool(found)
