"""Jobs that are lost with their workers: frozen ones, poison, and those that must not run twice."""

import asyncio
import signal
import subprocess

import psutil
import pytest
from support import alive, becomes, needs, outcomes, pids_in, relay, run, until, working

from app.client import NewJob


@pytest.mark.parametrize("next_run", ["by another", "by itself"])
async def test_a_superseded_attempt_leaves_no_result_and_no_file(processes, tmp_path, next_run):
    web = await processes.web(lease_seconds=1, storage_prefixes="out", storage_dir=tmp_path)
    frozen = await processes.worker(web.url)
    script = f'echo $$ >> {tmp_path}/runs; mkdir {tmp_path}/first && sleep 0.5; echo $$ | tee "$1"'
    files = {"source": (await web.client.upload(b"x")).id}
    job_id = await web.client.enqueue(
        "file.shell", {"script": script}, files=files, save_to={"copy": "out/a"}
    )
    (first,) = await pids_in(tmp_path / "runs")
    frozen.process.send_signal(signal.SIGSTOP)
    await becomes(web.client, job_id, "queued")
    await until(lambda: not alive(first))
    if next_run == "by another":
        await processes.worker(web.url)
        await web.client.wait(job_id, timeout=20)
    else:
        await web.client.cancel(job_id)
        await web.client.retry(job_id)
    frozen.process.send_signal(signal.SIGCONT)
    await web.client.wait(job_id, timeout=20)
    assert await frozen.exit_code(signal.SIGTERM) == 0
    job, (_, second) = await web.client.get(job_id), await pids_in(tmp_path / "runs")
    assert job.result["stdout"] == (tmp_path / "out/a").read_text() == f"{second}\n"
    assert outcomes(job) == ["lost", "done"]


async def test_a_job_that_kills_each_worker_fails_and_its_neighbours_finish(processes):
    web = await processes.web()
    neighbour = NewJob("sleep", {"seconds": 0.3})
    *before, poison, after = await web.client.enqueue_many(
        [neighbour, neighbour, NewJob("poison"), neighbour]
    )
    for _ in range(7):
        assert await (await processes.worker(web.url)).exit_code() == 9
    await processes.worker(web.url)
    failed = await web.client.wait(poison, timeout=10)
    assert failed.error.startswith("worker lost") and outcomes(failed) == ["lost"] * 7
    runs = [await web.client.wait(job_id, timeout=10) for job_id in (*before, after)]
    assert [(job.status, job.attempts) for job in runs] == [("done", 1)] * 3
    spans = sorted(job.result for job in runs)
    assert spans[0][1] <= spans[1][0] and spans[1][1] <= spans[2][0]  # Each ran alone.


@needs("faketime")
async def test_clocks_that_are_hours_apart_change_no_lease_and_no_delay(processes, sql):
    asked = ["faketime", "-m", "-f", "+0", "printenv", "LD_PRELOAD"]
    library = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    off = {
        "ld_preload": library,
        "faketime_dont_fake_monotonic": 1,
        "faketime_force_monotonic_fix": 0,
    }
    web = await processes.web(lease_seconds=1, faketime="+1h", **off)
    workers = [await processes.worker(web.url, faketime="-1h", **off) for _ in range(2)]
    assert web.process.log[:13] != workers[0].log[:13]  # The hour in their logs.
    job = await run(web.client, "shell.once", {"script": "sleep 2.5"}, delay=1, timeout=10)
    assert outcomes(job) == ["done"] and 1 <= (job.started_at - job.created_at).total_seconds() < 3
    assert outcomes(await run(web.client, "sleep", {"seconds": 2.5})) == ["done"]


def once(tmp_path, then="exec sleep 600"):
    return {"script": f"echo $$ >> {tmp_path}/runs; {then}"}


@pytest.mark.parametrize(
    ("how", "ended"), [(signal.SIGKILL, "lost"), (signal.SIGTERM, "interrupted")]
)
async def test_a_once_job_that_is_cut_short_waits_for_a_person(processes, tmp_path, how, ended):
    web = await processes.web()
    worker = await processes.worker(web.url, worker_grace_seconds=0)
    job_id = await web.client.enqueue("shell.once", once(tmp_path))
    await pids_in(tmp_path / "runs")
    await worker.exit_code(how)
    await processes.worker(web.url)
    job = await web.client.wait(job_id, timeout=10)
    assert job.error.startswith("outcome unknown") and outcomes(job) == [ended]
    await web.client.retry(job_id)
    first, _ = await pids_in(tmp_path / "runs", 2)
    assert not alive(first)


@pytest.mark.parametrize("job_type", ["shell.once", "blocking.once"])
async def test_a_frozen_workers_once_job_is_killed_in_time_and_given_to_nobody(
    processes, sql, tmp_path, job_type
):
    web = await processes.web(lease_seconds=1)
    frozen = await processes.worker(web.url)
    payload = once(tmp_path) if job_type == "shell.once" else f"{tmp_path}/runs"
    job_id = await web.client.enqueue(job_type, payload, timeout=2)
    (pid,) = await pids_in(tmp_path / "runs")
    await asyncio.sleep(0.5)  # A program is running a moment before its worker tells the watchdog.
    frozen.process.send_signal(signal.SIGSTOP)
    await processes.worker(web.url)
    await until(lambda: not alive(pid), within=10)
    assert (await web.client.get(job_id)).status == "running"
    lease = await sql.fetchval("SELECT exclusive_until - started_at FROM towline.running")
    assert 62 <= lease.total_seconds() < 64
    await sql.execute("UPDATE towline.running SET exclusive_until = now()")
    assert (await web.client.wait(job_id, timeout=10)).error.startswith("outcome unknown")
    assert await pids_in(tmp_path / "runs") == [pid]


