import asyncio
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from app.jobs import JobError, job


@job("file.held", inputs=["source"], max_attempts=1)
async def held(ctx, payload):
    """Notes its scratch folder, waits for `release` to exist, and copies its input."""
    with open(payload["log"], "a") as log:
        print(ctx.scratch, file=log)
    await ctx.run("sh", "-c", 'mkdir "$TMPDIR/locked" && touch "$TMPDIR/locked/file"')
    (ctx.scratch / "locked").chmod(0)
    while not os.path.exists(payload["release"]):
        await asyncio.sleep(0.01)
    if payload.get("fail"):
        raise JobError("told to")
    shutil.copy(await ctx.input("source"), ctx.output("copy"))


@job("file.describe")
def describe(ctx, payload):
    source, name = ctx.input("source"), ctx.input_names["source"]
    ctx.output("copy", name).write_bytes(source.read_bytes())
    ctx.output("unused")
    return {
        "path": str(source.relative_to(ctx.scratch)),
        "name": name,
        "mode": oct(ctx.scratch.stat().st_mode & 0o777),
        "cat": ctx.run("cat", source).stdout,
        "cores": ctx.cores,
    }


@job("file.compute", inputs=["source"])
async def compute(ctx, payload):
    started = time.monotonic()
    await asyncio.sleep(payload["seconds"])
    shutil.copy(await ctx.input("source"), ctx.output("copy"))
    return [started, time.monotonic()]


@job("one.at.a.time", concurrency=1)
async def one_at_a_time(ctx, payload):
    started = time.monotonic()
    await asyncio.sleep(0.15)
    return [started, time.monotonic()]


@job("two.at.a.time", concurrency=2)
async def two_at_a_time(ctx, payload):
    return await one_at_a_time(ctx, payload)


@job("progress.async")
async def progress_async(ctx, payload):
    def on_line(line):
        ctx.progress(float(line), "หน้า 1\0")

    script = 'echo 0.1; echo 0.25; until [ -e "$0" ]; do sleep 0.02; done'
    await ctx.run("sh", "-c", script, payload["release"], on_line=on_line)


@job("progress.def")
def progress_def(ctx, payload):
    ctx.progress(0.25, "หน้า 1\0")
    while not Path(payload["release"]).exists():
        time.sleep(0.02)


@dataclass
class Box:
    width: int
    label: str = "none"


@job("typed.async", payload=Box)
async def typed_async(ctx, box):
    return f"{box.label} {box.width}"


@job("typed.def", payload=Box)
def typed_def(ctx, box):
    return f"{box.label} {box.width}"
