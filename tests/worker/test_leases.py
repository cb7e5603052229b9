"""Silence, and a link that misbehaves."""

import asyncio
import signal
import socket

import aiohttp.web
import pytest
from support import alive, becomes, outcomes, pids_in, relay, run, until, working

from app import transport
from app.client import NewJob
from app.errors import StartupError


async def test_a_killed_workers_six_hour_job_is_back_within_a_lease(processes, sql, tmp_path):
    web = await processes.web(lease_seconds=2)
    worker = await processes.worker(web.url)
    script = f"sleep 600 & echo $$ $! > {tmp_path}/pids; wait"
    job_id = await web.client.enqueue("shell", {"script": script}, timeout=6 * 3600)
    pids = await pids_in(tmp_path / "pids", 2)
    await worker.exit_code(signal.SIGKILL)
    killed_at = await sql.fetchval("SELECT now()")
    job = await becomes(web.client, job_id, "queued")
    assert (job.attempts, outcomes(job)) == (0, ["lost"])
    assert (job.history[0].finished_at - killed_at).total_seconds() < 2 + 1  # A busy machine.
    assert not any(map(alive, pids))


async def test_a_silent_job_that_lasts_ten_leases_runs_once(start_web, tmp_path):
    async with start_web(lease_seconds=1) as web, working(web.url), working(web.url):
        job = await run(web.client, "shell", {"script": f"echo $$ >> {tmp_path}/runs; sleep 10"})
    assert outcomes(job) == ["done"]
    assert len(await pids_in(tmp_path / "runs")) == 1


async def test_a_frozen_worker_is_fenced_and_stops_its_attempt_on_waking(processes, tmp_path):
    web = await processes.web(lease_seconds=1)
    frozen = await processes.worker(web.url, worker_name="frozen")
    script = f"mkdir {tmp_path}/first && echo $$ > {tmp_path}/pid && sleep 600; echo second"
    job_id = await web.client.enqueue("shell", {"script": script})
    (pid,) = await pids_in(tmp_path / "pid")
    frozen.process.send_signal(signal.SIGSTOP)
    await processes.worker(web.url, worker_name="other")
    before = await web.client.wait(job_id, timeout=20)
    frozen.process.send_signal(signal.SIGCONT)
    await until(lambda: not alive(pid))
    assert await frozen.exit_code(signal.SIGTERM) == 0
    assert await web.client.get(job_id) == before
    assert (before.worker, before.attempts, outcomes(before)) == ("other", 1, ["lost", "done"])


async def test_work_goes_on_while_the_web_is_down_for_longer_than_a_lease(start_web, tmp_path):
    async with start_web(lease_seconds=2) as web:
        port = web.url.rpartition(":")[2]
        jobs = [NewJob("gate", {"file": f"{tmp_path}/{name}"}) for name in ("during", "after")]
        ids = await web.client.enqueue_many(jobs)
    async with working(web.url):  # It starts with no web to talk to.
        async with start_web(lease_seconds=2, port=port):
            await pids_in(tmp_path / "after.starts")
        (tmp_path / "during").touch()
        await asyncio.sleep(3)
        async with start_web(lease_seconds=2, port=port) as web:
            await asyncio.sleep(2.5)
            (tmp_path / "after").touch()
            assert [outcomes(await web.client.wait(job_id)) for job_id in ids] == [["done"]] * 2


@pytest.mark.parametrize("route", ["/worker/claims", "/worker/reports", "/worker/heartbeat"])
async def test_an_answer_lost_after_its_commit_strands_and_doubles_nothing(
    start_web, tmp_path, route
):
    lost = []

    async def lose_one(path, body, forward):
        answer = await forward()
        if path != route or lost:
            return answer
        lost.append(answer.body)
        return aiohttp.web.Response(status=502, text="<html>Bad Gateway</html>")

    async with start_web(lease_seconds=600) as web, relay(web.url, lose_one) as url:
        job_id = await web.client.enqueue("note", f"{tmp_path}/runs")
        async with working(url):
            job = await web.client.wait(job_id, timeout=10)
    assert (job.attempts, outcomes(job), len(lost)) == (1, ["done"], 1)
    assert await pids_in(tmp_path / "runs") == [job_id]


async def test_a_heartbeat_that_crosses_an_answer_in_flight_releases_nothing(start_web):
    async with start_web() as web:
        job_id = await web.client.enqueue("noop")
        ask = {"protocol": 2, "worker": "w", "instance": 1}
        claim = {"number": 5, "costs": {"noop": 1}, "queues": None, "budget": 1, "wait": 0}
        (job,) = (await web.post("/worker/claims", ask | claim)).json
        for attempts, open_claims, next_claim, status in [
            ([], [], 5, "running"),
            ([], [5], 6, "running"),
            ([job[:2]], [], 6, "running"),
            ([], [], 6, "queued"),
        ]:
            holdings = {"attempts": attempts, "open_claims": open_claims, "next_claim": next_claim}
            await web.post("/worker/heartbeat", ask | {"holdings": holdings})
            assert (await web.client.get(job_id)).status == status


