"""Times, sizes and output, as people read them."""

import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from app.printable import printable

if TYPE_CHECKING:
    from app.wire import JobSummary

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def ago(moment: datetime) -> str:
    return f"{duration(max((datetime.now(UTC) - moment).total_seconds(), 0))} ago"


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


def bad_ending(job: "JobSummary") -> str:
    ending = (
        f"failed: {plain_lines(job.error or '')}" if job.status == "failed" else "was cancelled"
    )
    return f"job {job.id} ({job.type}) {ending}"
