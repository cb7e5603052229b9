"""The benchmark's handlers. They are ordinary ones, and are given their payloads as any is."""

import time
from typing import Any

from app.jobs import Context, job


@job("bench.noop")
async def noop(ctx: Context, payload: dict[str, Any]) -> None:
    pass


@job("bench.pickup")
async def pickup(ctx: Context, payload: dict[str, Any]) -> float:
    """The monotonic clock is the same for every process on a machine."""
    return time.monotonic() - payload["sent"]
