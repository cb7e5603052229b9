"""Whether size or time wears the service down: a full database, many idle workers, a long load."""

import asyncio
import contextlib
import resource
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

import asyncpg
import msgspec
import psutil
from stack import Stack, new_stack
from workloads import CONCURRENCY, Figures, expect, payload

from app.client import NewJob
from app.limits import MIB
from app.protocol import VERSION, ClaimRequest
from app.tasks import background, task_group
from app.transport import Transport
from app.wire import MAX_WAIT_S

FILL_AT_ONCE = 500_000
PRODUCERS = 4
BATCH_JOBS = 100

_NEW_JOBS = """
    WITH new AS (
        INSERT INTO towline.jobs (timeout_s, max_attempts, priority, type, queue, payload)
        SELECT 600, 3, 5, $1, 'default', $2 FROM generate_series(1, $3) RETURNING *)
"""
_FINISHED = """
    INSERT INTO towline.finished (job_id, token, started_at, attempts, status, worker)
    SELECT id, id, now(), 1, 'done', 'gone' FROM new
"""
_WAITING = """
    INSERT INTO towline.ready (job_id, seat, attempts, payload_bytes, priority, type, queue)
    SELECT id, towline.seat(group_name), 0, octet_length(payload), priority, type, queue FROM new
"""


@dataclass(frozen=True)
class Sizes:
    scale: float  # Of every count here.
    turns: int
    seconds: float

    def of(self, count: int) -> int:
        return max(round(count * self.scale), 1)


async def full_database(dsn: str, sizes: Sizes) -> Figures:
    finished, waiting = sizes.of(5_000_000), sizes.of(1_000_000)
    taken: dict[tuple[str, str], list[float]] = defaultdict(list)
    async with new_stack(dsn) as empty, new_stack(dsn) as full:
        await fill(full, finished, waiting)
        turns = [("empty", empty), ("full", full)]
        for _ in range(sizes.turns):
            for figure, measure in {"pickup p50, ms": _pickup, "drain, jobs/s": _drain}.items():
                await empty.db.execute("TRUNCATE towline.jobs, towline.finished, towline.tallies")
                for name, stack in turns:
                    taken[figure, name].append(await measure(stack, sizes))
            turns.reverse()
        expect("jobs still waiting", (await full.client.stats()).jobs["queued"], waiting)
    figures: Figures = {"jobs finished": finished, "jobs waiting": waiting}
    for figure in dict.fromkeys(figure for figure, _ in taken):
        medians = {name: statistics.median(taken[figure, name]) for name in ("empty", "full")}
        figures |= _compared(figure, medians)
    return figures


def _compared(figure: str, pair: dict[str, float]) -> Figures:
    (base, base_value), (other, other_value) = pair.items()
    figures = {f"{figure}: {name}": value for name, value in pair.items()}
    return figures | {f"{figure}: {other} / {base}": other_value / base_value}


async def fill(stack: Stack, finished: int, waiting: int) -> None:
    text = msgspec.json.encode(payload()).decode()
    for job_type, jobs, state in (
        ("bench.noop", finished, _FINISHED),
        ("bench.absent", waiting, _WAITING),
    ):
        for start in range(0, jobs, FILL_AT_ONCE):
            await stack.db.execute(
                _NEW_JOBS + state, job_type, text, min(FILL_AT_ONCE, jobs - start)
            )
    # So that no turn pays for the fill.
    await stack.db.execute("VACUUM ANALYZE")
    with contextlib.suppress(asyncpg.InsufficientPrivilegeError):
        await stack.db.execute("CHECKPOINT")
    counts = (await stack.client.stats()).jobs
    expect("jobs finished", counts["done"], finished)
    expect("jobs waiting", counts["queued"], waiting)


async def _of_jobs(stack: Stack, ids: list[int], figure: str) -> float:
    """Waits for these jobs, which are the newest, and returns an aggregate of their ends."""
    rows = "FROM towline.finished WHERE job_id >= $1 AND status = 'done' AND attempts = 1"
    await stack.client.wait(ids[-1], timeout=300)
    async with asyncio.timeout(30):
        while await stack.db.fetchval(f"SELECT count(*) {rows}", ids[0]) != len(ids):
            await asyncio.sleep(0.1)
    return float(await stack.db.fetchval(f"SELECT {figure} {rows}", ids[0]))


