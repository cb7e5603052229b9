"""The counts, the longest wait and the last hour of each queue and each type."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, Self

from app.queue import summaries
from app.queue.database import Database
from app.queue.summaries import Census, Ended, Front
from app.web.dashboard import charts
from app.wire import Status

MOST_ROWS = 100


class Row(NamedTuple):
    name: str
    counts: Counter[Status]
    front: Front | None
    trend: charts.Bars


@dataclass
class Backlog:
    census: Census
    fronts: list[Front]  # The longest wait first.
    starts: list[datetime]
    ended: list[Ended]

    @classmethod
    async def read(cls, db: Database, period: charts.Period, now: datetime) -> Self:
        starts = period.starts(now)
        census, ended = await asyncio.gather(
            summaries.census(db), summaries.ended(db, period.step_s, starts[0])
        )
        queued = sorted((c for c in census.counts if c.status == "queued"), key=lambda c: -c.jobs)
        fronts = await summaries.fronts(db, [(c.type, c.queue) for c in queued[:MOST_ROWS]])
        return cls(census, sorted(fronts, key=lambda front: front.since), starts, ended)

    def by_type(self, status: Status) -> Counter[str]:
        return Counter(
            {name: of[status] for name, of in self._counts("type").items() if of[status]}
        )

    def rows(self, scope: Literal["type", "queue"], also: Collection[str]) -> list[Row]:
        """In order of name, so that rows keep their places; but those with no jobs come last."""
        counts, starts = self._counts(scope), self.starts[::2]  # Two steps to a bar.
        lately: dict[str, list[tuple[datetime, str, int]]] = defaultdict(list)
        for one in self.ended:
            start = one.starts_at - (one.starts_at - starts[0]) % (starts[1] - starts[0])
            lately[getattr(one, scope)].append((start, one.status, one.jobs))
        longest = {getattr(front, scope): front for front in reversed(self.fronts)}
        largest = sorted(counts, key=lambda name: (-counts[name]["queued"], -counts[name].total()))
        return [
            Row(name, counts[name], longest.get(name), charts.bars(starts, lately[name]))
            for name in sorted({*largest[:MOST_ROWS], *also}, key=lambda n: (not counts[n], n))
        ]

    def _counts(self, scope: str) -> dict[str, Counter[Status]]:
        counts: dict[str, Counter[Status]] = defaultdict(Counter)
        for count in self.census.counts:
            counts[getattr(count, scope)][count.status] += count.jobs
        return counts
