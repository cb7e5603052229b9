"""The web and its database in trouble."""

import asyncio
import contextlib
import os
import signal

import aiohttp
import asyncpg
import psutil
import pytest
from support import API_TOKEN, http, outcomes, relay, run, until, working

from app.client import Client, NewJob, Refused
from app.queue import notify
from app.queue.database import UNAVAILABLE, open_database
from app.queue.embedded import embedded_postgres


@contextlib.contextmanager
def frozen(*pids):
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@pytest.fixture
def own_postgres(tmp_path):
    with embedded_postgres(tmp_path / "postgres") as url:
        yield url, int((tmp_path / "postgres/data/postmaster.pid").read_text().split()[0])


async def test_a_stalled_listener_is_replaced_and_jobs_go_on_meanwhile(start_web, sql, monkeypatch):
    monkeypatch.setattr(notify, "PING_EVERY_S", 1)
    monkeypatch.setattr(notify, "CONNECT_TIMEOUT_S", 1)

    async def listeners():
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = $1 AND datname = $2"
        name = await sql.fetchval("SELECT current_database()")
        return {row[0] for row in await sql.fetch(query, "towline listener", name)}

    async def has_a_new_one():
        return len(await listeners() - {stalled}) == 1

    async with start_web() as web, working(web.url):
        await run(web.client, "noop")
        (stalled,) = await until(listeners)
        with frozen(stalled):
            async with start_web() as other:
                assert (await run(other.client, "noop")).status == "done"
            await asyncio.sleep(0.2)
            await until(has_a_new_one)


@pytest.mark.parametrize("supervisor_too", [False, True])
async def test_postgres_crashes_and_comes_back_by_itself(
    both, own_postgres, tmp_path, supervisor_too
):
    url, postmaster = own_postgres
    async with both(database_url=url, lease_seconds=1) as client:
        job_id = await client.enqueue("gate", {"file": f"{tmp_path}/gate"})
        await until((tmp_path / "gate.starts").exists)
        server = psutil.Process(postmaster)
        for process in (*[server.parent()] * supervisor_too, server, *server.children()):
            process.kill()
        client.retry_for = 0
        with pytest.raises(Refused, match="503"):
            await client.enqueue("noop")

        async def is_ready():
            return (await http(client.url, "GET", "/readyz")).status == 200

        await until(is_ready, within=30)
        assert (await run(client, "noop")).status == "done"
        (tmp_path / "gate").touch()
        assert outcomes(await client.wait(job_id, timeout=20)) == ["done"]


async def test_a_silent_postgres_gets_producers_a_503_and_no_long_wait(start_web, own_postgres):
    url, postmaster = own_postgres
    async with start_web(database_url=url) as web:
        await web.client.enqueue("noop")
        with frozen(postmaster, *(one.pid for one in psutil.Process(postmaster).children())):
            for within_s in (10, 1):  # Until it is noticed, and from then on.
                answer = await asyncio.wait_for(web.post("/v1/jobs", {"type": "noop"}), within_s)
                assert (answer.status, answer.headers["Retry-After"]) == (503, "1")

        async def accepts():
            return (await web.post("/v1/jobs", {"type": "noop"})).status == 202

        await until(accepts)


async def test_connections_that_were_being_made_fail_once_silence_is_noticed(
    own_postgres, monkeypatch
):
    monkeypatch.setattr("app.queue.database.CONNECT_TIMEOUT_S", 100)
    url, postmaster = own_postgres
    async with open_database(url) as db:
        with (
            frozen(postmaster, *(one.pid for one in psutil.Process(postmaster).children())),
            pytest.raises(UNAVAILABLE),
        ):
            query = asyncio.create_task(db.queries.execute("SELECT 1"))
            assert (await asyncio.wait([query], timeout=15))[0]
            query.result()


async def test_a_long_transaction_is_named_and_the_tables_shrink_after_it(
    both, database_url, sql, caplog
):
    async def churn(client):
        ids = await client.enqueue_many([NewJob("noop")] * 10_000)
        assert (await client.wait(ids[-1], timeout=60)).status == "done"
        all_done = "SELECT count(*) = 0 FROM towline.job_status WHERE status <> 'done'"
        await until(lambda: sql.fetchval(all_done))  # Or the claim below would not be empty.

    async def pages_for_an_empty_claim():
        plan = await sql.fetch(
            "EXPLAIN (ANALYZE, BUFFERS) SELECT * FROM "
            "towline.claim('{noop}', '{1}', NULL, 1, 1, 1000, '{}', 1, 1, 1, 'w', NULL)"
        )
        return int(plan[1][0].partition("hit=")[2].split()[0])

    blocker = await asyncpg.connect(database_url, server_settings={"application_name": "report"})
    async with both(lease_seconds=2) as client:
        await blocker.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        for _ in range(3):
            await churn(client)
        # The chore rests for twenty times as long as a vacuum took.
        await until(lambda: "holds back vacuum" in caplog.text, within=45)
        assert (
            f'process {blocker.get_server_pid()} (user postgres, application "report")'
            in caplog.text
        )
        await pages_for_an_empty_claim()
        held_back = await pages_for_an_empty_claim()
        await blocker.close()

        async def is_quick_again():
            return await pages_for_an_empty_claim() < held_back / 10

        await until(is_quick_again, within=45)
    assert caplog.text.count("holds back vacuum") == 1