async def test_a_result_that_a_proxy_refuses_waits_alone_and_says_why(start_web):
    limit = 10_000

    async def small_bodies_only(path, body, forward):
        return await forward() if len(body) < limit else aiohttp.web.Response(status=413)

    async with start_web() as web, relay(web.url, small_bodies_only) as url:
        ids = await web.client.enqueue_many(NewJob("echo", "x" * n) for n in (1, 20_000, 2))

        async def why():
            return (await web.client.get(ids[1])).progress

        async with working(url):
            assert [(await web.client.wait(n, timeout=10)).status for n in ids[::2]] == ["done"] * 2
            assert "client_max_body_size" in (await until(why)).message
            limit = 100_000
            assert outcomes(await web.client.wait(ids[1], timeout=20)) == ["done"]


async def test_a_wrong_token_stops_the_start(start_web):
    async with start_web() as web:
        with pytest.raises(StartupError, match=r"401.*WORKER_TOKEN"):
            async with working(web.url, worker_token="wrong") as worker:
                await worker.task


async def test_a_job_keeps_its_lease_while_it_crawls_down_a_slow_link(start_web):
    async def crawl(path, body, forward):
        answer = await forward()
        if b"slowly" not in answer.body:
            return answer
        stream = aiohttp.web.StreamResponse()
        await stream.prepare(forward.request)
        for byte in answer.body:
            await stream.write(bytes([byte]))
            await asyncio.sleep(3 / len(answer.body))
        return stream

    async with start_web(lease_seconds=1.5) as web, relay(web.url, crawl) as url, working(url):
        assert outcomes(await run(web.client, "noop", "slowly")) == ["done"]


async def test_a_worker_goes_through_the_offices_proxy_but_not_for_loopback(start_web, monkeypatch):
    async with start_web() as web:
        async with relay(web.url, lambda path, body, forward: forward()) as proxy:
            monkeypatch.setenv("http_proxy", proxy)
            async with working("http://jobs.invalid"):
                assert (await run(web.client, "noop")).status == "done"
        async with working(web.url):
            assert (await run(web.client, "noop")).status == "done"


@pytest.mark.parametrize("why", ["the worker stops", "the proxy gives up"])
async def test_a_claim_that_a_proxy_keeps_open_after_its_worker_has_gone_is_dismissed(
    start_web, why
):
    upstream = []

    async def keep_open(path, body, forward):
        if path != "/worker/claims" or upstream:
            return await forward()
        upstream.append(asyncio.create_task(forward()))
        await asyncio.sleep(60 if why == "the worker stops" else 0.2)
        return aiohttp.web.Response(status=504)

    async with start_web() as web, relay(web.url, keep_open) as url:
        async with working(url):
            await until(lambda: upstream)
            await asyncio.sleep(0.1)
            if why == "the proxy gives up":
                await asyncio.wait_for(upstream[0], 10)
        assert (await asyncio.wait_for(upstream[0], 10)).body == b"[]"


async def test_a_report_that_cannot_get_through_holds_up_no_other(start_web):
    refusals = []

    async def firewall(path, body, forward):
        if b"suspicious" not in body:
            return await forward()
        refusals.append(path)
        return aiohttp.web.Response(status=403)

    async with start_web() as web, relay(web.url, firewall) as url, working(url) as worker:
        ids = await web.client.enqueue_many(NewJob("echo", n) for n in ("suspicious", *range(9)))
        assert [(await web.client.wait(n, timeout=20)).status for n in ids[1:]] == ["done"] * 9
        assert (await web.client.get(ids[0])).status == "running"  # Kept, not made a failure.
        await web.client.cancel(ids[0])
        await until(lambda: worker._heart.holds_nothing)


async def test_an_upload_that_nobody_reads_has_a_deadline(monkeypatch):
    monkeypatch.setattr(transport, "SLOWEST_LINK_BYTES_PER_S", 10**9)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        link = transport.Transport(f"http://127.0.0.1:{deaf.getsockname()[1]}", "token")
        sending = asyncio.create_task(link.request("POST", "/", "x" * 30_000_000, silence_s=0.2))
        await asyncio.wait([sending], timeout=10)
        await link.close()
    assert isinstance(sending.exception(), TimeoutError)


async def test_a_web_that_was_frozen_takes_nothing_from_its_workers(processes, tmp_path):
    web = await processes.web(lease_seconds=1.5)
    await processes.worker(web.url)
    job_id = await web.client.enqueue("gate", {"file": f"{tmp_path}/gate"})
    for signal_number in (signal.SIGSTOP, signal.SIGCONT):
        await asyncio.sleep(2)
        web.process.process.send_signal(signal_number)
    await asyncio.sleep(0.5)
    (tmp_path / "gate").touch()
    assert outcomes(await web.client.wait(job_id)) == ["done"]
