"""Tallies turned into what the chart templates draw. Heights are percentages."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from app.queue.summaries import STEPS_S, Tally, bucket_s

ENDINGS = ("done", "failed", "cancelled")
# Each halves into a round time, for the middle line.
_ROUND_TIMES_S = (0.002, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 4, 10, 20, 40, 60, 120, 240, 600)
_ROUND_TIMES_LONG_S = (1200, 2400, 3600, 7200, 14400, 28800, 43200, 86400)


class Period(NamedTuple):
    name: str
    middle: str
    step_name: str
    step_s: int
    steps: int

    def starts(self, now: datetime) -> list[datetime]:
        last = datetime.fromtimestamp(now.timestamp() // self.step_s * self.step_s, UTC)
        return [last - timedelta(seconds=self.step_s * i) for i in reversed(range(self.steps))]


PERIODS = {
    "hour": Period("1 hour", "30 min", "minute", STEPS_S[0], 60),
    "day": Period("24 hours", "12 hours", "half hour", STEPS_S[1], 48),
    "week": Period("7 days", "3½ days", "3 hours", STEPS_S[2], 56),
}


class Bars(NamedTuple):
    steps: list[tuple[datetime, Counter[str]]]
    totals: Counter[str]
    top: int


class Spread(NamedTuple):
    median_s: float
    p95_s: float


class Lines(NamedTuple):
    steps: list[tuple[datetime, Spread | None]]
    overall: Spread | None
    top_s: float

    def path(self, figure: str) -> str:
        """In a box that is one unit a step wide. A point with no neighbour is a dot."""
        moves, joined = [], False
        for i, (_, spread) in enumerate(self.steps):
            if spread:
                point = f"{i + 0.5} {100 - 100 * getattr(spread, figure) / self.top_s:.1f}"
                moves.append(f"L{point}" if joined else f"M{point}h0")
            joined = spread is not None
        return "".join(moves)

    def dots(self, figure: str) -> str:
        """The points with no neighbour. On a quiet system that is all of them."""
        return "".join(re.findall("M[^ML]*h0(?!L)", self.path(figure)))


def bars(starts: Sequence[datetime], ended: Iterable[tuple[datetime, str, int]]) -> Bars:
    steps: dict[datetime, Counter[str]] = {start: Counter() for start in starts}
    totals: Counter[str] = Counter()
    for start, status, jobs in ended:
        if start in steps and status in ENDINGS:
            steps[start][status] += jobs
            totals[status] += jobs
    highest = max(2, *(step.total() for step in steps.values()))
    size = 10 ** int(math.log10(highest))
    tops = (round(size * factor) for factor in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10))
    return Bars(list(steps.items()), totals, next(t for t in tops if t >= highest and t % 2 == 0))


def lines(starts: Sequence[datetime], tallies: Iterable[Tally], measure: str) -> Lines:
    buckets: dict[datetime, Counter[int]] = defaultdict(Counter)
    overall: Counter[int] = Counter()
    for tally in tallies:
        if tally.measure == measure:
            buckets[tally.starts_at][tally.bucket] += tally.jobs
            overall[tally.bucket] += tally.jobs
    steps = [(start, _spread(buckets[start])) for start in starts]
    highest_s = max((spread.p95_s for _, spread in steps if spread), default=1)
    tops = (top for top in (*_ROUND_TIMES_S, *_ROUND_TIMES_LONG_S) if top >= highest_s)
    return Lines(steps, _spread(overall), next(tops, math.ceil(highest_s / 172800) * 172800))


def _spread(buckets: Counter[int]) -> Spread | None:
    return Spread(_percentile(buckets, 50), _percentile(buckets, 95)) if buckets else None


def _percentile(buckets: Counter[int], percent: int) -> float:
    left = math.ceil(buckets.total() * percent / 100)
    for bucket in sorted(buckets):
        if (left := left - buckets[bucket]) <= 0:
            break
    return float(f"{bucket_s(bucket):.2g}")  # A bucket is a fifth wide: more digits would be noise.
