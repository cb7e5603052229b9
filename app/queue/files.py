"""The record of what is in the store."""

from collections.abc import Collection, Mapping
from typing import NamedTuple
from uuid import UUID

from app.protocol import AttemptId
from app.queue.database import Connection, Database
from app.wire import File

UNUSED_UPLOAD_S = 24 * 3600
_LOOK_AT_OUTPUT_AFTER_S = 600


class Place(NamedTuple):
    """Where an upload is found again: an attempt's output, or a name that a producer chose."""

    attempt: AttemptId | None
    role: str

    @property
    def columns(self) -> tuple[int | None, int | None, str]:
        job_id, token = self.attempt or (None, None)
        return job_id, token, self.role


class FileRow(NamedTuple):
    id: UUID
    key: str
    ours: bool
    name: str
    size: int | None  # Unknown while a stream is arriving.
    sha256: str | None
    upload: str | None
    etag: str | None = None

    @property
    def is_complete(self) -> bool:
        """As complete as it can be before its job has been won."""
        return self.upload is None if self.ours else self.sha256 is not None

    def shown(self) -> File:
        assert self.size is not None and self.sha256
        return File(
            str(self.id), self.name, self.size, self.sha256, None if self.ours else self.key
        )


_COLUMNS = ", ".join(FileRow._fields)


async def add(db: Database, file: FileRow, place: Place) -> bool:
    """False if the place is taken."""
    added = await db.queries.fetchval(
        f"""
        INSERT INTO towline.files ({_COLUMNS}, job_id, token, role, check_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, now() + make_interval(secs => $12))
        ON CONFLICT DO NOTHING RETURNING true
        """,
        *file,
        *place.columns,
        _LOOK_AT_OUTPUT_AFTER_S if place.attempt else UNUSED_UPLOAD_S,
    )
    return bool(added)


async def at(db: Database, place: Place) -> FileRow | None:
    row = await db.queries.fetchrow(
        f"""
        SELECT {_COLUMNS} FROM towline.files WHERE role = $3
          AND (job_id = $1 AND token = $2 OR $1 IS NULL AND job_id IS NULL AND token IS NULL)
        """,
        *place.columns,
    )
    return None if row is None else FileRow(*row)


async def published(db: Database, ids: Collection[UUID]) -> dict[UUID, FileRow]:
    query = f"SELECT {_COLUMNS} FROM towline.files WHERE id = ANY ($1) AND upload IS NULL"
    return {row["id"]: FileRow(*row) for row in await db.queries.fetch(query, ids)}


async def outputs(db: Database, attempt: AttemptId) -> dict[str, FileRow]:
    query = f"SELECT role, {_COLUMNS} FROM towline.files WHERE job_id = $1 AND token = $2"
    return {role: FileRow(*columns) for role, *columns in await db.queries.fetch(query, *attempt)}


async def postpone(db: Database, file_id: UUID) -> None:
    """An upload is abandoned, or unused, only a day after its last sign of life."""
    await db.queries.execute(
        """
        UPDATE towline.files SET check_at = now() + make_interval(secs => $2)
        WHERE id = $1 AND check_at < now() + make_interval(secs => $2 - 60)
        """,
        file_id,
        UNUSED_UPLOAD_S,
    )


async def seal(db: Database, file_id: UUID, size: int, sha256: str) -> FileRow | None:
    """Records that all its bytes have arrived. The first call's word stands."""
    row = await db.queries.fetchrow(
        f"""
        UPDATE towline.files SET size = coalesce(size, $2), sha256 = coalesce(sha256, $3)
        WHERE id = $1 RETURNING {_COLUMNS}
        """,
        file_id,
        size,
        sha256,
    )
    return None if row is None else FileRow(*row)


async def mark_published(
    db: Database, etags: Mapping[UUID, str | None], transaction: Connection | None = None
) -> None:
    await (transaction or db.queries).execute(
        """
        UPDATE towline.files f SET upload = NULL, etag = u.etag
        FROM unnest($1::uuid[], $2::text[]) u (id, etag) WHERE f.id = u.id
        """,
        list(etags),
        list(etags.values()),
    )


async def forget(db: Database, file_id: UUID) -> None:
    """Leaves alone a file that a job has taken up, or that has won: those are for the sweep."""
    await db.queries.execute(
        """
        DELETE FROM towline.files f WHERE id = $1 AND (upload IS NOT NULL OR EXISTS (
            SELECT FROM towline.running WHERE (job_id, token) = (f.job_id, f.token) FOR SHARE))
        """,
        file_id,
    )


async def sweep(db: Database, limit: int) -> int:
    seen: int = await db.scans.fetchval("SELECT towline.sweep_files($1)", limit)
    return seen


class Trashed(NamedTuple):
    id: UUID
    key: str
    ours: bool
    upload: str | None


async def take_trash(db: Database, limit: int) -> list[Trashed]:
    """Each comes up again later, unless it is passed to `empty_trash`."""
    rows = await db.scans.fetch(
        """
        UPDATE towline.trash SET due_at = now() + interval '10 minutes' WHERE id = ANY (ARRAY(
            SELECT id FROM towline.trash WHERE due_at <= now()
            ORDER BY due_at LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING id, key, ours, upload
        """,
        limit,
    )
    return [Trashed(*row) for row in rows]


async def empty_trash(db: Database, ids: Collection[UUID]) -> None:
    await db.scans.execute("DELETE FROM towline.trash WHERE id = ANY ($1)", ids)
