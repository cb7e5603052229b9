import asyncio
import contextlib
import random

import pytest
from support import becomes, outcomes, run, until, working

from app.client import NewJob
from app.web import chores, claims

LIMITS = """
    [jobs.seat]
    limit = 3
    backoff = 100
    [jobs.single]
    limit = 1
    backoff = 100
    [jobs.paced]
    rate = "4/s"
"""


@pytest.fixture
def no_polls(monkeypatch):
    """So that only a hint can wake anything."""
    for module in (chores, claims):
        monkeypatch.setattr(module, "POLL_EVERY_S", 60)


def batch_claim(web, number, types, budget):
    ask = {"protocol": 3, "worker": "w", "instance": 1, "number": number, "queues": None}
    costs = dict.fromkeys(types, 1)
    return web.post("/worker/claims", ask | {"costs": costs, "budget": budget, "wait": 0.2})


async def test_a_limit_is_exact_under_races_and_holds_up_no_other_type(start_web, office):
    held, most, done, chance = set(), 0, [], random.Random(1)
    jobs = [
        NewJob(("seat", "outside")[n % 2], group=f"g{n % 7}", priority=n % 3) for n in range(300)
    ]

    async def work(web):
        nonlocal most
        while len(done) < len(jobs):
            taken = (await batch_claim(web, 0, ["seat", "outside"], chance.randint(1, 9))).json
            held.update(job[0] for job in taken if job[2] == "seat")
            most = max(most, len(held))
            await asyncio.sleep(chance.random() / 100)
            held.difference_update(job[0] for job in taken)
            reports = [[*job[:2], "done"] for job in taken]
            await web.post("/worker/reports", {"protocol": 3, "reports": reports})
            done.extend(job[2] for job in taken)

    async with start_web(**office(LIMITS)) as one, start_web(**office(LIMITS)) as other:
        await one.client.enqueue_many(jobs)
        await asyncio.gather(*(work(web) for web in (one, other) * 6))
        assert (most, len(done)) == (3, 300)

        await one.client.enqueue_many([NewJob("seat")] * 50 + [NewJob("outside")] * 50)
        taken = (await batch_claim(one, 0, ["seat", "outside"], 40)).json
        assert [job[2] for job in taken] == ["seat"] * 3 + ["outside"] * 37


@pytest.mark.parametrize("end", ["result", "fail", "snooze", "cancel"])
async def test_a_parked_claim_wakes_when_a_limit_frees(start_web, office, sql, no_polls, end):
    async with start_web(**office(LIMITS)) as one, start_web(**office(LIMITS)) as other:
        first_id = await one.client.enqueue("single")
        first = await one.claim(types=["single"])
        parked = await other.park(sql, types=["single"])
        second_id = await other.client.enqueue("single")
        waiting_for = (await one.client.get(second_id)).waiting_for
        assert waiting_for == "the limit of 1 running at once for single"
        if end == "cancel":  # Its program may still have the licence, until its worker says.
            await one.client.cancel(first_id)
            assert await one.claim(types=["single"], wait=0.3) is None
        assert not parked.done()
        body = {"delay": 100} if end == "snooze" else {}
        await one.post(f"/worker/{first['id']}/{'fail' if end == 'cancel' else end}", body)
        assert (await asyncio.wait_for(parked, 10))["job_id"] == second_id


@pytest.mark.parametrize("event", ["sql", "delay", "resume", "step", "rate"])
async def test_a_parked_claim_wakes_for_whatever_else(start_web, office, sql, no_polls, event):
    name = "paced" if event == "rate" else "outside"
    async with start_web(**office(LIMITS)) as one, start_web(**office(LIMITS)) as other:
        if event == "resume":
            await one.client.pause(type=name)
            await one.client.enqueue(name)
        elif event == "rate":
            await one.client.enqueue_many([NewJob(name)] * 5)
            assert len((await batch_claim(one, 0, [name], 9)).json) == 4
        parked = asyncio.create_task(other.claim(types=[name], wait=20))
        await asyncio.sleep(0.2)
        if event == "sql":
            await sql.fetchval("SELECT towline.enqueue($1)", name)
        elif event == "delay":
            await sql.fetchval("SELECT towline.enqueue($1, delay => 0.2)", name)
        elif event == "resume":
            await one.client.resume(type=name)
        elif event == "step":
            await one.post("/v1/jobs", {"type": "web.do", "then": [{"type": name}]})
        assert (await asyncio.wait_for(parked, 10))["type"] == name


