import asyncio
import json

import pytest
from admin_support import ADMIN, towline
from support import API_TOKEN, becomes, run, until, working

from app.client import Client, Refused
from app.web.hints import Hints

ECHO = {"type": "echo", "payload": 7}
SECRET = {"X-Towline-Secret": "sesame"}


@pytest.fixture
def start(start_web):
    return lambda **given: start_web(admin_token="admin", **given)


async def down(web, secret=None):
    answer = await web.post("/v1/down", {"secret": secret}, **ADMIN)
    assert answer.status == 200, answer.text


async def is_refusing(web):
    return (await web.post("/v1/jobs", {})).status == 503


async def test_producers_may_read_but_change_nothing_without_the_secret(start):
    async with start() as web:
        job_id = await web.client.enqueue("echo")
        assert (await web.post("/v1/down")).status == 403
        await down(web, "sesame")
        for path in ("jobs", "jobs/batch", "files", f"jobs/{job_id}/cancel", "pause"):
            for headers in ({}, {"X-Towline-Secret": "wrong"}):
                answer = await web.post(f"/v1/{path}", ECHO, headers=headers)
                assert (answer.status, answer.json["error"]["code"]) == (503, "maintenance")
                assert answer.headers["Retry-After"] == "30"
        assert (await web.post("/v1/jobs", ECHO, token="", headers=SECRET)).status == 401
        assert "maintenance" in (await web.client.get(job_id)).waiting_for
        assert (await web.get("/readyz")).status == 200
        await down(web)  # It keeps the secret.
        assert (await web.post("/v1/jobs", ECHO, headers=SECRET)).status == 202
        await web.post("/v1/up", **ADMIN)
        await down(web)  # It has forgotten it.
        assert (await web.post("/v1/jobs", ECHO, headers=SECRET)).status == 503


async def test_workers_finish_what_they_hold_and_get_nothing_new(start):
    async with start() as web:
        first, second = await web.client.enqueue("echo"), await web.client.enqueue("echo")
        held = await web.claim(types=["echo"])
        await down(web)
        parked = asyncio.create_task(web.claim(types=["echo"], wait=20))
        assert await web.claim(types=["echo"], wait=0.2) is None
        assert (await web.post(f"/worker/{held['id']}/result", {"result": 1})).status == 200
        assert (await web.client.get(first)).status == "done" and not parked.done()
        await web.post("/v1/up", **ADMIN)
        assert (await parked)["job_id"] == second


async def test_only_jobs_posted_with_the_secret_run(start):
    async with start() as web, Client(web.url, API_TOKEN, secret="sesame") as trying:
        old = await web.client.enqueue("echo", key="old", priority=0)
        await down(web, "sesame")
        async with working(web.url):
            assert await trying.enqueue("echo", key="old") == old
            source = await trying.upload(b"hello")
            job = await run(trying, "echo", 7, queue="mail", files={"source": source.id})
            assert (job.status, job.result, job.queue) == ("done", 7, "mail")
            assert (await trying.get(old)).status == "queued"
            await web.post("/v1/up", **ADMIN)
            await becomes(web.client, old, "done")


async def test_trials_keep_to_queues_and_pauses_and_go_back_to_their_lanes(start):
    async with start() as web, Client(web.url, API_TOKEN, secret="sesame") as trying:
        await down(web, "sesame")
        await trying.pause(queue="held")
        ids = [await trying.enqueue("echo", queue=queue) for queue in ("held", "a", "a", "a")]
        assert await web.claim(types=["echo"], queues=["b", "held"]) is None
        assert "paused" in (await trying.get(ids[0])).waiting_for
        assert (await web.claim(types=["echo"]))["job_id"] == ids[1]
        assert (await trying.cancel(ids[2])).status == "cancelled"
        await down(web)  # As before a dump: now the trials stand still too.
        assert await web.claim(types=["echo"]) is None
        await web.post("/v1/up", **ADMIN)
        assert (await web.claim(types=["echo"], queues=["a"]))["job_id"] == ids[3]


