"""What a worker takes, and when."""

import asyncio
import collections

import pytest
from support import becomes, pids_in, relay, run, until, working

from app.client import NewJob
from app.errors import StartupError


async def online(client, count):
    async def enough():
        workers = [worker for worker in (await client.stats()).workers if worker.online]
        return len(workers) == count and workers

    return await until(enough)


def most_at_once(jobs):
    return max(
        sum(a <= start < b for a, b in (j.result for j in jobs))
        for start, _ in (j.result for j in jobs)
    )


async def test_the_semaphore_bounds_what_runs_even_when_jobs_are_claimed_ahead(both):
    async with both(worker_concurrency=3) as client:
        ids = await client.enqueue_many([NewJob("sleep", {"seconds": 0.01})] * 100)
        jobs = [await client.wait(job_id) for job_id in ids]
    assert most_at_once(jobs) == 3


@pytest.mark.parametrize("in_one_batch", [True, False])
async def test_four_slow_jobs_on_two_idle_workers_of_two_all_start_at_once(start_web, in_one_batch):
    async with (
        start_web() as web,
        working(web.url, worker_concurrency=2, worker_name="one"),
        working(web.url, worker_concurrency=2, worker_name="two"),
    ):
        await online(web.client, 2)
        four = [NewJob("sleep", {"seconds": 2})] * 4
        if in_one_batch:
            ids = await web.client.enqueue_many(four)
        else:
            ids = [(await web.client.submit(job)).id for job in four]
        jobs = [await web.client.wait(job_id) for job_id in ids]
    assert most_at_once(jobs) == 4
    assert collections.Counter(job.worker for job in jobs) == {"one": 2, "two": 2}


async def test_jobs_that_turn_out_slow_are_handed_back_for_an_idle_worker(start_web, tmp_path):
    async with start_web() as web, working(web.url, worker_concurrency=1):
        (tmp_path / "open").touch()
        await run(web.client, "gate", {"file": f"{tmp_path}/open"})
        ids = await web.client.enqueue_many([NewJob("gate", {"file": f"{tmp_path}/shut"})] * 4)
        await becomes(web.client, ids[-1], "running")  # Claimed ahead, as the type was quick.
        async with working(web.url, worker_concurrency=3):
            await pids_in(tmp_path / "shut.starts", 4)
            (tmp_path / "shut").touch()
            jobs = [await web.client.wait(job_id) for job_id in ids]
    assert [(job.attempts, len(job.history)) for job in jobs] == [(1, 1)] * 4


async def test_one_slot_runs_quick_jobs_in_the_queues_order(both, tmp_path):
    async with both(worker_concurrency=1) as client:
        file = tmp_path / "order"
        ids = await client.enqueue_many(
            NewJob("note", str(file), priority=n % 3) for n in range(3000)
        )
        assert await pids_in(file, 3000) == ids[0::3] + ids[1::3] + ids[2::3]


async def test_a_small_group_gets_one_of_the_next_free_slots(both):
    async with both(worker_concurrency=2) as client:
        ids = await client.enqueue_many([NewJob("sleep", {"seconds": 0.3}, group="big")] * 10_000)
        await becomes(client, ids[1], "running")
        assert (await run(client, "noop", group="small")).status == "done"
        assert (await client.stats()).jobs["done"] <= 7


async def test_a_worker_offers_only_what_it_can_run_and_says_why(start_web, caplog):
    async with start_web() as web, working(web.url, worker_queues="a, b"):
        (worker,) = await online(web.client, 1)
        skipped = await web.client.enqueue("not.installed", queue="a")
        elsewhere = await web.client.enqueue("noop", queue="c")
        assert (await run(web.client, "noop", queue="b")).status == "done"
        for job_id in (skipped, elsewhere):
            assert (await web.client.get(job_id)).waiting_for.startswith("no online worker runs")
    assert {"cat", "not.installed", "external"} & set(worker.types) == {"cat"}
    assert "skipping not.installed: a-program-that-nobody-has is not on PATH" in caplog.text


async def test_worker_types_narrows_the_offer_and_is_checked(start_web):
    async with start_web() as web:
        async with working(web.url, worker_types="echo", worker_name="home"):
            assert (await online(web.client, 1))[0].types == ["echo"]
        waiting = await web.client.get(await web.client.enqueue("echo"))
        assert "home last seen" in waiting.waiting_for
        with pytest.raises(StartupError, match=r'WORKER_TYPES.*did you mean "echo"'):
            async with working(web.url, worker_types="ecko"):
                pass


async def test_a_definition_that_differs_from_the_webs_is_shown(start_web, tmp_path):
    (tmp_path / "jobs.toml").write_text('[jobs.cat]\nrun = ["cat"]')
    async with start_web() as web, working(web.url, app_jobs=tmp_path / "jobs.toml"):
        assert (await online(web.client, 1))[0].drift == ["cat"]


async def test_an_idle_worker_parks_one_claim_and_sends_nothing_else(start_web):
    requests = []

    async def count(path, body, forward):
        requests.append((path, body))
        return await forward()

    async with start_web() as web, relay(web.url, count) as url, working(url):
        await until(lambda: len(requests) == 3)
        await asyncio.sleep(1)
        assert [path for path, _ in requests] == ["/worker/heartbeat"] * 2 + ["/worker/claims"]
        assert b'"wait":20.0' in requests[2][1]
