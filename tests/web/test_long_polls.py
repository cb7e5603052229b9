"""With the slow polls off, only a hint can wake what is parked."""

import asyncio

import aiohttp
import pytest
from support import WORKER_TOKEN, until

from app.client import NewJob
from app.queue import attempts
from app.web import claims, endings

PROMPTLY_S = 10  # Half of a parked claim's wait.
BATCH_CLAIM = {"protocol": 2, "worker": "w", "instance": 1, "number": 0, "queues": None}
BATCH_CLAIM |= {"costs": {"noop": 1}, "budget": 1, "wait": 20}


@pytest.fixture(autouse=True)
def no_slow_poll(monkeypatch):
    monkeypatch.setattr(claims, "POLL_EVERY_S", 3600)
    monkeypatch.setattr(endings, "POLL_EVERY_S", 3600)


@pytest.fixture
def looks(monkeypatch):
    """What each claim statement found. `looks.after` runs once, between a look and its wait."""

    class Looks(list):
        after = None

    seen, real = Looks(), attempts.claim

    async def claim(*arguments):
        seen.append(jobs := await real(*arguments))
        if after := seen.after:
            seen.after = None
            await after()
        return jobs

    monkeypatch.setattr(attempts, "claim", claim)
    return seen


async def got(claim):
    return (await asyncio.wait_for(claim, PROMPTLY_S))["job_id"]


async def test_an_empty_claim_answers_at_once_or_after_its_wait(start_web):
    async with start_web() as web:
        assert await web.claim() is None
        assert await web.claim(wait=0.1) is None


async def test_a_new_job_is_handed_to_a_parked_claim_in_the_commit_that_stores_it(
    start_web, sql, looks
):
    async with start_web() as web:
        claim = await web.park(sql)
        looks.clear()
        job_id = await web.client.enqueue("external", {"a": 1}, key="k", meta=1, timeout=40)
        assert await got(claim) == job_id
        assert claim.result()["payload"] == {"a": 1}
        job = await web.client.get(job_id)
        assert (job.status, job.attempts, job.key, job.meta) == ("running", 1, "k", 1)
        assert job.started_at == job.created_at
        assert looks == []
        held_s = "SELECT extract(epoch FROM deadline - started_at) FROM towline.running"
        assert await sql.fetchval(held_s) == 100


async def test_a_job_that_arrives_between_an_empty_look_and_the_wait(start_web, looks):
    async with start_web() as web:
        await asyncio.sleep(0.2)  # The listener's first connection wakes everything.
        looks.after = lambda: web.client.enqueue("external")
        assert await got(web.claim(wait=20)) == 1
        assert looks[0] == []


async def test_a_delay_that_falls_due(start_web, sql):
    async with start_web() as web:
        claim = await web.park(sql)
        assert await web.client.enqueue("external", delay=0.2) == await got(claim)


async def test_a_pause_that_ends(start_web, sql):
    async with start_web() as web:
        await web.client.pause(queue="default")
        claim = await web.park(sql)
        job_id = await web.client.enqueue("external")
        assert (await web.client.get(job_id)).status == "queued"
        await web.client.resume(queue="default")
        assert await got(claim) == job_id


async def test_a_retry_by_backoff_and_by_hand(start_web, sql):
    async with start_web() as web:
        job_id = await web.client.enqueue("external", max_attempts=2)
        first, second = await web.claim(), await web.park(sql)
        await web.post(f"/worker/{first['id']}/fail", {})
        assert await got(second) == job_id
        await web.post(f"/worker/{second.result()['id']}/fail", {})
        third = await web.park(sql)
        await web.client.retry(job_id)
        assert await got(third) == job_id


