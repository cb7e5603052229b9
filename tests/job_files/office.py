"""Jobs that run on the web, and decisions."""

import asyncio
import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from app.jobs import JobError, WebContext, job, on_done, on_failed


@job("invoice.read", max_attempts=2, backoff=0)
async def read(ctx, payload):
    with open(payload["runs"], "a") as runs:
        runs.write("ran\n")
    if payload.get("unreadable"):
        raise JobError("it is smudged")
    ctx.output("text").write_text("PAID")
    return {"paid": True}


@read.on_done(max_attempts=2, backoff=0)
async def decide(ctx: WebContext, result):
    await ctx.db.execute("INSERT INTO ledger VALUES ($1, $2)", ctx.job.id, ctx.attempt)
    text = (await ctx.read("text")).decode()
    await ctx.send("crm", {"result": result, "text": text, "meta": ctx.job.meta})
    await ctx.enqueue("noop", name="after")
    if Path(ctx.job.payload.get("bug", "/nowhere")).exists():
        raise KeyError("a secret")


@read.on_failed
async def apologise(ctx: WebContext, error):
    await ctx.send("crm", {"sorry": error})


@on_done("outside")
async def after_outside(ctx, result):
    return {"saw": result}


@on_failed("outside")
async def after_outside_failed(ctx, error):
    return {"saw": error}


@job("web.do", side="web", max_attempts=1)
async def do(ctx: WebContext, payload):
    for query in payload.get("sql", ()):
        with contextlib.suppress(Exception if payload.get("swallow") else ()):
            await ctx.db.execute(query)
    for fields in payload.get("enqueue", ()):
        await ctx.enqueue(**fields)
    if "send" in payload:
        await ctx.send(payload.get("to", "crm"), payload["send"])
    if "began" in payload:
        with open(payload["began"], "a") as file:
            file.write(f"{os.getpid()}\n")
    while "until" in payload and not Path(payload["until"]).exists():
        await asyncio.sleep(0.01)
    if payload.get("stray"):
        await asyncio.gather(ctx.db.execute("SELECT 1"), ctx.read("nothing"))
    if payload.get("group"):
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.read("nothing"))
    for _ in range(payload.get("stubborn", 0)):
        with contextlib.suppress(BaseException):
            await asyncio.sleep(3)
    if payload.get("exit"):
        sys.exit(3)
    if payload.get("kill"):
        os._exit(9)
    return payload.get("result")


@job("web.once", side="web", rerun=False)
async def once(ctx, payload):
    return await do(ctx, payload)


def _snooze_until(ctx, payload):
    with contextlib.suppress(Exception):
        if not Path(payload["until"]).exists():
            ctx.snooze(payload["seconds"])
    return ctx.attempt


@job("snooze.web", side="web", max_attempts=1)
async def snooze_on_the_web(ctx, payload):
    return _snooze_until(ctx, payload)


@job("snooze.async", max_attempts=1)
async def snooze_in_the_worker(ctx, payload):
    return _snooze_until(ctx, payload)


@job("snooze.plain", max_attempts=1)
def snooze_in_a_child(ctx, payload):
    return _snooze_until(ctx, payload)


@dataclass
class Sum:
    previous: int
    add: int


@job("chain.add", payload=Sum)
async def add(ctx, payload):
    return payload.previous + payload.add


@job("chain.gate", max_attempts=1)
async def gate(ctx, payload):
    if not Path(payload["open"]).exists():
        raise JobError("the gate is shut")
    return payload["previous"]