async def test_no_second_has_more_starts_than_the_rate(start_web, office, sql):
    toml = '[jobs.noop]\nrate = "10/s"'
    async with contextlib.AsyncExitStack() as stack:
        webs = [await stack.enter_async_context(start_web(**office(toml))) for _ in range(2)]
        for web in webs:
            await stack.enter_async_context(working(web.url, app_jobs=office(toml)["app_jobs"]))
        ids = [await webs[n % 2].client.enqueue("noop") for n in range(5)]
        await asyncio.sleep(0.6)
        ids += await webs[0].client.enqueue_many([NewJob("noop")] * 25)
        await webs[0].client.wait(ids[-1], timeout=15)
    most = await sql.fetchval(
        """
        SELECT max((SELECT sum(count_after - count_before) FROM towline.starts b
                    WHERE b.at >= a.at AND b.at < a.at + interval '1 second'))
        FROM towline.starts a
        """
    )
    span = await sql.fetchval("SELECT max(started_at) - min(started_at) FROM towline.finished")
    assert most == 10 and span.total_seconds() > 2


async def test_jobs_that_go_back_unstarted_use_up_none_of_the_rate(start_web, office):
    async with start_web(**office('[jobs.hourly]\nrate = "6/h"')) as web:
        await web.client.enqueue_many([NewJob("hourly")] * 20)
        first, _ = [(await batch_claim(web, 0, ["hourly"], jobs)).json for jobs in (4, 1)]
        reports = [[*job[:2], "returned"] for job in first[1:]]
        for _ in range(2):
            await web.post("/worker/reports", {"protocol": 3, "reports": reports})
        assert len((await batch_claim(web, 0, ["hourly"], 20)).json) == 4


async def test_a_destination_has_a_rate_too(start_web, office, crm):
    async with start_web(**office('[destinations.api]\nurl = "CRM_URL"\nrate = "2/h"')) as web:
        await web.client.enqueue_many([NewJob("web.do", notify="api")] * 3)
        await until(lambda: len(crm.received) == 2)

        async def held_back():
            return (await web.client.jobs(type="send:api", status="queued")).jobs

        assert (await until(held_back))[0].waiting_for == "the rate limit of 2/h for send:api"
    async with start_web(**office('[destinations.api]\nurl = "CRM_URL"\nrate = "2/h"')):
        await asyncio.sleep(0.3)  # A restart does not refill it.
    assert len(crm.received) == 2


@pytest.mark.parametrize("name", ["snooze.web", "snooze.async", "snooze.plain"])
async def test_a_snooze_spends_no_attempt(both_in_office, tmp_path, sql, name):
    ready = tmp_path / "ready"
    async with both_in_office() as client:
        job_id = await client.enqueue(name, {"until": str(ready), "seconds": 100})

        async def snoozing():
            job = await client.get(job_id)
            return job.run_at and job

        job = await until(snoozing)
        assert (job.run_at - job.history[0].finished_at).total_seconds() == 100
        assert job.attempts == 0 and job.waiting_for.startswith("the end of its snooze, at 20")

        job_id = await client.enqueue(name, {"until": str(ready), "seconds": 0})
        kept = "SELECT count(*) >= 10 FROM towline.past_attempts WHERE job_id = $1"
        await until(lambda: sql.fetchval(kept, job_id))
        await asyncio.sleep(0.2)
        ready.touch()
        job = await becomes(client, job_id, "done")
        assert (job.result, outcomes(job)) == (1, ["snoozed"] * 10 + ["done"])
        bad = await run(client, name, {"until": "/nowhere", "seconds": -1})
        assert bad.status == "done"  # The handler's own `except Exception` took the JobError.


async def test_a_job_says_when_its_worker_was_last_seen(start_web, office, sql):
    async with start_web(**office()) as web:
        job_id = await web.client.enqueue(
            "doc.index", files={"source": (await web.client.upload(b"x")).id}
        )
        assert (await web.client.get(job_id)).waiting_for == "no online worker runs doc.index"
        await sql.execute(
            "INSERT INTO towline.workers (instance, name, types, seen_at) "
            "VALUES (1, 'office-pc', '{doc.index}', now() - interval '190 minutes')"
        )
        assert (await web.client.get(job_id)).waiting_for == (
            "no online worker runs doc.index (office-pc last seen 3 h ago)"
        )
