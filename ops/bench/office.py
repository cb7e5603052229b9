"""What the web does by itself: taking in hooks, and sending deliveries."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator

import msgspec
from rig.receiver import SECRET, Receiver, receiving
from stack import HERE, Stack, new_stack
from workloads import Figures, enqueue_from_wrk, expect, payload, post_with_wrk

from app.client import NewJob

DELIVERIES = 20_000


@contextlib.asynccontextmanager
async def office(dsn: str) -> AsyncIterator[tuple[Stack, Receiver]]:
    files = ",".join(str(HERE / name) for name in ("jobs.toml", "jobs.py", "office.toml"))
    async with (
        receiving() as receiver,
        new_stack(dsn, APP_JOBS=files, BENCH_RECEIVER=receiver.url, BENCH_SECRET=SECRET) as stack,
    ):
        yield stack, receiver


async def hooks(dsn: str) -> Figures:
    """Each has a random delivery id, as GitHub's have, so each is a keyed insert."""
    async with office(dsn) as (stack, _):
        plain = (await enqueue_from_wrk(stack))["jobs_per_s"]
    body = msgspec.json.encode(payload())
    signature = hmac.digest(SECRET.encode(), body, "sha256").hex()
    async with office(dsn) as (stack, _):
        rate = await post_with_wrk(
            stack,
            "/hooks/github",
            body.decode(),
            f"X-Hub-Signature-256: sha256={signature}",
            unique_header="X-GitHub-Delivery",
        )
    return {"hooks a second": rate, "single enqueues a second": plain, "share": rate / plain}


async def deliveries(dsn: str) -> Figures:
    """From a backlog; then with the jobs that they are about, each posted with `notify`."""
    async with office(dsn) as (stack, receiver):

        async def post() -> None:
            for _ in range(DELIVERIES // 1000):
                job = NewJob("bench.noop", payload(), notify="receiver")
                await stack.client.enqueue_many([job] * 1000)

        async def rate_until(received: int) -> float:
            since = await stack.db.fetchval("SELECT now()")
            while len(receiver.received) < received:
                await asyncio.sleep(0.01)
            first, last = await stack.db.fetchrow(
                "SELECT min(started_at), now() FROM towline.finished WHERE finished_at > $1", since
            )
            return DELIVERIES / (last - first).total_seconds()

        await stack.client.pause(type="send:receiver")
        await post()
        async with stack.worker(24):
            while (await stack.client.stats()).jobs["done"] < DELIVERIES:
                await asyncio.sleep(0.1)
        await stack.client.resume(type="send:receiver")
        alone = await rate_until(DELIVERIES)
        await post()
        async with stack.worker(24):
            whole = await rate_until(2 * DELIVERIES)
        expect("messages", len({one.id for one in receiver.received}), len(receiver.received))
    return {"deliveries a second": alone, "jobs run and notified a second": whole}
