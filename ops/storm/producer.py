"""Posts the orders at a steady rate, follows each to its end, and writes down what it is told."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp

from app.client import Client, NewJob, NewStep, Refused
from app.tasks import each
from app.wire import ENDED, Job, JobSummary
from storm.orders import CHAIN_STEPS, Order

TICK_S = 0.05
AT_ONCE = 64


async def insist[T](call: Callable[[], Awaitable[T]]) -> T:
    """Tries until there is an answer other than "not now"."""
    while True:
        try:
            return await call()
        except Refused as refused:
            if refused.status != 503:
                raise
        except aiohttp.ClientError, OSError:
            pass
        await asyncio.sleep(random.uniform(0.1, 0.6))


class Producer:
    def __init__(self, client: Client, orders: list[Order], folder: Path) -> None:
        self._client, self._orders, self._folder = client, orders, folder
        self.complaints: list[str] = []
        # Without these, an outage would end with thousands of connections at once.
        self._posting, self._looking = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(AT_ONCE)

    async def run(self, seconds: float) -> None:
        """Returns once it has seen every job end."""
        loop = asyncio.get_running_loop()
        started, sent = loop.time(), 0
        async with asyncio.TaskGroup() as self._tasks:
            while sent < len(self._orders):
                await asyncio.sleep(TICK_S)
                due = self._orders[
                    sent : int((loop.time() - started) / seconds * len(self._orders))
                ]
                sent += len(due)
                quick = [order for order in due if order.type == "chaos.quick"]
                alone = [[order] for order in due if order.type != "chaos.quick"]
                for orders in filter(None, [quick, *alone]):
                    self._spawn(self._post(orders), orders[0])

    async def look_again(self) -> list[JobSummary]:
        """Reads every job and output once more, and returns all that the system lists."""

        async def look(order: Order) -> None:
            job = order.final = await insist(lambda: self._client.get(min(order.ids)))
            if output := job.files.get("copy"):
                path = await self._client.download(output.id, self._folder / order.key)
                wanted = job.result["run"].encode() + order.source()
                order.output_is_right = path.read_bytes() == wanted
                path.unlink()

        acknowledged = [order for order in self._orders if order.ids]
        await each(acknowledged, lambda one: self._noting(look(one), one), at_once=16)
        page = await insist(lambda: self._client.jobs(limit=1000))
        listed = page.jobs
        while cursor := page.cursor:
            page = await insist(lambda: self._client.jobs(limit=1000, cursor=cursor))
            listed += page.jobs
        return [job for job in listed if job.key]  # The others have followed from these.

    def _spawn(self, step: Awaitable[None], order: Order) -> None:
        self._tasks.create_task(self._noting(step, order))

    async def _noting(self, step: Awaitable[None], order: Order) -> None:
        try:
            await step
        except Refused as refused:
            self.complaints.append(f"a request about {order.key} {order.ids} got {refused}")

    async def _post(self, orders: list[Order]) -> None:
        async with self._posting:
            jobs = [await self._new_job(order) for order in orders]
            # Some go twice although they were answered, as from a producer that restarted.
            for _ in range(2 if orders[0].key.endswith("0") else 1):
                if len(jobs) == 1:
                    ids = [(await insist(lambda: self._client.submit(jobs[0]))).id]
                else:
                    ids = await insist(lambda: self._client.enqueue_many(jobs))
                for order, job_id in zip(orders, ids, strict=True):
                    order.ids.add(job_id)
        for order in orders:
            self._spawn(self._follow(order), order)

    async def _new_job(self, order: Order) -> NewJob:
        job = NewJob(order.type, order.payload, key=order.key)
        job.notify = "receiver" if order.notify else None
        job.then = [NewStep("chaos.step")] * CHAIN_STEPS if order.chain else None
        if order.source_bytes:
            job.files = {"source": (await insist(lambda: self._client.upload(order.source()))).id}
        return job

    async def _follow(self, order: Order) -> None:
        job_id = min(order.ids)

        def retry() -> Awaitable[Job]:
            order.retries_sent += 1
            return self._client.retry(job_id)

        if order.cancel_after_s is None:
            await asyncio.sleep(order.payload.get("seconds", 0) + 0.2)
        else:
            await asyncio.sleep(order.cancel_after_s)
            await _unless_too_late(lambda: self._client.cancel(job_id))
        order.seen = await self._end_of(job_id)
        if order.retry and order.seen.status != "done":
            order.retried, order.seen = order.seen, None
            await _unless_too_late(retry)
            order.seen = await self._end_of(job_id)

    async def _end_of(self, job_id: int) -> Job:
        while True:
            async with self._looking:
                job = await insist(lambda: self._client.get(job_id, wait=0.5))
            if job.status in ENDED:
                return job


async def _unless_too_late(call: Callable[[], Awaitable[Job]]) -> None:
    try:
        await insist(call)
    except Refused as refused:
        if refused.code not in ("already_ended", "not_retriable"):
            raise
