"""Files over a link that fails."""

import asyncio
import contextlib
import hashlib
import itertools
import random
import signal
import threading
from pathlib import Path

import pytest
from rig.wires import wire
from support import API_TOKEN, WORKER_TOKEN, becomes, run, until, working

from app import transfer
from app.client import Client, NewJob, StoreKey
from app.limits import MIB
from app.storage import s3
from app.storage.local import LocalStore
from app.web import publishing

LARGE = random.Random(3).randbytes(48 * MIB)
SHA256 = hashlib.sha256(LARGE).hexdigest()


@pytest.fixture
def over_a_wire(start_web, disk, monkeypatch):
    """Yields the web, and the wire by which a worker's files travel."""
    monkeypatch.setattr(transfer, "STALL_S", 2)

    @contextlib.asynccontextmanager
    async def start(worker=(), **settings):
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            if disk.settings:
                link = await enter(wire(disk.url))
                web = await enter(
                    start_web(**disk.settings, s3_worker_endpoint_url=link.url, **settings)
                )
                await enter(working(web.url, **dict(worker)))
            else:
                web = await enter(start_web(**settings))
                link = await enter(wire(web.url))
                await enter(working(link.url, **dict(worker)))
            yield web, link

    return start


def held(tmp_path, **more):
    return {"log": str(tmp_path / "log"), "release": str(tmp_path / "release"), **more}


async def scratch_folders(tmp_path):
    await until(lambda: (tmp_path / "log").exists() and (tmp_path / "log").read_text())
    return [Path(line) for line in (tmp_path / "log").read_text().splitlines()]


@pytest.mark.parametrize("fault", ["cut", "stall", "flip"])
@pytest.mark.parametrize("direction", ["down", "up"])
async def test_a_broken_transfer_goes_on_and_is_checked(over_a_wire, tmp_path, direction, fault):
    async with over_a_wire() as (web, link):
        source = await web.client.upload(LARGE)
        link.after(direction, 44 * MIB, fault)
        (tmp_path / "release").touch()
        job = await run(web.client, "file.held", held(tmp_path), files={"source": source.id})
        assert (job.status, job.files["copy"].sha256) == ("done", SHA256), job.error
        assert (await web.get(f"/v1/files/{job.files['copy'].id}")).body == LARGE
    assert link.meddle is None and len(await scratch_folders(tmp_path)) == len(job.history) == 1
    # A download repeats nothing unless it proves damaged; an upload, the parts in flight.
    repeated = 24 * MIB if direction == "up" else len(LARGE) if fault == "flip" else 0
    assert len(LARGE) <= link.carried[direction] < len(LARGE) + repeated + MIB


@pytest.mark.parametrize("fault", ["cut", "flip"])
async def test_the_client_goes_on_after_a_fault_too(start_web, disk, tmp_path, fault):
    async with (
        start_web(**disk.settings) as web,
        wire(web.url) as link,
        Client(link.url, API_TOKEN) as client,
    ):
        link.after("up", 44 * MIB, fault)
        file = await client.upload(LARGE)
        assert link.meddle is None and link.carried["up"] < 73 * MIB
        link.after("down", 44 * MIB, fault)
        assert (await client.download(file.id, tmp_path / "got")).read_bytes() == LARGE
        assert link.meddle is None and file.sha256 == SHA256


async def test_a_key_replaced_during_a_cut_is_not_spliced(over_a_wire, disk):
    disk.put("docs/a", LARGE)
    newer = LARGE[::-1]
    async with over_a_wire(storage_prefixes="docs") as (web, link):

        async def cut(direction, data):
            if link.carried["down"] > 20 * MIB:
                link.meddle = replace_before_the_next_try
                raise ConnectionError
            return data

        async def replace_before_the_next_try(direction, data):
            if data.startswith(b"GET "):
                link.meddle = None
                await asyncio.to_thread(disk.put, "docs/a", newer)
            return data

        link.meddle = cut
        job = await run(web.client, "file.copy", files={"source": StoreKey("docs/a")})
    assert job.files["copy"].sha256 == hashlib.sha256(newer).hexdigest()


async def test_a_file_damaged_in_the_store_fails_the_job_at_once(both, disk):
    async with both(**disk.settings) as client:
        source = await client.upload(b"right")
        disk.put(*disk.stored(), b"wrong")
        job = await run(client, "file.copy", files={"source": source.id})
    assert (job.status, job.attempts) == ("failed", 1) and "SHA-256" in job.error


