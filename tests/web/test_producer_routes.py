import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from support import becomes, run

from app.client import Client, NewJob, Refused
from app.wire import Pause


async def test_a_job_from_post_to_result(start_web):
    async with start_web() as web:
        job = {"type": "external", "payload": [1], "group": "g", "meta": {"row": 7}, "key": None}
        posted = await web.post("/v1/jobs", job)
        assert (posted.status, posted.json) == (202, {"id": 1})
        queued = (await web.get("/v1/jobs/1")).json
        assert queued.pop("created_at").endswith("Z")
        assert queued == {
            **job,
            "id": 1,
            "queue": "default",
            "priority": 5,
            "status": "queued",
            "attempts": 0,
            "max_attempts": 3,
            "timeout": 600,
            "waiting_for": "no online worker runs external",
            "notify": None,
            "parent": None,
            "chain": None,
            "children": [],
            "history": [],
            "progress": None,
            "name": None,
            **{name: {} for name in ("files", "inputs", "save_to")},
            **dict.fromkeys(["run_at", "started_at", "finished_at", "worker", "error", "result"]),
        }
        await web.post(f"/worker/{(await web.claim())['id']}/result", {"result": {"ok": 1}})
        done = await web.client.get(1)
        assert (done.status, done.attempts, done.result) == ("done", 1, {"ok": 1})
        assert [(a.attempt, a.outcome, a.worker) for a in done.history] == [(1, "done", "plain")]


async def test_json_comes_back_byte_for_byte(both, start_web):
    text = '{"big": 123456789012345678901234567890, "f": 1.10, "s": "\\u0000 ไทย 😀", "f": 2}'
    async with both(), start_web() as web:
        body = f'{{"type": "cat", "payload": {text}, "meta": {text}}}'
        await web.post("/v1/jobs", body.encode())
        assert (await web.get("/v1/jobs/1?wait=20")).text.count(text) == 3


async def test_values_survive_a_python_handler(both):
    payload = {"big": -(10**40), "text": "\0 ไทย 😀", "none": None, "float": 0.1}
    async with both() as client:
        assert (await run(client, "echo", payload)).result == payload
        assert (await run(client, "noop")).result is None


async def test_a_batch_keeps_its_order_and_each_jobs_own_options(start_web):
    batch = [
        NewJob("echo", 0, queue="q", priority=0, max_attempts=9, timeout=1.5, group="g", meta=[]),
        NewJob("shell", {"script": ""}, delay=60, key="k"),
        NewJob("noop", 2),
    ]
    async with start_web() as web:
        stored = [await web.client.get(job_id) for job_id in await web.client.enqueue_many(batch)]
        assert await web.client.enqueue_many([]) == []
    assert [
        (
            j.type,
            j.queue,
            j.priority,
            j.max_attempts,
            j.timeout,
            j.group,
            j.key,
            j.meta,
            not j.run_at,
        )
        for j in stored
    ] == [
        ("echo", "q", 0, 9, 1.5, "g", None, [], True),
        ("shell", "default", 5, 1, 600, None, "k", None, False),
        ("noop", "default", 5, 3, 600, None, None, None, True),
    ]


async def test_a_batch_is_all_or_none(start_web):
    async with start_web() as web:
        with pytest.raises(Refused, match=r'jobs\[1\].type "ecko".*did you mean "echo"'):
            await web.client.enqueue_many([NewJob("echo"), NewJob("ecko")])
        assert (await web.client.jobs()).jobs == []


async def test_a_repeated_key_gives_the_first_job_even_after_it_ended(both, start_web):
    async with both() as client, start_web() as web:
        first = await run(client, "echo", 1, key="k")
        again = await web.post("/v1/jobs", {"type": "echo", "payload": 2, "key": "k"})
        assert again.status == 200
        assert again.json == {"id": first.id, "duplicate": True, "status": "done"}
        assert (await client.submit(NewJob("echo", key="k"))).duplicate  # Where a claim is parked.
        batch = [NewJob("noop", key="k"), NewJob("echo", key="k"), NewJob("noop", key="k")]
        other_type, same, repeat = await client.enqueue_many(batch)
        assert (same, repeat) == (first.id, other_type)
        assert len((await client.jobs()).jobs) == 2


async def test_delay_and_run_at_hold_a_job_until_its_time(both):
    async with both() as client:
        at = datetime.now(UTC) + timedelta(seconds=0.5)
        delayed, timed = await client.enqueue_many(
            [NewJob("noop", delay=0.5), NewJob("noop", run_at=at)]
        )
        far = await client.enqueue("noop", delay=3600)
        assert (await run(client, "noop", run_at=at - timedelta(days=1))).status == "done"
        job = await client.wait(delayed)
        assert job.started_at - job.created_at >= timedelta(seconds=0.5)
        assert (await client.wait(timed)).started_at >= at
        assert (await client.get(far)).waiting_for.startswith("its time, at 20")


