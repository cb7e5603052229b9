import asyncio
import collections
import json
import random

import pytest

from app.queue import attempts, jobs, pauses
from app.queue.attempts import Claim, Turns
from app.queue.enqueue import JobRow, enqueue


def row(type="a", queue="default", priority=5, group=None, payload="{}", delay=None):
    return JobRow(type, queue, priority, 3, 600, group, None, None, delay, payload=payload)


async def add(db, *rows):
    return (await enqueue(db, rows)).ids


async def take(db, budget=1000, *, costs=None, queues=None, turns=None, max_bytes=2**23):
    claim = Claim("w", 1, 1, costs or {"a": 1, "b": 1}, queues, budget, 1000)
    return await attempts.claim(db, claim, turns or Turns(), max_bytes)


def ids(claimed):
    return [job.job_id for job in claimed]


@pytest.mark.parametrize("at_a_time", [1, 7, 1000])
async def test_lower_priority_first_then_oldest_across_types_and_queues(db, at_a_time):
    pick = random.Random(1).choice
    rows = [row(pick("ab"), pick("xyz"), pick([0, 5, 255])) for _ in range(100)]
    priorities = dict(zip(await add(db, *rows), (job.priority for job in rows), strict=True))
    order = []
    while claimed := await take(db, at_a_time):
        assert len(claimed) == min(at_a_time, 100 - len(order))
        order += ids(claimed)
    assert order == sorted(priorities, key=lambda job_id: (priorities[job_id], job_id))


@pytest.mark.parametrize("at_a_time", [1, 2, 5, 1000])
async def test_groups_take_turns_and_each_keeps_its_order(db, at_a_time):
    groups = ["x", "y", None]
    await add(db, *(row("ab"[i % 2], group=group) for group in groups for i in range(10)))
    turns, order = Turns(), []
    while claimed := await take(db, at_a_time, turns=turns):
        order += claimed
    assert [job.group for job in order] == [job.group for job in order[:3]] * 10
    for group in groups:
        own = ids(job for job in order if job.group == group)
        assert own == sorted(own)
        assert len(own) == 10


@pytest.mark.parametrize("small", ["a", "m", "z", None])
async def test_one_job_is_not_kept_behind_another_groups_ten_thousand(db, small):
    await add(db, *[row(group="big")] * 10_000)
    turns = Turns()
    assert len(await take(db, 8, turns=turns)) == 8  # Alone, a group may use every slot.
    assert await add(db, row(group=small)) == ids(await take(db, 1, turns=turns))


async def test_urgent_jobs_do_not_disturb_the_turns_below_them(db):
    await add(db, *(row(group=group) for group in "xyz" * 4))
    turns, served = Turns(), []
    for _ in range(6):
        await add(db, row(priority=0, group="urgent"))
        served += [job.group for job in await take(db, 2, turns=turns)]
    assert collections.Counter(served) == {"urgent": 6, "x": 2, "y": 2, "z": 2}


async def test_a_claim_takes_only_its_types_and_queues(db):
    wanted, *_ = await add(db, row("a", "x"), row("b", "x"), row("a", "y"))
    assert ids(await take(db, costs={"a": 1}, queues=["x"])) == [wanted]


async def test_slow_jobs_use_up_the_budget_sooner_than_quick_ones(db):
    queued = await add(db, *(row(job_type) for job_type in "aaaabaaaabaaaa"))
    assert ids(await take(db, 2.25, costs={"a": 0.125, "b": 1})) == queued[:10]


async def test_a_claim_is_bounded_in_bytes_but_always_takes_one(db):
    await add(db, *[row(payload=json.dumps("x" * 998))] * 10)
    assert len(await take(db, max_bytes=3000)) == 3
    assert len(await take(db, max_bytes=10)) == 1
    assert len(await take(db)) == 6


@pytest.mark.parametrize(("scope", "name"), [("type", "b"), ("queue", "x"), ("group", "g")])
async def test_paused_jobs_wait_and_block_nobody(db, scope, name):
    held, free = await add(db, row("b", "x", 0, "g"), row(priority=9))
    await pauses.pause(db, scope, name)
    assert ids(await take(db)) == [free]
    await pauses.resume(db, scope, name)
    assert ids(await take(db)) == [held]


async def test_a_job_put_back_keeps_its_place_and_its_attempts(db):
    first, _ = await add(db, row(), row())
    (job,) = await take(db, 1)
    await attempts.end_attempts(db, [(first, job.token, "returned", None, None, 0)])
    assert (await jobs.get(db, first)).history == []
    (again,) = await take(db, 1)
    assert (again.job_id, again.attempt) == (first, 1)
    assert again.token != job.token


CLAIM = """
    SELECT * FROM towline.claim(
        '{a,b}', '{1,1}', NULL, $1, 1000, 1000000, '{}', 1, 1, 1, 'w', NULL)
"""


@pytest.mark.parametrize("groups", [1, 100])
async def test_a_claim_locks_only_what_it_takes_and_passes_over_locks(db, sql, groups):
    queued = await add(db, *(row("ab"[i % 2], group=f"g{i % groups}") for i in range(100)))
    async with sql.transaction():
        first = [job["job_id"] for job in await sql.fetch(CLAIM, 31)]
        second = ids(await take(db, 1))
        rest = ids(await take(db))
    assert (len(first), len(second)) == (31, 1)
    assert sorted(first + second + rest) == queued


async def test_concurrent_claims_share_no_job(db):
    queued = await add(db, *(row(group=f"g{i % 50}", priority=i % 3) for i in range(3000)))

    async def drain():
        taken = []
        while claimed := await take(db, 17):
            taken += ids(claimed)
        return taken

    drained = await asyncio.gather(*(drain() for _ in range(6)))
    assert sorted(job_id for taken in drained for job_id in taken) == queued


async def pages_read(sql, jobs_expected=1):
    """By one claim, which is rolled back. The first run loads the catalogs."""
    for _ in range(2):
        transaction = sql.transaction()
        await transaction.start()
        explained = await sql.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {CLAIM}", 8)
        await transaction.rollback()
    plan = json.loads(explained)[0]["Plan"]
    assert plan["Actual Rows"] == jobs_expected
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


async def test_a_million_jobs_that_cannot_run_cost_a_claim_nothing(db, sql):
    await pauses.pause(db, "type", "b")
    await pauses.pause(db, "queue", "held")
    await pauses.pause(db, "group", "held")
    await add(db, row(priority=9))
    # This connection plans the claim now, and keeps that plan for the full tables.
    await sql.execute("VACUUM ANALYZE")
    for table in ("ready", "jobs"):
        await sql.execute(f"ALTER TABLE towline.{table} SET (autovacuum_enabled = false)")
    when_empty = await pages_read(sql)
    for ahead in (row("b"), row(queue="held"), row(group="held"), row("absent"), row(delay=3600)):
        await add(db, *[ahead] * 200_000)
    assert await pages_read(sql) <= 4 * when_empty
    await sql.execute("ANALYZE")
    assert await pages_read(sql) <= 4 * when_empty


async def test_a_claims_cost_does_not_grow_with_the_number_of_groups(db, sql):
    await add(db, *(row(group=f"g{i % 10}") for i in range(20_000)))
    with_few = await pages_read(sql, 8)
    await add(db, *(row(group=f"h{i}") for i in range(10_000)))
    assert await pages_read(sql, 8) <= 1.5 * with_few
