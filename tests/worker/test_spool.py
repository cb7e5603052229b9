"""Finished work outlasts outages and restarts, and is never run again for them."""

import asyncio
import contextlib
import os
import signal
import subprocess
from pathlib import Path

import aiohttp.web
import pytest
from rig.wires import wire
from support import becomes, outcomes, pids_in, relay, run, until, working

from app.client import NewJob

LEASE_S = 1


def gated(tmp_path, then='cp "$0" "$1"', name="runs"):
    """A program that notes each run, and ends once `release` exists."""
    wait = f"until [ -e {tmp_path}/release ]; do sleep 0.02; done"
    return {"script": f"echo $$ >> {tmp_path}/{name}; {wait}; {then}"}


def spooled(state_dir):
    return list(state_dir.glob("workers/*/spool-*/*.json"))


def leftovers(state_dir):
    return [path for path in state_dir.glob("workers/**/*") if path.is_file()]


async def dead(direction, data):
    raise ConnectionError


async def silent(direction, data):
    await asyncio.Event().wait()


async def test_the_web_stops_then_the_worker_is_killed_and_the_job_is_done_once(
    processes, disk, tmp_path, state_dir
):
    settings = {"lease_seconds": LEASE_S, **disk.settings}
    web = await processes.web(**settings)
    worker = await processes.worker(web.url)
    files = {"source": (await web.client.upload(b"a scan")).id}
    good = await web.client.enqueue("file.shell", gated(tmp_path), files=files)
    bad = await web.client.enqueue("shell", gated(tmp_path, "exit 3"))
    await pids_in(tmp_path / "runs", 2)
    await web.process.exit_code(signal.SIGTERM)
    await asyncio.sleep(3 * LEASE_S)
    (tmp_path / "release").touch()
    await until(lambda: len(spooled(state_dir)) == 2)
    await worker.exit_code(signal.SIGKILL)

    worker = await processes.worker(web.url, says="no answer")
    await asyncio.sleep(1)
    web = await processes.web(**settings, port=web.url.rpartition(":")[2])
    done, failed = [await web.client.wait(job_id, timeout=20) for job_id in (good, bad)]
    assert (outcomes(done), outcomes(failed), failed.error) == (
        ["done"],
        ["failed"],
        "ProgramFailed: 3",
    )
    assert (await web.get(f"/v1/files/{done.files['copy'].id}")).body == b"a scan"
    assert len(await pids_in(tmp_path / "runs")) == 2
    await until(lambda: not leftovers(state_dir))
    assert worker.log.count("no answer") == 1 and "Traceback" not in worker.log


@pytest.mark.parametrize("fault", [dead, silent])
@pytest.mark.parametrize("then", ["it runs on", "it ends", "it ends and the worker is killed"])
async def test_a_lone_worker_is_cut_off_for_three_leases(
    processes, tmp_path, state_dir, fault, then
):
    web = await processes.web(lease_seconds=LEASE_S, storage_prefixes="out")
    async with wire(web.url) as link:
        worker = await processes.worker(link.url)
        files = {"source": (await web.client.upload(b"a scan")).id}
        job_id = await web.client.enqueue(
            "file.shell", gated(tmp_path), files=files, save_to={"copy": "out/a"}
        )
        await pids_in(tmp_path / "runs")
        link.meddle = fault
        await asyncio.sleep(3 * LEASE_S)
        assert outcomes(await becomes(web.client, job_id, "queued")) == ["lost"]
        if then != "it runs on":
            (tmp_path / "release").touch()
            await until(lambda: spooled(state_dir))
        if "killed" in then:
            await worker.exit_code(signal.SIGKILL)
        link.meddle = None
        link.cut()
        if "killed" in then:
            await processes.worker(link.url)
        if then == "it runs on":
            await becomes(web.client, job_id, "running")
            (tmp_path / "release").touch()
        job = await web.client.wait(job_id, timeout=30)
        assert (outcomes(job), job.attempts) == (["done"], 1)
        assert (state_dir / "files/out/a").read_bytes() == b"a scan"
        assert len(await pids_in(tmp_path / "runs")) == 1
        await until(lambda: not leftovers(state_dir))


@pytest.mark.parametrize("first", ["returns", "starts afresh", "returns just in time"])
async def test_the_first_worker_back_does_not_take_its_neighbours_job(start_web, tmp_path, first):
    async with (
        start_web(lease_seconds=4) as web,
        wire(web.url) as early,
        wire(web.url) as late,
        working(late.url, worker_name="late"),
        contextlib.AsyncExitStack() as stack,
    ):
        job_id = await web.client.enqueue("shell", gated(tmp_path, "true"))
        await pids_in(tmp_path / "runs")
        if first != "starts afresh":
            await (await stack.enter_async_context(working(early.url))).connected.wait()
        await asyncio.sleep(0.2)
        for link in (early, late):
            link.meddle = dead
            link.cut()
        if first == "returns just in time":
            await asyncio.sleep(2.6)
        else:
            await becomes(web.client, job_id, "queued")
        (tmp_path / "release").touch()
        early.meddle = None
        if first == "starts afresh":
            await stack.enter_async_context(working(early.url))
        assert (await run(web.client, "noop")).worker != "late"
        await asyncio.sleep(1 if first == "returns just in time" else 0)
        late.meddle = None
        job = await web.client.wait(job_id, timeout=20)
    assert (job.worker, outcomes(job)) == ("late", ["done"])


