"""Times, sizes and output, as people read them."""

import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from app.printable import printable
from app.spans import roughly

if TYPE_CHECKING:
    from app.wire import JobSummary

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


def ago(moment: datetime) -> str:
    return f"{roughly((datetime.now(UTC) - moment).total_seconds())} ago"


def clock(moment: datetime | None) -> str | None:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}" if moment else None


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def plain_lines(output: str) -> str:
    """Without its colours. Where a program draws over a line, each drawing gets its own."""
    return printable(re.sub(r"\r\n?", "\n", _COLOURS.sub("", output)), keep="\n\t")


def bad_ending(job: JobSummary) -> str:
    if job.status != "failed":
        return f"job {job.id} ({job.type}) was cancelled"
    said = filter(None, [plain_lines(job.error or ""), job.rest_of_error])
    return f"job {job.id} ({job.type}) failed: " + "\n".join(said)
