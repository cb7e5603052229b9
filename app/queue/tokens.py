"""Named tokens. Only their hashes are stored."""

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
    rows = await db.queries.fetch(
        f"SELECT sha256, seal, {_SHOWN} FROM towline.tokens ORDER BY name"
    )
    return [StoredToken(sha256, seal, TokenInfo(*shown)) for sha256, seal, *shown in rows]
