"""The chore that keeps the summaries of the history."""

import time
from dataclasses import dataclass

from app.queue import summaries
from app.queue.database import Database

_EVERY_S = 2
_MAX_ROWS = 2000
_MAX_LOOKS = 4000
_MAX_BLOCKS = 32
_BUSY_JOBS = 10_000


@dataclass
class Summariser:
    db: Database

    async def summarise(self) -> float:
        """Takes a twentieth of the time while jobs pour through, and half to catch up after."""
        started = time.monotonic()
        rows, jobs = await summaries.fold_finished(self.db, _MAX_ROWS, _MAX_LOOKS)
        blocks, new_ids = await summaries.count_blocks(self.db, _MAX_BLOCKS)
        took_s = time.monotonic() - started
        if rows == _MAX_ROWS:  # This must keep up with any load, or its table would grow.
            return took_s
        if jobs + new_ids >= _BUSY_JOBS:
            return max(_EVERY_S / 2, 20 * took_s)
        return took_s if blocks == _MAX_BLOCKS else _EVERY_S
