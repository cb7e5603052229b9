import asyncio
import json
import signal

import aiohttp
import pytest
from admin_support import ADMIN, create, revoke, towline
from support import WORKER_TOKEN, becomes, run, until, working

from app.access import NewToken
from app.protocol import VERSION
from app.queue import tokens
from app.web import mirror
from app.web.admin import Admin
from app.web.hints import Hints


@pytest.fixture
def start(start_web):
    return lambda **given: start_web(admin_token="admin", **given)


async def claim(web, token, instance=1, wait=0, types=("echo",), queues=None):
    """By the batch protocol. Returns the attempts."""
    ask = {"protocol": VERSION, "worker": "w", "instance": instance, "number": 0, "budget": 10}
    ask |= {"costs": dict.fromkeys(types, 1), "queues": queues, "wait": wait}
    return [job[:2] for job in (await web.post("/worker/claims", ask, token=token)).json]


async def test_a_token_opens_the_doors_of_its_kind_and_only_its_hash_is_kept(start, sql):
    doors = {"producer": "/v1/jobs", "reader": "/v1/stats", "admin": "/v1/tokens"}
    opened = {"producer": {"producer", "reader"}, "reader": {"reader"}, "worker": {"worker"}}
    async with start(api_token="", worker_token="") as web:
        for kind, expected in opened.items():
            token = await create(web, kind, kind)
            seen = {door: await web.get(path, token=token) for door, path in doors.items()}
            seen["worker"] = await web.post("/worker/claim", {"worker": "w"}, token=token)
            assert {door: answer.status for door, answer in seen.items()} == {
                door: 200 if door in expected else 403 for door in seen
            }
            assert (await web.get("/v1/stats", token=token[:-1])).status == 401
            assert token[8:] not in (await web.get("/v1/tokens", **ADMIN)).text
            assert token[8:] not in await sql.fetchval("SELECT json_agg(t) FROM towline.tokens t")
        again = await web.post("/v1/tokens", {"name": "worker", "kind": "worker"}, **ADMIN)
        assert again.status == 409 and "revoke it first" in again.message


async def test_tokens_cost_no_query_for_each_request(start, monkeypatch):
    reads, stored = [], tokens.stored
    monkeypatch.setattr(tokens, "stored", lambda db: reads.append(1) or stored(db))
    async with start() as web:
        token, loop = await create(web, "app", "producer"), asyncio.get_running_loop()
        before, started = len(reads), loop.time()
        for round_ in range(10):
            given = [token] * 20 + [f"towline_{round_}{n}" for n in range(20)]
            answers = await asyncio.gather(*(web.get("/v1/jobs/1", token=one) for one in given))
            assert [answer.status for answer in answers] == [404] * 20 + [401] * 20
        assert len(reads) - before <= 3 + 5 * (loop.time() - started)


@pytest.mark.parametrize("hints_arrive", [True, False])
async def test_revoking_cuts_what_is_parked_on_another_web(start, sql, monkeypatch, hints_arrive):
    if hints_arrive:
        monkeypatch.setattr(mirror, "READ_EVERY_S", 600)
    else:
        monkeypatch.setattr(Hints, "_hear", lambda *_: None)
    async with start() as one, start() as other:
        token = await create(one, "w", "worker")
        await asyncio.sleep(0.3)
        beat = {"worker": "w", "instance": 2, "wait": 20}
        beat["holdings"] = {"attempts": [], "open_claims": [], "next_claim": 0}
        parked = [
            claim(other, token, wait=20),
            other.post("/worker/heartbeat", beat, token=token),
            other.post(
                "/worker/claim", {"worker": "s", "types": ["echo"], "wait": 20}, token=token
            ),
        ]
        cut = asyncio.gather(*parked, return_exceptions=True)
        await until(lambda: sql.fetchval("SELECT count(*) = 3 FROM towline.workers"))
        await revoke(one, "w")
        assert all(isinstance(end, aiohttp.ClientError) for end in await cut)
        job_id = await other.client.enqueue("echo")
        assert (await other.post("/worker/claim", {"worker": "s"}, token=token)).status == 401
        assert (await other.claim(types=["echo"], wait=5))["job_id"] == job_id


async def test_a_limited_worker_is_handed_nothing_else(start):
    async with start() as web:
        token = await create(web, "w", "worker", types=["echo"], queues=["a"])
        parked = asyncio.create_task(claim(web, token, wait=20, types=["echo", "noop"]))
        await asyncio.sleep(0.2)
        await web.client.enqueue("noop", queue="a")
        await web.client.enqueue("echo", queue="b")
        inside = await web.client.enqueue("echo", queue="a")
        assert [job_id for job_id, _ in await parked] == [inside]
        assert await claim(web, token, queues=["b"]) == []
        single = {"worker": "s", "types": ["echo", "noop"]}
        assert (await web.post("/worker/claim", single, token=token)).json == {"job": None}
        async with working(web.url, worker_token=token):
            assert (await run(web.client, "echo", queue="a")).status == "done"
            for job_id in (1, 2):
                assert "no online worker" in (await web.client.get(job_id)).waiting_for


