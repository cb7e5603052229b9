"""Live output: what the programs of types with report_output have printed."""

from collections.abc import Iterable

from app.limits import MIB
from app.protocol import Printed
from app.queue.database import Database
from app.wire import JobOutput, OutputPiece

KEPT_BYTES = MIB  # Of each job, to the nearest piece.
LAST_LINES_WITHIN_S = 5  # A worker that was killed never says that there are no more.


async def add(db: Database, pieces: Iterable[Printed]) -> None:
    """Not on the pools that heartbeats and reports use."""
    in_lock_order = sorted(pieces, key=lambda piece: piece.job_id)
    await db.scans.executemany(
        "SELECT towline.add_printed($1, $2, $3, $4, $5, $6)",
        [(p.job_id, p.token, p.number, p.last, _storable(p), KEPT_BYTES) for p in in_lock_order],
    )


def _storable(piece: Printed) -> str:
    gap = f"\n[... {piece.left_out:,} characters left out ...]\n" if piece.left_out else ""
    return gap + piece.text.replace("\0", "\N{REPLACEMENT CHARACTER}")


async def read(db: Database, job_id: int, after: int = 0) -> JobOutput | None:
    """All that is kept beyond the cursor `after`, or None if there is no such job.

    The text is as the programs printed it, control characters and all.
    """
    rows = await db.scans.fetch(
        """
        SELECT p.starts, p.ends, p.attempt, p.received_at, p.text,
               f.job_id IS NOT NULL AND (
                   f.token IS NULL OR f.finished_at < now() - make_interval(secs => $3)
                   OR EXISTS (
                       SELECT FROM towline.printed WHERE job_id = $1 AND token = f.token AND last)
               ) AS complete
        FROM towline.jobs j
        LEFT JOIN towline.finished f ON f.job_id = $1
        LEFT JOIN towline.printed p ON p.job_id = $1 AND p.ends > $2
        WHERE j.id = $1 ORDER BY p.ends
        """,
        job_id,
        after,
        LAST_LINES_WITHIN_S,
    )
    if not rows:
        return None
    return JobOutput(
        [OutputPiece(r["attempt"], r["received_at"], r["text"]) for r in rows if r["text"]],
        cursor=rows[-1]["ends"] or after,
        truncated=(rows[0]["starts"] or 0) > after,
        ended=rows[0]["complete"],
    )


async def type_of(db: Database, job_id: int) -> str | None:
    name: str | None = await db.scans.fetchval(
        "SELECT type FROM towline.jobs WHERE id = $1", job_id
    )
    return name
