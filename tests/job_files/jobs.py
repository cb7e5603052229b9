import asyncio
import contextvars
import os
import sys
import time
from pathlib import Path

from app.jobs import JobError, job


@job("echo")
async def echo(ctx, payload):
    return payload


@job("facts")
async def facts(ctx, payload):
    return [ctx.job_id, ctx.type, ctx.attempt, ctx.queue, ctx.group]


@job("sleep")
async def sleep(ctx, payload):
    started = time.monotonic()
    await asyncio.sleep(payload["seconds"])
    return [started, time.monotonic()]


@job("gate")
async def gate(ctx, payload):
    """Notes its start beside the file, and ends once the file exists."""
    with open(payload["file"] + ".starts", "a") as starts:
        print(os.getpid(), file=starts)
    while not os.path.exists(payload["file"]):
        await asyncio.sleep(0.01)


@job("note")
async def note(ctx, payload):
    file = os.open(payload, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, b"%d\n" % ctx.job_id)
    os.close(file)


@job("flaky", backoff=[0.3, 0])
async def flaky(ctx, payload):
    if ctx.attempt < payload["works_on"]:
        raise JobError(f"not on attempt {ctx.attempt}")
    return "worked"


@job("stubborn", max_attempts=1)
async def stubborn(ctx, payload):
    try:
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        return "half a result"


def misbehave(how):
    match how:
        case "raise":
            raise ValueError("patient 4711")
        case "fatal":
            raise JobError("the file is encrypted", fatal=True)
        case "odd error":
            raise JobError("nul \0 surrogate \ud800 " + "x" * 100_000 + " end")
        case "exit":
            sys.exit(3)
        case "cancel":
            raise asyncio.CancelledError
        case "interrupt":
            raise KeyboardInterrupt
        case "object":
            return object()
        case "surrogate":
            return "\ud800"
        case "nul":
            return "a\0b"
        case "huge":
            return "x" * 100_000_000
        case "deep":
            value = []
            for _ in range(100):
                value = [value]
            return value


@job("misbehave", max_attempts=2, backoff=0)
async def misbehave_async(ctx, payload):
    return misbehave(payload)


@job("misbehave.def", max_attempts=2, backoff=0)
def misbehave_def(ctx, payload):
    return misbehave(payload)


@job("program", requires=["sh"], max_attempts=1)
async def program(ctx, payload):
    done = await ctx.run("sh", "-c", payload["script"], stdin="in", check=payload["check"])
    return [done.code, done.stdout, done.stderr]


@job("program.def", requires=["sh"], max_attempts=1)
def program_def(ctx, payload):
    done = ctx.run("sh", "-c", payload["script"], stdin="in", check=payload["check"])
    return [done.code, done.stdout, done.stderr]


@job("blocking", max_attempts=1, pass_env=["LET_THROUGH"])
def blocking(ctx, payload):
    print("what a handler prints is not its result")
    if "pid_file" in payload:
        Path(payload["pid_file"]).write_text(str(os.getpid()))
    if "crash" in payload:
        os._exit(7)
    until = time.monotonic() + payload.get("spin", 0)
    while time.monotonic() < until:
        pass
    return {"pid": os.getpid(), "environment": dict(os.environ), "job_id": ctx.job_id}


TENANT = contextvars.ContextVar("tenant", default=None)


@job("tenant")
async def tenant(ctx, payload):
    before = TENANT.get()
    TENANT.set(payload)
    await asyncio.sleep(0)
    return [before, TENANT.get()]


@job("together", max_attempts=1)
async def together(ctx, payload):
    programs = [ctx.run("sh", "-c", script) for script in payload["scripts"]]
    if payload["how"] == "gather":
        await asyncio.gather(*programs)
    else:
        async with asyncio.TaskGroup() as group:
            for running in programs:
                group.create_task(running)


@job("thread")
async def thread(ctx, payload):
    Path(payload).write_text(str(int("WORKER_TOKEN" in os.environ)))
    await asyncio.to_thread(time.sleep, 600)


@job("poison")
async def poison(ctx, payload):
    await asyncio.sleep(0.05)
    os._exit(9)


@job("blocking.once", rerun=False, max_attempts=1)
def blocking_once(ctx, payload):
    Path(payload).write_text(str(os.getpid()))
    time.sleep(600)
