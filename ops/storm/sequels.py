"""Checks of what follows from jobs: chains, decisions, and deliveries to an unsteady receiver."""

import asyncio
import contextlib
import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import asyncpg
from aiohttp import web
from rig.receiver import SECRET, Received, Receiver
from standardwebhooks import Webhook

from storm.checks import Violation
from storm.orders import CHAIN_STEPS, Order


class Step(NamedTuple):
    id: int
    chain_id: int
    status: str
    result: Any


class Record(NamedTuple):
    steps: list[Step]  # Oldest first.
    ledger: Counter[int]  # How often a decision on each job has committed.
    unfinished: int


def make_unsteady(receiver: Receiver, rng: random.Random) -> None:
    """A fifth of the tries get an error, or no answer at all."""

    async def answer(request: web.BaseRequest) -> web.Response:
        roll, got = rng.random(), receiver.received[-1]
        Webhook(SECRET).verify(got.body, got.headers)  # Or a 500, and it is never taken.
        if roll < 0.1 and request.transport:
            request.transport.abort()
        got.taken = roll >= 0.2
        return web.Response(status=204 if got.taken else 503)

    receiver.answer = answer


async def settled_record(database_url: str, within_s: float) -> Record:
    db = await asyncpg.connect(database_url)
    unfinished = "SELECT count(*) FROM towline.job_status WHERE status IN ('queued', 'running')"
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while await db.fetchval(unfinished):
                    await asyncio.sleep(0.3)
        steps = await db.fetch(
            """
            SELECT id, chain_id, status, coalesce(result, 'null')
            FROM towline.job_status JOIN towline.links ON job_id = id
            WHERE type = 'chaos.step' ORDER BY id
            """
        )
        return Record(
            [Step(*row[:3], json.loads(row[3])) for row in steps],
            Counter(row[0] for row in await db.fetch("TABLE ledger")),
            await db.fetchval(unfinished),
        )
    finally:
        await db.close()


def check_sequels(
    orders: list[Order], record: Record, received: list[Received]
) -> Iterator[Violation]:
    if record.unfinished:
        yield Violation("every job ends", f"{record.unfinished} jobs are unfinished")
    bodies: dict[str, bytes] = {}
    for one in received:
        if bodies.setdefault(one.id, one.body) != one.body:
            yield Violation("one id, one message", f"{one.id} came with two bodies")
    told = defaultdict(list)  # By job: each message about it, once however often it came.
    for message_id in {one.id for one in received if one.taken}:
        message = json.loads(bodies[message_id])
        told[message["data"]["id"]].append(message)
    chains = defaultdict(list)
    for step in record.steps:
        chains[step.chain_id].append(step)
    for order in orders:
        if job := order.final:
            if order.chain:
                yield from _check_chain(job.id, job.result, chains[job.id], record.ledger, told)
            elif order.notify:
                ends = [
                    (one["type"], datetime.fromisoformat(one["timestamp"])) for one in told[job.id]
                ]
                if ends.count((f"job.{job.status}", job.finished_at)) != 1:
                    yield Violation("each end is told once", f"job {job.id}: {ends}")


def _check_chain(
    first_id: int, result: Any, steps: list[Step], ledger: Counter[int], told: dict[int, list[Any]]
) -> Iterator[Violation]:
    if [step.status for step in steps] != ["done"] * CHAIN_STEPS or told[first_id]:
        yield Violation("a chain has each step once", f"job {first_id}: {steps}, {told[first_id]}")
        return
    for step in steps:
        if step.result["after"] != result:
            yield Violation("a step gets the recorded result", f"{step} came after {result}")
        result = step.result
        if ledger[step.id] != 1:
            yield Violation("a decision commits once", f"{step}: {ledger[step.id]} times")
        wanted = ["decided", "job.done"] if step is steps[-1] else ["decided"]
        got = sorted((one["type"], one["data"]["result"] == result) for one in told[step.id])
        if got != [(kind, True) for kind in wanted]:
            yield Violation("each end is told once", f"{step}: {told[step.id]}")