@pytest.mark.parametrize("disk", ["s3"], indirect=True)
async def test_an_expired_url_is_replaced_and_the_program_runs_once(
    over_a_wire, tmp_path, monkeypatch
):
    monkeypatch.setattr(s3, "SIGNED_FOR_S", 2)
    monkeypatch.setattr(transfer, "STALL_S", 30)
    late, seen = {b"GET ", b"PUT "}, bytearray()

    async def delay_the_first_of_each(direction, data):
        seen.extend(data)
        if direction == "up" and data[:4] in late:
            late.remove(data[:4])
            await asyncio.sleep(3.1)
        return data

    async with over_a_wire() as (web, link):
        link.meddle = delay_the_first_of_each
        files = {"source": (await web.client.upload(b"content")).id}
        job_id = await web.client.enqueue("file.held", held(tmp_path), files=files, timeout=3)
        await scratch_folders(tmp_path)
        await asyncio.sleep(2.1)  # Any URL made before the job began has now expired too.
        (tmp_path / "release").touch()
        job = await web.client.wait(job_id, timeout=30)
    assert (job.status, job.files["copy"].size) == ("done", 7), job.error
    assert seen.count(b"Request has expired") == 2
    assert len(await scratch_folders(tmp_path)) == 1
    assert WORKER_TOKEN.encode() not in seen and b"towline-test-secret" not in seen


@pytest.mark.parametrize("disk", ["s3"], indirect=True)
async def test_a_job_is_not_done_until_its_output_is_stored_and_says_why(over_a_wire):
    async def no_uploads(direction, data):
        if data.startswith(b"PUT "):
            raise ConnectionError
        return data

    async with over_a_wire() as (web, link):
        link.meddle = no_uploads
        files = {"source": (await web.client.upload(b"content")).id}
        job_id = await web.client.enqueue("file.copy", files=files)

        async def says_why():
            progress = (await web.client.get(job_id)).progress
            return progress and "storing copy, and trying again" in (progress.message or "")

        await until(says_why)
        link.meddle = None
        assert (await web.client.wait(job_id, timeout=20)).files["copy"].size == 7


async def test_with_a_bucket_the_bytes_do_not_pass_through_the_web(start_web, bucket):
    async with start_web(**bucket.settings) as web, wire(web.url) as link, working(link.url):
        job = await run(
            web.client, "file.copy", files={"source": (await web.client.upload(LARGE)).id}
        )
    assert job.files["copy"].sha256 == SHA256 and sum(link.carried.values()) < 50_000


async def test_an_output_over_the_limit_fails_without_a_retry(both, tmp_path):
    (tmp_path / "jobs.toml").write_text(
        '[jobs.big]\nrun = ["truncate", "-s", "2000", "{out.a}"]\noutputs = { a = "a" }'
    )
    async with both(tmp_path / "jobs.toml", max_file_bytes=1000) as client:
        job = await run(client, "big")
    assert (job.status, job.attempts) == ("failed", 1) and "MAX_FILE_BYTES" in job.error


@pytest.mark.parametrize("way_out", ["done", "failed", "timeout", "cancel", "stop"])
async def test_the_scratch_folder_goes_on_every_way_out(start_web, tmp_path, way_out):
    async with start_web() as web, working(web.url) as worker:
        job_id = await web.client.enqueue(
            "file.held",
            held(tmp_path, fail=way_out == "failed"),
            files={"source": (await web.client.upload(b"private")).id},
            timeout=1 if way_out == "timeout" else 60,
        )
        (scratch,) = await scratch_folders(tmp_path)
        await until((scratch / "locked").exists)
        if way_out == "cancel":
            await web.client.cancel(job_id)
        elif way_out == "stop":
            worker.stop()
        elif way_out != "timeout":
            (tmp_path / "release").touch()
        await until(lambda: not scratch.exists())


async def test_a_cancel_stops_a_download(over_a_wire, state_dir):
    async with over_a_wire() as (web, link):
        source = await web.client.upload(LARGE)
        link.after("down", MIB, "stall")
        job_id = await web.client.enqueue("file.copy", files={"source": source.id})
        await until(lambda: link.meddle is None)
        assert list(state_dir.glob("workers/*/scratch/*/in/*"))
        await web.client.cancel(job_id)
        await until(lambda: not list(state_dir.glob("workers/*/scratch/*")), within=1.5)


