"""The roles as processes of their own."""

import asyncio
import collections
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
from documents import Page, pdf
from support import ROOT, TOWLINE, alive, needs, run, until

from app.client import Client, NewJob


@needs("pdftotext")
async def test_the_readmes_job_runs_pdftotext_on_a_separate_worker(processes, tmp_path):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "jobs.toml").write_text(example)
    web = await processes.web(app_jobs="")
    file = await web.post("/v1/files", pdf(Page("Invoice 7 is PAID")))
    posted = await web.post("/v1/jobs", {"type": "pdf.text", "files": {"source": file.json["id"]}})
    await processes.worker(web.url, app_jobs="")
    job = (await web.get(f"/v1/jobs/{posted.json['id']}?wait=20")).json
    assert (job["status"], job["result"]["stdout"].strip()) == ("done", "Invoice 7 is PAID")
    assert await web.process.exit_code(signal.SIGTERM) == 0


async def test_eight_workers_and_two_webs_run_100_000_jobs_each_exactly_once(
    processes, sql, tmp_path
):
    webs = await asyncio.gather(processes.web(), processes.web())
    await asyncio.gather(
        *(processes.worker(webs[n % 2].url, worker_name=f"w{n}") for n in range(8))
    )

    async def produce(web):
        batch = [
            NewJob("note", f"{tmp_path}/runs", group=f"g{n % 7}", priority=n % 3)
            for n in range(5000)
        ]
        return [job_id for _ in range(10) for job_id in await web.client.enqueue_many(batch)]

    accepted = [job_id for ids in await asyncio.gather(*map(produce, webs)) for job_id in ids]

    async def all_done():
        await asyncio.sleep(0.2)
        return (await webs[0].client.stats()).jobs["done"] >= 100_000

    await until(all_done, within=100)
    runs = collections.Counter(map(int, (tmp_path / "runs").read_text().split()))
    assert len(runs) == 100_000
    assert runs == dict.fromkeys(accepted, 1)
    recorded = await sql.fetchrow(
        "SELECT count(*), count(DISTINCT worker) FROM towline.job_status "
        "WHERE status = 'done' AND attempts = 1"
    )
    assert tuple(recorded) == (100_000, 8)


async def test_a_worker_opens_no_port_and_loads_nothing_of_the_web(processes):
    web = await processes.web()
    worker = await processes.worker(web.url, pythonprofileimporttime=1)
    await run(web.client, "text.upper", {"text": "a"})
    imported = set(re.findall(r"\| +([\w.]+)$", worker.log, re.MULTILINE))
    assert "app.worker.worker" in imported
    assert not imported & {"asyncpg", "aiobotocore", "aiohttp.web", "app.web", "app.queue"}
    connections = psutil.Process(worker.pid).net_connections()
    assert {connection.status for connection in connections} == {psutil.CONN_ESTABLISHED}


def test_a_mistake_stops_the_start_with_one_message_and_no_traceback(tmp_path):
    def start(env_file, jobs=""):
        (tmp_path / ".env").write_text(env_file)
        (tmp_path / "jobs.toml").write_text(jobs)
        done = subprocess.run(
            [sys.executable, "-m", "app", "run"],
            cwd=tmp_path,
            env={},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        return done.stderr

    assert "DATABASE_URL is not set" in start("")
    assert "WEB_API_BASE is not set" in start("APP_ROLE=worker")
    assert 'jobs.toml: [jobs."a"]: run must be' in start("DATABASE_URL=embedded", "[jobs.a]\nrun=1")


@needs("curl", "pdftotext")
async def test_ops_dev_serves_stops_cleanly_and_keeps_its_data(processes, tmp_path):
    # Its setup needs the real environment, but no setting of the developer's may get in.
    env = {**os.environ, "STATE_DIR": str(tmp_path / "state"), "PORT": "0", "API_TOKEN": ""}
    env |= {"DATABASE_URL": "embedded", "APP_JOBS": ""}
    tokens = set()
    for sample_id in (1, 3):
        dev = await processes.start(ROOT / "ops/dev", env=env)
        url = (await dev.says(r"Serving on (\S+),"))[1]
        result = '{"pages":1,"ocr_pages":0,"text":"Hello from Towline'
        assert f"Sample job {sample_id} (doc.index) is done: {result}" in dev.log
        line = re.search(r"^ +(curl .*)$", dev.log, re.MULTILINE)[1]
        pasted = await processes.start("sh", "-c", line, env={})
        assert await pasted.exit_code() == 0
        assert f'"result":{result}' in pasted.log
        tokens.add(token := re.search(r"Bearer (\w+)", line)[1])
        async with Client(url, token) as client:
            assert (await client.stats()).jobs["done"] == sample_id + 1
        family = [child.pid for child in psutil.Process(dev.pid).children(recursive=True)]
        assert len(family) > 2
        os.killpg(dev.pid, signal.SIGINT)  # As a terminal sends it.
        assert await dev.exit_code() == 0
        assert not any(map(alive, family))
        assert "Traceback" not in dev.log
    assert len(tokens) == 1
    assert (tmp_path / "state/dev-api-token").stat().st_mode & 0o777 == 0o600


async def test_without_pdftotext_the_sample_is_a_plain_program(processes, database_url, tmp_path):
    (tmp_path / "tr").symlink_to(shutil.which("tr"))
    env = {"PORT": "0", "DATABASE_URL": database_url, "STATE_DIR": str(tmp_path)}
    dev = await processes.start(TOWLINE, "dev", "--sample", env=env | {"PATH": str(tmp_path)})
    await dev.says(r'\(sample.upper\) is done: {"stdout":"HELLO FROM TOWLINE"}')


async def test_dev_listens_on_loopback_whatever_host_says(processes, database_url, tmp_path):
    env = {"HOST": "0.0.0.0", "PORT": "0", "DATABASE_URL": database_url, "STATE_DIR": str(tmp_path)}
    dev = await processes.start(TOWLINE, "dev", env=env)
    await dev.says("Serving on")
    sockets = psutil.Process(dev.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    assert not (tmp_path / "postgres").exists()