async def test_a_keyed_post_whose_answer_is_lost_makes_one_job(start_web):
    answers = []

    async def lose_the_first(path, body, forward):
        answers.append(await forward())
        return answers[-1] if len(answers) > 1 else aiohttp.web.Response(status=502)

    async with (
        start_web() as web,
        relay(web.url, lose_the_first) as url,
        Client(url, API_TOKEN, retry_for=0) as client,
    ):
        with pytest.raises(Refused, match="502"):
            await client.enqueue("noop", key="a")
        again = await client.submit(NewJob("noop", key="a"))
        assert again.duplicate and [job.id for job in (await web.client.jobs()).jobs] == [again.id]


async def test_one_web_does_the_chores_and_another_takes_over(processes):
    webs = [await processes.web(lease_seconds=1) for _ in range(3)]
    for how in (signal.SIGKILL, signal.SIGTERM):
        await asyncio.sleep(0.3)
        (leader,) = await until(lambda: [w for w in webs if "does the chores" in w.process.log])
        await leader.process.exit_code(how)
        webs.remove(leader)
        job_id = await webs[0].client.enqueue("external")
        ask = {"protocol": 2, "worker": "w", "instance": job_id, "number": 0, "queues": None}
        await webs[0].post(
            "/worker/claims", ask | {"costs": {"external": 1}, "budget": 1, "wait": 0}
        )

        async def is_released(client=webs[0].client, job_id=job_id):
            return outcomes(await client.get(job_id)) == ["lost"]

        await until(is_released)
        await webs[0].client.cancel(job_id)


async def test_a_web_that_stops_under_load_finishes_what_it_has_begun(processes, sql):
    web = await processes.web()
    accepted = []

    async def produce():
        with contextlib.suppress(aiohttp.ClientError):
            while True:
                accepted.append(await web.client.enqueue("noop"))

    async def slowly():
        yield b'{"type": '
        await until(lambda: signalled.is_set())
        await asyncio.sleep(0.5)
        yield b'"external"}'

    signalled = asyncio.Event()
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {API_TOKEN}"}) as session:
        begun = asyncio.ensure_future(session.post(f"{web.url}/v1/jobs", data=slowly()))
        load = asyncio.gather(*(produce() for _ in range(32)))
        await until(lambda: len(accepted) > 2000)
        web.process.process.send_signal(signal.SIGTERM)
        signalled.set()
        accepted.append((await (await begun).json())["id"])
        await load
    assert await web.process.exit_code() == 0
    assert sorted(accepted) == await sql.fetchval(
        "SELECT array_agg(id ORDER BY id) FROM towline.jobs"
    )


async def test_a_worker_one_version_behind_works_and_any_other_is_told(start_web):
    ask = {"protocol": 2, "worker": "old", "instance": 1}
    claim = ask | {"number": 0, "costs": {"noop": 1}, "queues": None, "budget": 9, "wait": 0}
    async with start_web() as web:
        posted = await web.client.enqueue("noop")
        holdings = {"attempts": [], "open_claims": [], "next_claim": 0}
        assert (await web.post("/worker/heartbeat", ask | {"holdings": holdings})).status == 200
        ((job_id, token, *rest),) = (await web.post("/worker/claims", claim)).json
        assert (job_id, rest[:6]) == (posted, ["noop", 1, 600, "default", None, {}])
        report = [job_id, token, "done", None, None, False, False]
        await web.post("/worker/reports", {"protocol": 2, "reports": [report]})
        assert (await web.client.get(posted)).status == "done"

        for version, older in ((1, "worker"), (4, "web")):
            for route in ("claims", "reports", "heartbeat"):
                answer = await web.post(f"/worker/{route}", {"protocol": version, "new": "shape"})
                assert answer.message.endswith(f"and the web 3; upgrade the {older}")
