"""What the database knows of the job types: enough to keep their limits and to follow them up."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from app.limits import Limits
from app.queue.database import Database


class TypeRow(msgspec.Struct):
    name: str
    timeout_s: float
    max_attempts: int
    inputs: list[str]
    internal: bool
    max_running: int | None
    rate_jobs: int | None
    rate_window_s: float | None
    watched: bool
    defined: bool = True


async def publish(
    db: Database, types: Sequence[TypeRow], limits: Limits, prefixes: Sequence[str], *, leads: bool
) -> None:
    """A web that does not lead only adds. A type that has gone keeps its row, for its jobs."""
    columns, watched = TypeRow.__struct_fields__, [one.name for one in types if one.watched]
    async with db.transactions.acquire() as connection, connection.transaction():
        await connection.execute("LOCK towline.job_types IN EXCLUSIVE MODE")
        if leads:
            await connection.execute(
                "UPDATE towline.cluster "
                "SET max_payload_bytes = $1, max_json_depth = $2, storage_prefixes = $3",
                limits.payload_bytes,
                limits.json_depth,
                prefixes,
            )
            await connection.execute("UPDATE towline.job_types SET defined = false WHERE defined")
        await connection.execute(
            f"""
            INSERT INTO towline.job_types AS t
            SELECT * FROM json_populate_recordset(NULL::towline.job_types, $1)
            ON CONFLICT (name) DO UPDATE
            SET ({", ".join(columns)}) = ({", ".join(f"excluded.{one}" for one in columns)})
            WHERE NOT t.defined
            """,
            msgspec.json.encode(types).decode(),
        )
        await connection.execute(
            "UPDATE towline.job_types SET watched = true WHERE name = ANY ($1) AND NOT watched",
            watched,
        )
        # A limit or a decision that is new also holds for the jobs that are running now.
        await connection.execute(
            """
            UPDATE towline.running r SET watched = now.type FROM (
                SELECT job_id, j.type FROM towline.running JOIN towline.jobs j ON j.id = job_id
                WHERE watched IS NULL AND j.type = ANY ($1)
                ORDER BY job_id FOR UPDATE OF running) now
            WHERE r.job_id = now.job_id
            """,
            watched,
        )


async def names(db: Database) -> set[str]:
    """Of every type that a web has had."""
    return {row[0] for row in await db.queries.fetch("SELECT name FROM towline.job_types")}


class Room(NamedTuple):
    by_limit: int | None
    by_rate: int | None


async def rooms(db: Database, names: Collection[str]) -> dict[str, Room]:
    rows = await db.queries.fetch(
        "SELECT name, r.* FROM towline.job_types t, towline.room(t) r WHERE name = ANY ($1)", names
    )
    return {name: Room(*room) for name, *room in rows}


async def forget_old_starts(db: Database) -> None:
    await db.scans.execute(
        """
        DELETE FROM towline.starts s USING towline.job_types t
        WHERE t.name = s.type AND s.at < now() - make_interval(secs => coalesce(rate_window_s, 0))
        """
    )
