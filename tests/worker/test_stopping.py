import asyncio
import signal

from support import alive, pids_in, working

from app.client import NewJob


async def test_sigterm_finishes_what_fits_the_grace_and_hands_back_the_rest(processes, tmp_path):
    web = await processes.web(lease_seconds=1)
    worker = await processes.worker(web.url, worker_grace_seconds=3)
    long = await web.client.enqueue("shell", {"script": f"echo $$ > {tmp_path}/pid; sleep 600"})
    short = await web.client.enqueue("gate", {"file": f"{tmp_path}/gate"})
    (pid,) = await pids_in(tmp_path / "pid")
    await pids_in(tmp_path / "gate.starts")
    worker.process.send_signal(signal.SIGTERM)
    await worker.says("to end")
    later = await web.client.enqueue("noop")
    await asyncio.sleep(1.5)  # Only heartbeats keep the jobs this long.
    (tmp_path / "gate").touch()
    assert await worker.exit_code() == 0
    jobs = [await web.client.get(job_id) for job_id in (short, long, later)]
    assert [(job.status, job.attempts, [a.outcome for a in job.history]) for job in jobs] == [
        ("done", 1, ["done"]),
        ("queued", 0, ["interrupted"]),
        ("queued", 0, []),
    ]
    assert not alive(pid)
    assert [worker.online for worker in (await web.client.stats()).workers] == [False]


async def test_a_second_signal_ends_the_grace_period(processes, tmp_path):
    web = await processes.web()
    worker = await processes.worker(web.url)
    job_id = await web.client.enqueue("gate", {"file": f"{tmp_path}/gate"})
    await pids_in(tmp_path / "gate.starts")
    worker.process.send_signal(signal.SIGINT)
    await worker.says("signal again")
    assert await worker.exit_code(signal.SIGINT) == 0
    assert (await web.client.get(job_id)).status == "queued"


async def test_max_time_stops_claiming_and_lets_jobs_outlast_the_grace(start_web):
    async with start_web() as web:
        await web.client.enqueue_many([NewJob("sleep", {"seconds": 2})] * 2)
        settings = {"worker_max_time": 1, "worker_grace_seconds": 0, "worker_concurrency": 1}
        async with working(web.url, **settings) as worker:
            await asyncio.wait_for(asyncio.shield(worker.task), 20)
        assert [job.status for job in (await web.client.jobs()).jobs] == ["queued", "done"]


async def test_stopping_in_the_midst_of_a_backlog_strands_and_doubles_nothing(start_web, tmp_path):
    file = tmp_path / "runs"
    async with start_web() as web:
        for _ in range(3):
            await web.client.enqueue_many([NewJob("note", str(file))] * 10_000)
        for ran in (100, 3000):
            async with working(web.url, worker_concurrency=8):
                await pids_in(file, ran)
            await asyncio.sleep(0.3)  # The web may be putting back a claim that was cut off.
            counts, runs = (await web.client.stats()).jobs, await pids_in(file)
            assert (counts["running"], counts["done"]) == (0, len(runs))
            assert len(set(runs)) == len(runs)


async def test_a_handlers_thread_does_not_keep_the_worker_alive(processes, tmp_path):
    web = await processes.web()
    worker = await processes.worker(web.url, worker_grace_seconds=0)
    await web.client.enqueue("thread", f"{tmp_path}/sees_token")
    assert await pids_in(tmp_path / "sees_token") == [0]
    assert await worker.exit_code(signal.SIGTERM) == 0