async def test_a_late_result_settles_an_unknown_outcome(processes, sql, tmp_path):
    web = await processes.web(lease_seconds=1)
    worker = await processes.worker(web.url)
    job_id = await web.client.enqueue("shell.once", once(tmp_path, "sleep 0.5; echo paid"))
    await pids_in(tmp_path / "runs")
    worker.process.send_signal(signal.SIGSTOP)
    await sql.execute("UPDATE towline.running SET exclusive_until = now()")
    await becomes(web.client, job_id, "failed")
    worker.process.send_signal(signal.SIGCONT)
    job = await becomes(web.client, job_id, "done")
    assert (job.result, job.error, outcomes(job)) == ({"stdout": "paid\n"}, None, ["done"])
    assert (await web.client.stats()).jobs["failed"] == 0


async def test_a_retry_of_a_cancelled_once_job_waits_until_it_has_stopped(processes, tmp_path):
    web = await processes.web()
    frozen = await processes.worker(web.url)
    job_id = await web.client.enqueue("shell.once", once(tmp_path))
    await pids_in(tmp_path / "runs")
    frozen.process.send_signal(signal.SIGSTOP)
    await processes.worker(web.url)
    await web.client.cancel(job_id)
    assert "cancelled run to stop" in (await web.client.retry(job_id)).waiting_for
    await asyncio.sleep(1)
    assert len(await pids_in(tmp_path / "runs")) == 1
    frozen.process.send_signal(signal.SIGCONT)
    first, second = await pids_in(tmp_path / "runs", 2)
    assert (alive(first), alive(second)) == (False, True)


async def test_once_jobs_are_not_claimed_ahead_and_a_plain_failure_is_retried(start_web, tmp_path):
    claimed = []

    async def count(path, body, forward):
        answer = await forward()
        claimed.append(answer.body.count(b'"shell.once"') if path == "/worker/claims" else 0)
        return answer

    async with start_web() as web, relay(web.url, count) as url:
        ids = await web.client.enqueue_many([NewJob("shell.once", {"script": "true"})] * 30)
        async with working(url, worker_concurrency=2):
            await web.client.wait(ids[-1], timeout=20)
            job = await run(web.client, "shell.once", {"script": f"! mkdir {tmp_path}/first"})
    assert max(claimed) == 2 and outcomes(job) == ["failed", "done"]


async def test_a_once_job_that_was_lost_before_it_began_is_simply_queued_again(start_web):
    ask = {"protocol": 2, "worker": "w", "instance": 1, "number": 0, "queues": None, "wait": 0}
    async with start_web(lease_seconds=0.5) as web:
        job_id = await web.client.enqueue("external.once")
        await web.post("/worker/claims", ask | {"costs": {"external.once": 1}, "budget": 1})
        assert outcomes(await becomes(web.client, job_id, "queued")) == ["lost"]


async def test_a_once_job_of_a_worker_in_another_language(start_web, sql):
    async with start_web(lease_seconds=0.5) as web:
        job_id = await web.client.enqueue("external.once")
        claim = await web.claim(types=["external.once"])
        await sql.execute(
            "UPDATE towline.running SET deadline = now(), "
            "exclusive_until = exclusive_until - interval '660 s'"
        )
        assert (await becomes(web.client, job_id, "failed")).error.startswith("outcome unknown")
        assert (await web.post(f"/worker/{claim['id']}/result", {"result": 1})).status == 200
        assert (await web.client.get(job_id)).result == 1


@pytest.mark.parametrize(
    ("then", "wanted"), [("sleep 0.5", ["done"]), ("exec sleep 600", ["failed"])]
)
async def test_a_once_job_is_not_run_again_because_its_worker_slept_through_its_end(
    processes, sql, tmp_path, then, wanted
):
    web = await processes.web(lease_seconds=1)
    worker = await processes.worker(web.url)
    job_id = await web.client.enqueue("shell.once", once(tmp_path, then), timeout=1.5)
    await pids_in(tmp_path / "runs")
    worker.process.send_signal(signal.SIGSTOP)
    await sql.execute("UPDATE towline.running SET exclusive_until = now()")
    await becomes(web.client, job_id, "failed")
    await asyncio.sleep(1.5)
    worker.process.send_signal(signal.SIGCONT)

    async def has_been_heard():
        return outcomes(await web.client.get(job_id)) == wanted

    await until(has_been_heard)
    await asyncio.sleep(0.5)
    assert (await web.client.get(job_id)).status == wanted[0]
    assert len(await pids_in(tmp_path / "runs")) == 1


async def test_a_watchdog_that_is_killed_is_replaced(processes, tmp_path):
    def watchdogs():
        children = psutil.Process(worker.pid).children()
        return [one for one in children if alive(one.pid) and "watchdog" in one.cmdline()[-1]]

    web = await processes.web()
    worker = await processes.worker(web.url)
    await web.client.enqueue("shell", once(tmp_path))
    (pid,) = await pids_in(tmp_path / "runs")
    (first,) = watchdogs()
    first.kill()
    await until(lambda: not alive(first.pid))
    await until(watchdogs)
    await worker.exit_code(signal.SIGKILL)
    await until(lambda: not alive(pid))
