"""Each feature in use, on inputs that the headline workloads leave out."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from typing import Any

import asyncpg
from stack import HERE, Stack, new_stack
from workloads import CONCURRENCY, Figures, expect, payload, watch_until_finished

from app.client import NewJob, NewStep
from app.jobs.registry import load_registry
from app.settings import WorkerSettings
from app.tasks import background, each
from app.worker.worker import Worker

ONE_WAY_S = 0.05


def _sized(size: int) -> Callable[[int], NewJob]:
    rows = [{"line": n, "text": f"{n * 7919:x} " * 6} for n in range(size // 55)]
    return lambda _: NewJob("bench.noop", {"rows": rows})


# For each: how many jobs are posted, how to make the nth, and how many jobs each leads to in all.
KINDS: dict[str, tuple[int, Callable[[int], NewJob], int]] = {
    "100 B": (50_000, lambda n: NewJob("bench.noop", payload()), 1),
    "10 KB": (10_000, _sized(10_000), 1),
    "1 MB": (200, _sized(1_000_000), 1),
    "keys": (50_000, lambda n: NewJob("bench.noop", payload(), key=f"{n * 7919 % 65537}"), 1),
    "delays": (50_000, lambda n: NewJob("bench.noop", payload(), delay=0.001 + n % 7 / 100), 1),
    "priorities": (50_000, lambda n: NewJob("bench.noop", payload(), priority=n % 200), 1),
    "7 groups": (50_000, lambda n: NewJob("bench.noop", payload(), group=f"g{n % 7}"), 1),
    "limit 50": (10_000, lambda n: NewJob("bench.limited", payload()), 1),
    "decisions": (5000, lambda n: NewJob("bench.decided", payload()), 2),
    "chains of 3": (5000, lambda n: NewJob("bench.noop", {}, then=[NewStep("bench.noop")] * 2), 3),
}


async def _post(stack: Stack, jobs: int, make: Callable[[int], NewJob]) -> None:
    step = min(1000, jobs // 20)
    for start in range(0, jobs, step):
        await stack.client.enqueue_many(map(make, range(start, start + step)))


async def _rate_until(stack: Stack, jobs: int, since: datetime | None = None) -> float:
    ended_at = await watch_until_finished(stack, jobs)
    done, first = await stack.db.fetchrow(
        "SELECT count(*), min(started_at) FROM towline.finished WHERE status = 'done'"
    )
    expect("jobs done", done, jobs)
    return jobs / (ended_at - (since or first)).total_seconds()


async def kinds_of_job(dsn: str) -> Figures:
    figures = {}
    for name, (jobs, make, each_makes) in KINDS.items():
        async with new_stack(dsn) as stack:
            started = time.monotonic()
            await _post(stack, jobs, make)
            figures[f"{name}: posted a second"] = jobs / (time.monotonic() - started)
            async with stack.worker(CONCURRENCY):
                figures[f"{name}: done a second"] = await _rate_until(stack, jobs * each_makes)
    async with new_stack(dsn) as stack, stack.worker(CONCURRENCY):
        await asyncio.sleep(1.5)
        since = await stack.db.fetchval("SELECT now()")
        await _post(stack, 100_000, KINDS["100 B"][1])
        figures["posted and done at once, a second"] = await _rate_until(stack, 100_000, since)
    return figures


async def many_workers(dsn: str, jobs: int = 100_000) -> Figures:
    """They are real workers, all in this one process."""
    figures, registry = {}, load_registry([HERE / "jobs.py"])
    for count in (8, 200):
        async with new_stack(dsn) as stack:
            given = {"WEB_API_BASE": stack.client.url, "WORKER_CONCURRENCY": "4"}
            settings = WorkerSettings.read(stack.environment | given)
            await stack.client.pause(queue="default")
            await _post(stack, jobs, KINDS["100 B"][1])
            workers = [Worker(settings, registry) for _ in range(count)]
            running = asyncio.gather(*(worker.run() for worker in workers))
            await asyncio.gather(*(worker.connected.wait() for worker in workers))
            await stack.client.resume(queue="default")
            figures[f"{count} workers: done a second"] = await _rate_until(stack, jobs)
            for worker in workers:
                worker.stop()
            await running
    return figures


async def from_sql(dsn: str, jobs: int = 10_000) -> Figures:
    one = """SELECT towline.enqueue('bench.noop', '{"n": 1}')"""
    async with new_stack(dsn) as stack, asyncpg.create_pool(stack.database_url) as pool:
        started = time.monotonic()
        await each(range(jobs), lambda _: pool.execute(one), at_once=8)
        apart_s, started = time.monotonic() - started, time.monotonic()
        await pool.execute(f"{one} FROM generate_series(1, {jobs})")
        together_s = time.monotonic() - started
        expect("jobs stored", (await stack.client.stats()).jobs["queued"], 2 * jobs)
    return {"one a commit, a second": jobs / apart_s, "in one statement": jobs / together_s}


@contextlib.asynccontextmanager
async def _far_away(url: str) -> AsyncIterator[str]:
    """A relay that delays each direction, and does not narrow it."""
    loop = asyncio.get_running_loop()

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due, data = await on_the_way.get()
                await asyncio.sleep(due - loop.time())
                writer.write(data)

        async with background(deliver=deliver()):
            with contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    on_the_way.put_nowait((loop.time() + ONE_WAY_S, data))
            await asyncio.sleep(2 * ONE_WAY_S)
        writer.close()

    async def relay(reader: Any, writer: Any) -> None:
        far_reader, far = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        with contextlib.suppress(asyncio.CancelledError):  # At the end of the run.
            await asyncio.gather(pipe(reader, far), pipe(far_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def over_a_home_link(dsn: str, jobs: int = 800, slots: int = 8) -> Figures:
    async with new_stack(dsn) as stack, _far_away(stack.client.url) as url:
        await _post(stack, jobs, lambda _: NewJob("bench.sleep", 0.1))
        async with stack.worker(slots, url):
            await _rate_until(stack, jobs)
        busy = await stack.db.fetchval(
            """
            SELECT sum(r[2] - r[1]) / (max(r[2]) - min(r[1]))
            FROM (SELECT translate(result, '[]', '{}')::float8[] AS r FROM towline.finished) runs
            """
        )
    async with new_stack(dsn) as stack, _far_away(stack.client.url) as url:
        await _post(stack, 50_000, KINDS["100 B"][1])
        async with stack.worker(CONCURRENCY, url):
            rate = await _rate_until(stack, 50_000)
    return {"100 ms jobs: % of slots busy": 100 * busy / slots, "no-op jobs a second": rate}