async def test_a_quick_jobs_outputs_are_kept_when_their_upload_stalls(start_web, state_dir):
    async def no_uploads(path, body, forward):
        return await (asyncio.Event().wait() if "/uploads/" in path else forward())

    async with start_web() as web, relay(web.url, no_uploads) as url, working(url):
        await web.client.enqueue("file.copy", files={"source": (await web.client.upload(b"x")).id})
        await until(lambda: spooled(state_dir), within=5)


async def test_refused_results_delay_no_other_and_do_not_keep_a_worker_from_leaving(
    start_web, state_dir
):
    async def small_bodies_only(path, body, forward):
        too_large = path == "/worker/reports" and len(body) > 5000
        return aiohttp.web.Response(status=413) if too_large else await forward()

    async with start_web() as web, relay(web.url, small_bodies_only) as url:
        ids = await web.client.enqueue_many([NewJob("echo", "x" * 6000)] * 50)
        async with working(url, worker_max_time=4) as worker:
            await until(lambda: spooled(state_dir))
            await web.client.wait(await web.client.enqueue("noop"), timeout=3)
            await asyncio.wait_for(asyncio.shield(worker.task), 15)
        async with working(web.url):
            assert [outcomes(await web.client.wait(n, timeout=10)) for n in ids] == [["done"]] * 50


async def test_slow_work_is_on_disk_before_it_is_sent_and_quick_work_is_not(start_web, state_dir):
    seen = []

    async def look(path, body, forward):
        if path == "/worker/reports":
            seen.append(len(spooled(state_dir)))
        return await forward()

    async with start_web() as web, relay(web.url, look) as url, working(url):
        for seconds in (0, 1.05):
            await run(web.client, "sleep", {"seconds": seconds})
    assert seen == [0, 1]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_quick_results_that_cannot_be_sent_are_kept_too(processes, tmp_path, state_dir, how):
    async def no_reports(path, body, forward):
        return aiohttp.web.Response(status=502) if path == "/worker/reports" else await forward()

    web = await processes.web()
    ids = await web.client.enqueue_many([NewJob("note", f"{tmp_path}/runs")] * 500)
    async with relay(web.url, no_reports) as url:
        worker = await processes.worker(url)
        await pids_in(tmp_path / "runs", 500)
        await until(lambda: sum(f.read_text().count("job_id") for f in spooled(state_dir)) == 500)
        await worker.exit_code(how)
    await processes.worker(web.url)  # At another address, and still the same web.
    assert outcomes(await web.client.wait(ids[-1], timeout=10)) == ["done"]
    await until(lambda: not leftovers(state_dir))
    assert (await web.client.stats()).jobs["done"] == len(await pids_in(tmp_path / "runs")) == 500


async def test_the_next_start_frees_a_killed_workers_jobs_at_once(processes, tmp_path):
    web = await processes.web(lease_seconds=600)
    killed = await processes.worker(web.url, worker_concurrency=1, worker_name="killed")
    await processes.worker(web.url, worker_types="gate", worker_name="neighbour")
    freed = await web.client.enqueue("shell", gated(tmp_path, "true"))
    untouched = await web.client.enqueue("gate", {"file": f"{tmp_path}/release"}, delay=0.3)
    await pids_in(tmp_path / "release.starts")
    await killed.exit_code(signal.SIGKILL)
    await processes.worker(web.url)
    await pids_in(tmp_path / "runs", 2)
    (tmp_path / "release").touch()
    jobs = [await web.client.wait(job_id, timeout=10) for job_id in (freed, untouched)]
    assert [(outcomes(job), job.attempts) for job in jobs] == [(["lost", "done"], 1), (["done"], 1)]


async def test_a_spool_in_format_1_is_delivered_to_its_own_web_alone(
    start_web, new_database, sql, state_dir, caplog
):
    async with start_web() as web:
        job_id = await web.client.enqueue("external")
        token = int((await web.claim())["id"].partition("-")[2], 16)
        spool = (
            state_dir / f"workers/7/spool-{await sql.fetchval('SELECT id FROM towline.cluster')}"
        )
        spool.mkdir(parents=True)
        (spool / "x.0").write_text("made")
        (spool / "torn.partial").write_text('{"format": 1, "ent')
        (spool / "a.json").write_text(
            f'{{"format": 1, "entries": [{{"job_id": {job_id}, "token": {token}, "outcome": "done",'
            '"result": [1], "error": null, "fatal": false, "publish": false,'
            '"outputs": {"text": ["x.0", "a.txt"]}}]}'
        )
        (state_dir / "workers/.DS_Store").touch()
        async with start_web(database_url=await new_database()) as other, working(other.url):
            await run(other.client, "noop")
        assert (spool / "a.json").exists() and "for another web" in caplog.text
        async with working(web.url):
            job = await web.client.wait(job_id, timeout=10)
        assert (job.result, job.files["text"].name, job.files["text"].size) == ([1], "a.txt", 4)
    assert os.listdir(state_dir / "workers") == [".DS_Store"]


