"""A parcel can be delivered, and its outputs removed, while it is being saved."""

import asyncio
import threading

import pytest
from support import outcomes, relay, until, working

from app.disk import sync
from app.jobs.scratch import Output
from app.protocol import Report
from app.worker.spool import Parcel, Spool


@pytest.fixture
def slow_disk(monkeypatch):
    """Yields the paths that have waited for it, and the event that lets them through."""
    waiting, go = [], threading.Event()

    def slowly(path):
        waiting.append(path)
        go.wait(20)
        sync(path)

    monkeypatch.setattr("app.worker.spool.sync", slowly)
    yield waiting, go
    go.set()


async def test_a_stalled_upload_that_ends_while_it_is_saved_is_no_fault_of_the_disk(
    start_web, slow_disk, caplog
):
    waiting, go = slow_disk

    async def stalls_until_saved(path, body, forward):
        if "/uploads/" in path:
            await until(lambda: waiting)
        return await forward()

    async with start_web() as web, relay(web.url, stalls_until_saved) as url, working(url):
        files = {"source": (await web.client.upload(b"x")).id}
        job = await web.client.wait(await web.client.enqueue("file.copy", files=files), timeout=15)
        await until(lambda: not waiting[0].exists())
        go.set()
        await until(lambda: len(waiting) > 1 or "only in memory" in caplog.text)
    assert outcomes(job) == ["done"] and "only in memory" not in caplog.text


async def test_the_rest_of_its_batch_is_saved(tmp_path, slow_disk):
    spool, go = Spool(), slow_disk[1]
    spool.open(tmp_path)
    delivered, stalled = parcels = [
        Parcel(Report(job_id, 7, "done"), {"copy": Output(tmp_path / f"{job_id}-7.0", "copy")})
        for job_id in (1, 2)
    ]
    for parcel in parcels:
        parcel.outputs["copy"].path.write_bytes(b"work")
        spool.count_outputs(parcel)
    saving = asyncio.create_task(spool.save(parcels))
    await until(lambda: delivered.attempt in spool)
    spool.settle([delivered.attempt])
    await until(lambda: not delivered.outputs["copy"].path.exists())
    go.set()
    await saving
    found = {parcel.attempt: parcel for parcel in Spool().open(tmp_path)}
    assert found[stalled.attempt].outputs["copy"].path.read_bytes() == b"work"