async def _pickup(stack: Stack, sizes: Sizes, warm_up: int = 20) -> float:
    ids = []
    async with stack.worker(CONCURRENCY):
        await asyncio.sleep(1.5)
        for _ in range(warm_up + sizes.of(300)):
            ids.append(await stack.client.enqueue("bench.pickup", payload(time.monotonic())))
            await asyncio.sleep(0.02)
        median = "percentile_cont(0.5) WITHIN GROUP (ORDER BY result::float8)"
        return 1000 * await _of_jobs(stack, ids[warm_up:], median)


async def _drain(stack: Stack, sizes: Sizes) -> float:
    ids = []
    for _ in range(sizes.of(50)):
        ids += await stack.client.enqueue_many([NewJob("bench.noop", payload())] * 1000)
    await stack.db.execute("ANALYZE")
    async with stack.worker(CONCURRENCY):
        seconds = "extract(epoch FROM max(finished_at) - min(started_at))"
        return len(ids) / await _of_jobs(stack, ids, seconds)


def _rss_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / MIB


async def parked_claims(dsn: str, sizes: Sizes) -> Figures:
    """The pools grow on demand, so a tenth of the claims goes first, to show where they stop."""
    total = sizes.of(2000)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * total), hard))
    figures: Figures = {}
    claims: list[asyncio.Task[bytes]] = []
    async with new_stack(dsn) as stack:
        transport = Transport(stack.client.url, stack.environment["WORKER_TOKEN"])

        async def claim(instance: int) -> bytes:
            ask = ClaimRequest(VERSION, "idle", instance, 0, {"bench.noop": 1}, None, 1, MAX_WAIT_S)
            return await transport.request("POST", "/worker/claims", ask, silence_s=2 * MAX_WAIT_S)

        async with contextlib.AsyncExitStack() as closing, task_group() as group:
            closing.push_async_callback(transport.close)
            for count in (0, total // 10, total):
                claims += [group.create_task(claim(one)) for one in range(len(claims), count)]
                async with asyncio.timeout(MAX_WAIT_S):
                    while await stack.db.fetchval("SELECT count(*) FROM towline.workers") < count:
                        await asyncio.sleep(0.1)
                await asyncio.sleep(2)
                states = await stack.db.fetchval("""
                    SELECT array_agg(state) FROM pg_stat_activity WHERE pid <> pg_backend_pid()
                    AND datname = current_database() AND backend_type = 'client backend'
                """)
                expect("claims parked", sum(not one.done() for one in claims), count)
                figures[f"{count:,} parked: connections"] = len(states)
                figures[f"{count:,} parked: of those, idle"] = states.count("idle")
                figures[f"{count:,} parked: web's RSS, MB"] = _rss_mb(stack.web.pid)
            await stack.client.enqueue_many([NewJob("bench.noop", payload())] * total)
        expect("claims given a job", sum(b"bench.noop" in one.result() for one in claims), total)
    return figures


async def steady_load(dsn: str, sizes: Sizes) -> Figures:
    """Each producer waits for its last batch, so the rate is the service's and the queue short."""
    async with new_stack(dsn) as stack, stack.worker(CONCURRENCY) as worker:

        async def produce() -> None:
            while True:
                batch = [NewJob("bench.noop", payload())] * BATCH_JOBS
                await stack.client.wait((await stack.client.enqueue_many(batch))[-1])

        async def done_so_far() -> tuple[int, float]:
            return (await stack.client.stats()).jobs["done"], time.monotonic()

        async def fifth() -> Figures:
            before, started = await done_so_far()
            rss = defaultdict(list)
            for _ in range(20):
                await asyncio.sleep(sizes.seconds / 5 / 20)
                rss["web's RSS, MB"].append(_rss_mb(stack.web.pid))
                rss["worker's RSS, MB"].append(_rss_mb(worker.pid))
            after, ended = await done_so_far()
            medians = {figure: statistics.median(values) for figure, values in rss.items()}
            return {"jobs/s": (after - before) / (ended - started), **medians}

        async with background(**{f"producer {one}": produce() for one in range(PRODUCERS)}):
            await asyncio.sleep(3)  # The worker starts, and learns how quick these jobs are.
            first, *_, last = [await fifth() for _ in range(5)]
        counts = (await stack.client.stats()).jobs
        expect("jobs failed", counts["failed"], 0)
    figures: Figures = {"jobs done": counts["done"]}
    for figure in first:
        figures |= _compared(figure, {"first fifth": first[figure], "last fifth": last[figure]})
    return figures