async def test_an_entry_that_was_delivered_just_before_a_kill_is_cleared(
    processes, tmp_path, state_dir
):
    async def lose_the_answer(path, body, forward):
        answer = await forward()
        return await asyncio.Event().wait() if path == "/worker/reports" else answer

    web = await processes.web()
    async with relay(web.url, lose_the_answer) as url:
        worker = await processes.worker(url)
        files = {"source": (await web.client.upload(b"x")).id}
        job = await run(web.client, "file.shell", {"script": 'sleep 1; cp "$0" "$1"'}, files=files)
        await worker.exit_code(signal.SIGKILL)
    assert spooled(state_dir)
    await processes.worker(web.url)
    await until(lambda: not leftovers(state_dir))
    assert await web.client.get(job.id) == job


async def test_a_spool_file_that_cannot_be_read_is_kept(start_web, sql, state_dir, caplog):
    async with start_web() as web:
        spool = (
            state_dir / f"workers/7/spool-{await sql.fetchval('SELECT id FROM towline.cluster')}"
        )
        spool.mkdir(parents=True)
        (spool / "a.json").write_text('{"format": 99}')
        (spool / "x.0").write_text("its output")
        async with working(web.url):
            assert (await run(web.client, "noop")).status == "done"
    assert sorted(path.name for path in leftovers(state_dir)) == ["a.json", "x.0"]
    assert "a.json cannot be read" in caplog.text


async def why_waiting(client, job_id, words):
    async def said():
        return words in ((await client.get(job_id)).waiting_for or "")

    await until(said)


async def test_a_full_spool_stops_the_claims_and_says_so(start_web):
    blocked = True

    async def no_parts(path, body, forward):
        return (
            aiohttp.web.Response(status=413) if blocked and "/parts/" in path else await forward()
        )

    async with (
        start_web() as web,
        relay(web.url, no_parts) as url,
        working(url, worker_spool_bytes=25_000, worker_concurrency=1),
    ):
        files = {"source": (await web.client.upload(bytes(10_000))).id}
        job = NewJob("file.shell", {"script": 'sleep 0.3; cp "$0" "$1"'}, files=files)
        ids = await web.client.enqueue_many([job] * 8)
        await why_waiting(web.client, ids[-1], "takes no jobs while its spool")
        assert 3 <= (await web.client.stats()).jobs["running"] <= 5
        assert "client_max_body_size" in (await web.client.get(ids[0])).progress.message
        blocked = False
        assert [outcomes(await web.client.wait(n, timeout=30)) for n in ids] == [["done"]] * 8


def can_mount():
    with contextlib.suppress(OSError):
        return subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode == 0
    return False


@pytest.mark.skipif(not can_mount(), reason="needs user namespaces, for a small disk of its own")
async def test_a_full_disk_stops_the_claims_and_fails_no_job(processes, tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    mounting = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m x "$0" && exec "$@"',
        small,
    ]
    web = await processes.web(lease_seconds=1)
    worker = await processes.worker(web.url, before=mounting, state_dir=small)
    filler = Path(f"/proc/{worker.pid}/root{small}/filler")
    files = {"source": (await web.client.upload(bytes(100_000))).id}
    writing = await web.client.enqueue("file.shell", gated(tmp_path), files=files)
    ending = await web.client.enqueue("shell", gated(tmp_path, "sleep 1; echo kept", "other"))
    await pids_in(tmp_path / "runs")
    await pids_in(tmp_path / "other")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(9_000_000))
    (tmp_path / "release").touch()
    assert (await web.client.wait(ending, timeout=10)).result == {"stdout": "kept\n"}
    await why_waiting(web.client, writing, "takes no jobs while the disk")
    assert "STATE_DIR is full" in (await web.client.stats()).workers[0].not_claiming
    filler.unlink()
    job = await web.client.wait(writing, timeout=20)
    assert (outcomes(job), job.attempts, job.files["copy"].size) == (
        ["interrupted", "done"],
        1,
        100_000,
    )

    # One that can never fit waits longer each time, holds up no other, and is not downloaded.
    huge = {"source": (await web.client.upload(bytes(9_000_000))).id}
    job_id = await web.client.enqueue("file.copy", files=huge)
    await why_waiting(web.client, job_id, "at 20")
    assert (await web.client.get(job_id)).history[0].error == "the worker's disk was full"
    assert (await run(web.client, "noop")).status == "done"
