"""The benchmark's handlers. They are ordinary ones, and are given their payloads as any is."""

import asyncio
import time
from typing import Any

from app.jobs import Context, WebContext, job


@job("bench.noop")
async def noop(ctx: Context, payload: dict[str, Any]) -> None:
    pass


@job("bench.echo", inputs=["source"])
async def echo(ctx: Context, payload: dict[str, Any]) -> float:
    """Takes no time, so all before it is the download, and all after it the upload."""
    (await ctx.input("source")).rename(ctx.output("copy"))
    return time.monotonic()


@job("bench.compute", inputs=["source"])
async def compute(ctx: Context, payload: dict[str, Any]) -> list[float]:
    started = time.monotonic()
    await asyncio.sleep(payload["seconds"])
    (await ctx.input("source")).rename(ctx.output("copy"))
    return [started, time.monotonic()]


@job("bench.pickup")
async def pickup(ctx: Context, payload: dict[str, Any]) -> float:
    """The monotonic clock is the same for every process on a machine."""
    return time.monotonic() - payload["sent"]


@job("bench.sleep")
async def sleep(ctx: Context, seconds: float) -> list[float]:
    started = time.monotonic()
    await asyncio.sleep(seconds)
    return [started, time.monotonic()]


@job("bench.limited", limit=50)
async def limited(ctx: Context, payload: dict[str, Any]) -> None:
    pass


@job("bench.decided")
async def decided(ctx: Context, payload: dict[str, Any]) -> int:
    return 1


@decided.on_done
async def decide(ctx: WebContext, result: int) -> None:
    await ctx.db.execute("SELECT $1::integer", result)