async def test_hints_cross_between_web_processes_even_after_losing_listen(start_web, sql):
    async with start_web() as one, start_web() as other:
        for cut in (False, True):
            claim = await other.park(sql)
            if cut:
                listeners = await sql.fetch(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE application_name = 'towline listener'"
                )
                assert len(listeners) == 2
            job_id = await one.client.enqueue("external")
            assert await got(claim) == job_id
            waiting = asyncio.create_task(one.client.get(job_id, wait=100))
            await asyncio.sleep(0.1)
            await other.post(f"/worker/{claim.result()['id']}/result", {})
            assert (await asyncio.wait_for(waiting, PROMPTLY_S)).status == "done"


async def test_the_slow_poll_covers_a_lost_hint(start_web, sql, monkeypatch):
    monkeypatch.setattr(claims, "POLL_EVERY_S", 0.2)
    async with start_web() as web:
        await web.client.pause(type="external")
        job_id = await web.client.enqueue("external")
        claim = await web.park(sql)
        await sql.execute("DELETE FROM towline.pauses")
        assert await got(claim) == job_id


async def test_parked_claims_hold_no_connection_and_wake_only_as_needed(start_web, sql, looks):
    async with start_web() as web:
        parked = [asyncio.create_task(web.claim(wait=25)) for _ in range(50)]
        await until(lambda: len(looks) >= 50)
        await asyncio.sleep(0.5)  # Some look again, woken by the listener's first connection.
        busy = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        assert await sql.fetchval(busy) <= 22  # The pools, the listener, the ping and ours.
        looks.clear()
        await web.client.enqueue_many([NewJob("external")] * 3)
        served = []
        for claim in asyncio.as_completed(parked, timeout=PROMPTLY_S):
            served.append((await claim)["job_id"])
            if len(served) == 3:
                break
        assert sorted(served) == [1, 2, 3]
        assert len(looks) <= 4
    assert sum(job is None for job in await asyncio.gather(*parked)) == 47  # Answered at shutdown.


@pytest.mark.parametrize("count", [1, 2], ids=["by hand-off", "by claim"])
async def test_a_poller_that_has_gone_takes_no_job(start_web, sql, count):
    async with start_web() as web:
        gone, live = await web.park(sql), await web.park(sql)
        gone.cancel()
        await asyncio.sleep(0.1)
        job_id, *_ = await web.client.enqueue_many([NewJob("external")] * count)
        assert await got(live) == job_id
        assert live.result()["attempt"] == 1


async def test_a_poller_that_goes_while_its_claim_commits(start_web, looks):
    async with start_web() as web:
        job_id = await web.client.enqueue("external")
        hung_up = asyncio.Event()

        async def hang_up():
            gone.cancel()
            await asyncio.sleep(0.1)
            hung_up.set()

        looks.after = hang_up
        gone = asyncio.create_task(web.claim())
        await hung_up.wait()
        job = await asyncio.wait_for(web.claim(wait=20), PROMPTLY_S)
        assert (job["job_id"], job["attempt"]) == (job_id, 1)
        assert (await web.client.get(job_id)).history == []


async def test_a_database_error_after_a_claims_headers_went_out_breaks_its_answer(start_web, looks):
    async def fail():
        raise ConnectionError

    async with start_web() as web:
        await asyncio.sleep(0.2)  # The listener's first connection wakes everything.
        claim = asyncio.create_task(web.post("/worker/claims", BATCH_CLAIM))
        await until(lambda: looks)
        looks.after = fail
        await web.client.resume(queue="default")
        with pytest.raises(aiohttp.ClientPayloadError):
            await claim


async def test_a_parked_claims_answer_has_an_end_for_an_http_1_0_proxy(start_web):
    headers = {"Authorization": f"Bearer {WORKER_TOKEN}", "Connection": "keep-alive"}
    async with (
        start_web() as web,
        aiohttp.ClientSession(version=aiohttp.HttpVersion10, headers=headers) as session,
        session.post(f"{web.url}/worker/claims", json=BATCH_CLAIM | {"wait": 0.1}) as answer,
    ):
        assert await asyncio.wait_for(answer.read(), PROMPTLY_S) == b"[]"
