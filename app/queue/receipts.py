"""What recent posts with an Idempotency-Key were answered, so that a resend stores nothing."""

import asyncpg

from app.queue.database import Database
from app.wire import RECEIPTS_KEPT_S

AlreadyAnswered = asyncpg.UniqueViolationError  # A job's own key gives way, and raises nothing.


async def find(db: Database, key: str) -> asyncpg.Record | None:
    return await db.queries.fetchrow(
        "SELECT ids, duplicate FROM towline.receipts WHERE key = $1", key
    )


async def forget_old(db: Database, limit: int) -> int:
    """A scan, since a second index would slow every post."""
    done = await db.scans.execute(
        """
        DELETE FROM towline.receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM towline.receipts WHERE created_at < now() - make_interval(secs => $1)
            LIMIT $2))
        """,
        RECEIPTS_KEPT_S,
        limit,
    )
    return int(done.split()[-1])