async def test_it_holds_on_other_webs_without_any_hint_and_after_a_restart(start, monkeypatch):
    monkeypatch.setattr(Hints, "_hear", lambda *_: None)
    async with start() as one, start() as other:
        await other.client.enqueue("echo")
        await down(one)
        await until(lambda: is_refusing(other))
    async with start() as restarted:
        assert await restarted.claim(types=["echo"]) is None
        with pytest.raises(Refused, match="maintenance"):
            await restarted.client.pause(queue="q")


async def test_nothing_is_pruned_while_down(start, db, sql):
    await sql.execute("INSERT INTO towline.maintenance DEFAULT VALUES")
    await sql.execute(
        """
        INSERT INTO towline.jobs (id, timeout_s, max_attempts, priority, type, queue, payload)
        VALUES (1, 1, 1, 5, 'echo', 'default', '{}');
        INSERT INTO towline.finished (job_id, attempts, status) VALUES (1, 1, 'done')
        """
    )
    async with start(retention_days="0.000001") as web:
        await asyncio.sleep(1)
        assert await sql.fetchval("SELECT count(*) FROM towline.jobs") == 1
        await web.post("/v1/up", **ADMIN)
        await until(lambda: sql.fetchval("SELECT count(*) = 0 FROM towline.jobs"))


async def test_the_commands_wait_for_running_jobs(start):
    async with start() as web:
        env = {"TOWLINE_URL": web.url, "TOWLINE_TOKEN": "admin"}
        await web.client.enqueue("echo")
        held = await web.claim(types=["echo"])
        code, out, err = await towline("down", "--secret", "--wait", "--timeout", "0.1", **env)
        assert code == 3 and "still running: 1" in err
        secret = {"X-Towline-Secret": out.split()[-1]}
        assert (await web.post("/v1/jobs", ECHO, headers=secret)).status == 202
        waiting = asyncio.create_task(towline("down", "--wait", "--json", **env))
        await web.post(f"/worker/{held['id']}/result", {})
        code, out, _ = await waiting
        assert code == 0 and json.loads(out).items() >= {"down": True, "running": 0}.items()
        assert (await towline("up", **env))[0] == 0 and not await is_refusing(web)


async def test_status_says_so_and_towline_secret_lets_a_command_in(start):
    async with start() as web:
        env = {"TOWLINE_URL": web.url, "TOWLINE_TOKEN": API_TOKEN}
        assert (await towline("status", **env))[0] == 0
        await down(web, "sesame")
        code, out, _ = await towline("status", **env)
        assert code == 1 and "down for maintenance" in out
        code, _, err = await towline("submit", "echo", **env, TOWLINE_SECRET="wrong")
        assert code and "is not its secret" in err
        code, out, _ = await towline("submit", "echo", **env, TOWLINE_SECRET=" sesame\r")
        assert code == 0 and (await web.claim(types=["echo"]))["job_id"] == int(out)


async def test_a_database_is_put_down_before_any_web_starts(start, db, database_url):
    code, out, err = await towline("down", "--secret", "sesame", DATABASE_URL=database_url)
    assert code == 0 and 'the database "test_' in out, err
    async with start() as web:
        assert await is_refusing(web)
        assert (await web.post("/v1/jobs", ECHO, headers=SECRET)).status == 202
        code, _, err = await towline("up", DATABASE_URL=database_url, TOWLINE_URL=web.url)
        assert code == 2 and "--via" in err and await is_refusing(web)
        assert (await towline("up", DATABASE_URL=database_url))[0] == 0
        await until(lambda: web.claim(types=["echo"]))


async def test_a_database_that_is_not_ours_is_left_alone(sql, database_url):
    code, _, err = await towline("down", DATABASE_URL=database_url)
    assert code == 4 and "no Towline tables" in err
    assert not await sql.fetchval("SELECT to_regnamespace('towline')")


async def test_the_embedded_database_is_reached_running_or_stopped(start):
    assert "no embedded Postgres" in (await towline("up", DATABASE_URL="embedded"))[2]
    async with start(database_url="embedded") as web:
        assert (await towline("down", DATABASE_URL="embedded"))[0] == 0
        assert await is_refusing(web)
    assert (await towline("up", DATABASE_URL="embedded"))[0] == 0
    async with start(database_url="embedded") as web:
        assert not await is_refusing(web)
