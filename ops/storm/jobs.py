"""The handlers. Each run has an id of its own, which it puts in whatever it produces."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.jobs import BlockingContext, Context, JobError, WebContext, job
from storm.journal import append

Payload = dict[str, Any]
JOURNAL, WORKER = os.environ["CHAOS_JOURNAL"], os.environ["CHAOS_WORKER"]
PROGRAM = Path(__file__).with_name("program.sh")


@contextlib.contextmanager
def journalled(ctx: Context | BlockingContext, payload: Payload) -> Iterator[Payload]:
    """Yields the run's result."""
    run = secrets.token_hex(8)
    append(JOURNAL, "begin", run, ctx.job_id, ctx.type, ctx.attempt, WORKER, time.time())
    yield {"run": run, "key": payload["key"]}
    append(JOURNAL, "end", run)


@job("chaos.quick")
async def quick(ctx: Context, payload: Payload) -> Payload:
    with journalled(ctx, payload) as result:
        return result


@job("chaos.slow")
async def slow(ctx: Context, payload: Payload) -> Payload:
    with journalled(ctx, payload) as result:
        await asyncio.sleep(payload["seconds"])
        return result


@job("chaos.blocking", pass_env=["CHAOS_JOURNAL", "CHAOS_WORKER", "PYTHONPATH"], concurrency=1)
def blocking(ctx: BlockingContext, payload: Payload) -> Payload:
    with journalled(ctx, payload) as result:
        time.sleep(payload["seconds"])
        return result


@job("chaos.flaky", max_attempts=3, backoff=0.2)
async def flaky(ctx: Context, payload: Payload) -> Payload:
    with journalled(ctx, payload) as result:
        if ctx.attempt > payload["failures"]:
            return result
    raise JobError(f"planned in run {result['run']}")


@job("chaos.file", inputs=["source"], outputs={"copy": "copy.bin"})
async def copy(ctx: Context, payload: Payload) -> Payload:
    with journalled(ctx, payload) as result:
        source = await ctx.input("source")
        ctx.output("copy").write_bytes(result["run"].encode() + source.read_bytes())
        await asyncio.sleep(payload["seconds"])
        return result


async def run_program(ctx: Context, payload: Payload) -> Payload:
    with journalled(ctx, payload) as result:
        await ctx.run("sh", PROGRAM, JOURNAL, result["run"], str(1 + int(payload["seconds"] * 5)))
        return result


@job("chaos.program")
async def program(ctx: Context, payload: Payload) -> Payload:
    return await run_program(ctx, payload)


@job("chaos.once", rerun=False, max_attempts=1, timeout=10)
async def once(ctx: Context, payload: Payload) -> Payload:
    return await run_program(ctx, payload)


@job("chaos.step")
async def step(ctx: Context, payload: Payload) -> Payload:
    """A later step of a chain. Its result names every run before it."""
    await asyncio.sleep(0.2)
    return {"run": secrets.token_hex(8), "after": payload["previous"]}


@step.on_done(max_attempts=100, backoff=[0.2])  # An outage under ctx.db spends an attempt.
async def decide(ctx: WebContext, result: Payload) -> None:
    await ctx.db.execute("INSERT INTO ledger VALUES ($1)", ctx.job.id)
    await ctx.send("receiver", {"type": "decided", "data": {"id": ctx.job.id, "result": result}})
    await asyncio.sleep(0.1)