async def test_a_failure_is_retried_after_its_backoff(both):
    async with both() as client:
        job = await run(client, "flaky", {"works_on": 3})
    assert (job.status, job.attempts, job.result, job.error) == ("done", 3, "worked", None)
    assert [a.error for a in job.history] == ["not on attempt 1", "not on attempt 2", None]
    assert job.history[1].started_at - job.history[0].finished_at >= timedelta(seconds=0.3)


async def test_retry_by_hand_gives_a_failed_job_all_its_attempts_again(both):
    async with both() as client:
        job = await run(client, "flaky", {"works_on": 9}, max_attempts=2)
        assert (job.status, job.attempts, job.error) == ("failed", 2, "not on attempt 2")
        await client.retry(job.id)
        job = await client.wait(job.id)
        assert [a.attempt for a in job.history] == [1, 2, 1, 2]
        assert (await client.stats()).jobs["failed"] == 1


async def test_cancel_and_retry_in_each_state(start_web):
    async with start_web() as web:
        client = web.client
        done, running, ready = await client.enqueue_many([NewJob("external")] * 3)
        delayed = await client.enqueue("external", delay=3600)
        await web.post(f"/worker/{(await web.claim())['id']}/result", {})
        claim = await web.claim()
        for job_id in (done, running, ready):
            with pytest.raises(Refused, match="409 not_retriable"):
                await client.retry(job_id)
        for job_id in (running, ready, delayed, delayed):
            assert (await client.cancel(job_id)).status == "cancelled"
        with pytest.raises(Refused, match="409 already_ended"):
            await client.cancel(done)
        assert await web.claim() is None
        assert (await client.retry(running)).status == "queued"
        assert (await web.post(f"/worker/{claim['id']}/result", {})).status == 409
        assert (await web.claim())["job_id"] == running


async def test_wait_ends_with_the_job_or_with_its_time(start_web):
    async with start_web() as web:
        job_id = await web.client.enqueue("external")
        assert (await web.client.get(job_id, wait=0.1)).status == "queued"
        with pytest.raises(TimeoutError):
            await web.client.wait(job_id, timeout=0.1)
        waiting = asyncio.create_task(web.client.get(job_id, wait=100))
        await web.client.cancel(job_id)
        assert (await asyncio.wait_for(waiting, 10)).status == "cancelled"


async def test_lists_filter_and_page_newest_first(start_web):
    async with start_web() as web:
        client = web.client
        await client.enqueue_many([NewJob("external", group="g")] * 4)
        await web.post(f"/worker/{(await web.claim())['id']}/result", {})
        await web.post(f"/worker/{(await web.claim())['id']}/fail", {"fatal": True})
        await web.claim()
        await client.cancel(4)
        await client.enqueue_many(
            [
                NewJob("noop", delay=60, queue="q"),
                NewJob("echo", group="g"),
                NewJob("noop", delay=60),
            ]
        )

        async def listed(**filters):
            found, cursor = [], None
            while not found or cursor:
                page = await client.jobs(limit=2, cursor=cursor, **filters)
                found, cursor = found + [job.id for job in page.jobs], page.cursor
            return found

        assert await listed() == [7, 6, 5, 4, 3, 2, 1]
        assert await listed(status="queued") == [7, 6, 5]
        for job_id, status in enumerate(["done", "failed", "running", "cancelled"], start=1):
            assert await listed(status=status, type="external") == [job_id]
        assert await listed(type="noop") == [7, 5]
        assert await listed(queue="q") == await listed(queue="q", status="queued") == [5]
        assert await listed(group="g") == [6, 4, 3, 2, 1]
        assert await listed(group="g", status="queued") == [6]
        counts = (await client.stats()).jobs
        assert counts == {"queued": 3, "running": 1, "done": 1, "failed": 1, "cancelled": 1}


@pytest.mark.parametrize("target", [{"type": "echo"}, {"queue": "q"}, {"group": "g"}])
async def test_pause_holds_jobs_and_says_so(both, target):
    async with both() as client:
        await run(client, "noop")
        await client.pause(**target)
        await client.pause(**target)
        await asyncio.sleep(0.1)  # The worker parks, so the job is a candidate for hand-off.
        held = await client.enqueue("echo", queue="q", group="g")
        assert (await run(client, "noop", group="q")).status == "done"
        ((scope, name),) = target.items()
        assert (await client.get(held)).waiting_for == f'the {scope} "{name}" is paused'
        assert (await client.stats()).paused == [Pause(**target)]
        await client.resume(**target)
        await becomes(client, held, "done")


async def test_the_client_finds_the_web_by_the_environment(start_web, monkeypatch):
    async with start_web() as web:
        monkeypatch.setenv("TOWLINE_URL", web.url)
        monkeypatch.setenv("TOWLINE_TOKEN", web.client.token)
        async with Client() as client:
            assert await client.enqueue("echo", "x" * 2_000_000) == 1