async def test_the_next_start_clears_a_killed_workers_files_and_no_others(processes, tmp_path):
    web = await processes.web()
    files = {"source": (await web.client.upload(b"private")).id}
    workers = []
    for count in (1, 2):
        workers.append(await processes.worker(web.url, worker_concurrency=1))
        await web.client.enqueue("file.held", held(tmp_path), files=files)
        await scratch_folders(tmp_path)
        await until(lambda n=count: len((tmp_path / "log").read_text().splitlines()) == n)
    killed, living = await scratch_folders(tmp_path)
    await workers[0].exit_code(signal.SIGKILL)
    await processes.worker(web.url, worker_types="noop")
    assert (killed.exists(), living.exists()) == (False, True)


@pytest.mark.parametrize("disk", ["s3"], indirect=True)
async def test_transfers_overlap_with_computing_and_are_outside_the_timeout(over_a_wire):
    async def slowly(direction, data):
        if data.startswith((b"GET ", b"PUT ")):
            await asyncio.sleep(0.5)
        return data

    async with over_a_wire({"worker_concurrency": 1}) as (web, link):
        link.meddle = slowly
        files = {"source": (await web.client.upload(b"content")).id}
        job = NewJob("file.compute", {"seconds": 0.6}, files=files, timeout=1)
        ids = await web.client.enqueue_many([job] * 5)
        runs = sorted([(await becomes(web.client, one, "done")).result for one in ids])
    gaps = [later[0] - earlier[1] for earlier, later in itertools.pairwise(runs)]
    # The first job shows how long they take. In turn, each gap would be a second or more.
    assert min(gaps) >= 0 and sum(gaps[1:]) < 1


@pytest.mark.parametrize("disk", ["s3"], indirect=True)
async def test_a_store_out_of_reach_holds_up_no_job_that_has_no_files(over_a_wire):
    async def dead(direction, data):
        raise ConnectionError

    async with over_a_wire({"worker_concurrency": 2}) as (web, link):
        link.meddle = dead
        files = {"source": (await web.client.upload(b"content")).id}
        ids = await web.client.enqueue_many([NewJob("file.copy", files=files)] * 20)
        assert (await run(web.client, "noop")).status == "done"
        assert (await web.client.stats()).jobs["running"] <= 4
        link.meddle = None
        jobs = [await web.client.wait(job_id, timeout=10) for job_id in ids]
    assert {(job.status, len(job.history)) for job in jobs} == {("done", 1)}


async def test_a_bucket_that_keeps_refusing_an_input_fails_the_job(both, bucket, monkeypatch):
    sign = s3.S3Store.sign_read

    async def wrongly(store, key):
        return (await sign(store, key)).replace("Expires=300", "Expires=301")

    monkeypatch.setattr(s3.S3Store, "sign_read", wrongly)
    async with both(**bucket.settings) as client:
        job = await run(client, "file.copy", files={"source": (await client.upload(b"x")).id})
    assert job.status == "failed" and "keeps refusing the file: SignatureDoesNotMatch" in job.error


async def test_a_slow_save_to_a_key_holds_up_no_other_result_and_says_why(both, monkeypatch):
    monkeypatch.setattr(publishing, "WITHIN_S", 2)
    stalled, mended, publish = asyncio.Event(), asyncio.Event(), LocalStore.publish

    async def slowly(store, staged):
        if staged.key == "out/a":
            stalled.set()
            await mended.wait()
        await publish(store, staged)

    monkeypatch.setattr(LocalStore, "publish", slowly)
    async with both(storage_prefixes="out") as client:
        files = {"source": (await client.upload(b"x")).id}
        job_id = await client.enqueue("file.copy", files=files, save_to={"copy": "out/a"})
        await stalled.wait()
        assert (await client.wait(await client.enqueue("noop"), timeout=1.5)).status == "done"

        async def says_why():
            progress = (await client.get(job_id)).progress
            return progress and "took over 2 s" in progress.message

        await until(says_why)
        mended.set()
        assert (await client.wait(job_id, timeout=10)).files["copy"].key == "out/a"


async def test_handlers_threads_do_not_starve_transfers(both):
    release = threading.Event()
    loop = asyncio.get_running_loop()
    async with both() as client:
        hogs = [loop.run_in_executor(None, release.wait) for _ in range(40)]
        try:
            async with asyncio.timeout(10):
                files = {"source": (await client.upload(b"x")).id}
                assert (await run(client, "file.copy", files=files)).status == "done"
        finally:
            release.set()
            await asyncio.gather(*hogs)
