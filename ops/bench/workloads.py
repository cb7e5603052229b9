"""Towline's side of each workload. Each checks in the database that what it counted is there."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
import psutil
from stack import HERE, Stack

from app.client import NewJob

Figures = dict[str, float]
CONCURRENCY = 24
PROGRAM_CONCURRENCY = 8
PRODUCERS = 64
WARM_UP_S = 0.5
ENQUEUE_S = 3
IDLE_S = 61


def payload(sent: float = 0) -> dict[str, Any]:
    return {"sent": sent, "pad": "x" * 80}


def expect(what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise RuntimeError(f"{what}: {found:,}, where {wanted:,} were counted")


async def _count(stack: Stack, rows: str) -> int:
    count: int = await stack.db.fetchval(f"SELECT count(*) FROM towline.{rows}")
    return count


async def _expect_all_done(stack: Stack, jobs: int) -> None:
    done = await _count(stack, "finished WHERE status = 'done' AND attempts = 1")
    expect("jobs done at their first attempt", done, jobs)
    expect("other attempts", await _count(stack, "past_attempts"), 0)


async def watch_until_finished(stack: Stack, jobs: int) -> datetime:
    """Looks seldom while the end is far off, to leave the run undisturbed, then every 5 ms."""
    before, before_at, pause_s = 0, datetime.now(UTC), 0.1
    while True:
        await asyncio.sleep(pause_s)
        finished, at = await stack.db.fetchrow(
            "SELECT coalesce(sum(jobs), 0)::bigint, clock_timestamp() FROM towline.tallies"
        )
        if finished >= jobs:
            return at
        if not before:
            before, before_at = finished, at
        elif finished > before:
            left_s = (jobs - finished) * (at - before_at).total_seconds() / (finished - before)
            pause_s = min(max((left_s - 0.25) / 2, 0.005), 0.25)


async def _drain(stack: Stack, job_type: str, jobs: int, concurrency: int, groups: int) -> Figures:
    for start in range(0, jobs, 1000):
        await stack.client.enqueue_many(
            NewJob(job_type, payload(), group=f"g{number % groups}" if groups else None)
            for number in range(start, min(start + 1000, jobs))
        )
    await stack.db.execute("ANALYZE")
    async with stack.worker(concurrency):
        ended_at = await watch_until_finished(stack, jobs)
    await _expect_all_done(stack, jobs)
    first_claim_at = await stack.db.fetchval("SELECT min(started_at) FROM towline.finished")
    return {"jobs_per_s": jobs / (ended_at - first_claim_at).total_seconds()}


async def drain(stack: Stack, jobs: int = 50_000, groups: int = 0) -> Figures:
    return await _drain(stack, "bench.noop", jobs, CONCURRENCY, groups)


async def programs(stack: Stack) -> Figures:
    return await _drain(stack, "bench.true", 3000, PROGRAM_CONCURRENCY, groups=0)


async def _produce(stack: Stack, producers: int, call: Callable[[], Awaitable[int]]) -> Figures:
    async def producer(until: float) -> int:
        jobs = 0
        while time.monotonic() < until:
            jobs += await call()
        return jobs

    async def burst(seconds: float) -> int:
        until = time.monotonic() + seconds
        return sum(await asyncio.gather(*(producer(until) for _ in range(producers))))

    warm_up = await burst(WARM_UP_S)
    started = time.monotonic()
    jobs = await burst(ENQUEUE_S)
    seconds = time.monotonic() - started
    expect("jobs stored", await _count(stack, "ready"), warm_up + jobs)
    return {"jobs_per_s": jobs / seconds}


async def enqueue_from_client(stack: Stack) -> Figures:
    async def call() -> int:
        await stack.client.enqueue("bench.noop", payload())
        return 1

    return await _produce(stack, PRODUCERS, call)


async def enqueue_batches(stack: Stack) -> Figures:
    async def call() -> int:
        jobs = [NewJob("bench.noop", payload()) for _ in range(1000)]
        return len(await stack.client.enqueue_many(jobs))

    return await _produce(stack, 1, call)


async def enqueue_from_wrk(stack: Stack) -> Figures:
    body = msgspec.json.encode(NewJob("bench.noop", payload())).decode()
    header = f"Authorization: Bearer {stack.client.token}"
    return {"jobs_per_s": await post_with_wrk(stack, "/v1/jobs", body, header)}


async def post_with_wrk(
    stack: Stack, path: str, body: str, header: str, unique_header: str = ""
) -> float:
    """Requests a second, each of which has made a job."""
    acknowledged = 0
    for seconds in (1, ENQUEUE_S):  # wrk's shortest run is a second.
        wrk = await asyncio.create_subprocess_exec(
            *f"wrk --threads 1 --connections {PRODUCERS} --duration {seconds} --script".split(),
            HERE / "enqueue.lua",
            *("--header", header, stack.client.url + path),
            env=os.environ
            | {
                "BENCH_BODY": body,
                "BENCH_UNIQUE_HEADER": unique_header,
                "BENCH_SEED": str(seconds),
            },
            stdout=asyncio.subprocess.PIPE,
        )
        run = json.loads((await wrk.communicate())[0].splitlines()[-1])
        expect("errors", run["errors"], 0)
        acknowledged += run["requests"]
    # At the end of each run, wrk hangs up on the requests that it has in flight.
    stored = await _count(stack, "ready")
    if not acknowledged <= stored <= acknowledged + 2 * PRODUCERS:
        expect("jobs stored", stored, acknowledged)
    return float(run["requests"] / run["seconds"])


async def pickup(stack: Stack, jobs: int = 300, warm_up: int = 20) -> Figures:
    async with stack.worker(CONCURRENCY):
        await asyncio.sleep(1.5)
        for _ in range(warm_up + jobs):
            await stack.client.enqueue("bench.pickup", payload(time.monotonic()))
            await asyncio.sleep(0.02)
    await _expect_all_done(stack, warm_up + jobs)
    rows = await stack.db.fetch("SELECT result::float8 FROM towline.finished ORDER BY job_id")
    waits = sorted(row[0] for row in rows[warm_up:])
    return {f"p{p}_ms": waits[(jobs - 1) * p // 100] * 1000 for p in (50, 99)}


async def idle_memory(stack: Stack) -> Figures:
    async with stack.worker(CONCURRENCY) as worker:
        await asyncio.sleep(3)
        process = psutil.Process(worker.pid)
        family = [process, *process.children(recursive=True)]
        rss = sum(member.memory_info().rss for member in family)
        expect("workers online", sum(w.online for w in (await stack.client.stats()).workers), 1)
    return {"rss_mb": rss / 2**20}


async def idle_requests(stack: Stack) -> Figures:
    """Counts through a relay, from 3 s after the worker's start."""
    requests = 0

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal requests
        while data := await reader.read(2**16):
            requests += data.startswith(b"POST ")
            writer.write(data)
        writer.close()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        port = int(stack.client.url.rpartition(":")[2])
        web_reader, web_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, web_writer), pipe(web_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with stack.worker(CONCURRENCY, url):
            await asyncio.sleep(3)
            requests = 0
            await asyncio.sleep(IDLE_S)
            return {"seconds_per_request": IDLE_S / requests}
