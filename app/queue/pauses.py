"""Paused types, queues and groups. Their jobs are accepted and kept, but not claimed."""

from app.queue.database import Database


async def pause(db: Database, scope: str, name: str) -> None:
    await db.queries.execute(
        "INSERT INTO towline.pauses VALUES ($1, $2) ON CONFLICT DO NOTHING", scope, name
    )


async def resume(db: Database, scope: str, name: str) -> None:
    await db.queries.execute(
        "DELETE FROM towline.pauses WHERE scope = $1 AND name = $2", scope, name
    )


async def paused(db: Database) -> list[tuple[str, str]]:
    rows = await db.queries.fetch("SELECT scope, name FROM towline.pauses ORDER BY scope, name")
    return [(scope, name) for scope, name in rows]