@pytest.mark.parametrize("job_type", ["send:gone", "gone:on_done"])
async def test_no_worker_gets_a_web_side_job_whose_definition_has_gone(start, sql, job_type):
    async with start() as web:
        await web.client.enqueue("echo")
        for table in ("jobs", "ready"):
            await sql.execute(f"UPDATE towline.{table} SET type = $1", job_type)
        assert await claim(web, WORKER_TOKEN, types=[job_type]) == []


async def test_types_are_taken_on_trust_until_a_web_has_started(db):
    admin = Admin(db, announce=lambda: asyncio.sleep(0))
    assert (await admin.create_token(NewToken("w", "worker", ["later"]))).types == ["later"]


@pytest.mark.parametrize("shared", ["neither", "owner", "other"])
async def test_a_worker_cannot_touch_the_job_of_another_even_knowing_its_ids(start, sql, shared):
    async with start() as web:
        named = {name: await create(web, name, "worker") for name in ("owner", "other")}
        owner, other = (WORKER_TOKEN if name == shared else named[name] for name in named)
        await web.client.enqueue("echo", files={"source": (await web.client.upload(b"x")).id})
        (attempt,) = await claim(web, owner, instance=7)
        path = f"/worker/{attempt[0]}-{attempt[1]:016x}"

        async def as_other(route, **body):
            answer = await web.post(f"/worker/{route}", {"protocol": VERSION, **body}, token=other)
            assert answer.status == 200, answer.text
            return answer.json

        for end in ("result", "fail", "snooze", "progress", "uploads/out/finish"):
            body = {"delay": 1} if end == "snooze" else {}
            assert (await web.post(f"{path}/{end}", body, token=other)).status == 403
        for call in (web.get, web.put):
            assert (await call(f"{path}/files/source", token=other)).status == 403
        assert (await as_other("reports", reports=[[*attempt, "done"]]))["superseded"] == [attempt]
        assert not (await as_other("start", attempt=attempt, alone=True, once=True))["held"]
        await as_other("progress", updates=[[attempt, {"message": "mine"}]])
        await as_other("output", pieces=[[*attempt, 1, "mine", 0, False]])
        assert not await sql.fetchval("SELECT count(*) FROM towline.printed")
        holdings = {"attempts": [attempt], "open_claims": [], "next_claim": 5}
        beat = {"worker": "w", "instance": 8, "holdings": holdings, "predecessors": [7]}
        assert (await as_other("heartbeat", **beat))["stop"] == [attempt]
        parked = asyncio.create_task(claim(web, owner, instance=7, wait=20))
        await asyncio.sleep(0.2)
        holdings["attempts"] = []
        await as_other("heartbeat", worker="w", instance=7, holdings=holdings, leaving=True)
        await as_other("dismiss", instance=7)
        await asyncio.sleep(0.2)
        job = await web.client.get(attempt[0])
        assert (job.status, job.progress, job.history) == ("running", None, [])
        assert not parked.done()
        await web.post("/worker/dismiss", {"protocol": VERSION, "instance": 7}, token=owner)
        assert await asyncio.wait_for(parked, 10) == []
        assert (await web.get(f"{path}/files/source", token=owner)).body == b"x"
        assert (await web.post(f"{path}/result", {}, token=owner)).status == 200


async def test_a_spool_waits_for_its_own_worker_even_with_a_new_token(start, processes, state_dir):
    async with start() as web:
        token, neighbour = await create(web, "w", "worker"), await create(web, "n", "worker")
        worker = await processes.worker(web.url, worker_token=token)
        job_id = await web.client.enqueue("sleep", {"seconds": 1.5})
        await becomes(web.client, job_id, "running")
        await revoke(web, "w")
        await until(lambda: list(state_dir.glob("workers/*/spool-*/*.json")))
        await worker.exit_code(signal.SIGKILL)
        async with working(web.url, worker_token=neighbour):
            await run(web.client, "echo")
        assert (await web.client.get(job_id)).status == "running"
        async with working(
            web.url, worker_token=await create(web, "w", "worker"), worker_types="echo"
        ):
            job = await becomes(web.client, job_id, "done")
        assert [attempt.outcome for attempt in job.history] == ["done"]


@pytest.mark.parametrize("via", ["web", "database"])
async def test_the_commands(start, database_url, via):
    async with start() as web:
        env = {"TOWLINE_URL": web.url, "TOWLINE_TOKEN": "admin", "DATABASE_URL": database_url}

        def token(*argv):
            return towline("token", *argv, "--via", via, **env)

        code, out, _ = await token("create", "shop", "--kind=producer", "--type", "echo, noop")
        made = out.strip()
        assert (await web.post("/v1/jobs", {"type": "noop"}, token=made)).status == 202
        assert "echo,noop" in (await token("list"))[1]
        code, _, err = await token("create", "a b", "--kind=worker")
        assert code == 2 and "name must be" in err
        code, _, err = await token("create", "typo", "--kind=worker", "--type=noop,ecko")
        assert code == 5 and '"ecko"' in err and 'did you mean "echo"' in err
        code, _, err = await token("revoke", "shpo")
        assert code == 5 and 'did you mean "shop"' in err
        assert json.loads((await token("revoke", "shop", "--json"))[1])["revoked_at"]
        assert (await web.post("/v1/jobs", {"type": "noop"}, token=made)).status == 401
