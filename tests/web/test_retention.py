import asyncio
import uuid

import pytest
from support import environment, run, until

from app.client import NewJob, Refused, StoreKey
from app.settings import WebSettings
from app.storage import open_store
from app.web.retention import Retention


@pytest.fixture
async def tidy(db, disk):
    """One whole pass of both chores, with default settings."""
    settings = WebSettings.read(environment(database_url="embedded", **disk.settings))
    async with open_store(settings) as store:
        retention = Retention(db, store, settings)

        async def once():
            while await retention.prune_jobs() < 60:
                pass
            await retention.sweep_files()

        yield once


async def age(sql, days, *job_ids):
    """As if these jobs had ended, and every file had been made, so long ago."""
    ago = f"interval '{days} days'"
    await sql.execute(f"UPDATE towline.files SET check_at = check_at - {ago}")
    await sql.execute(f"UPDATE towline.migrations SET applied_at = applied_at - {ago}")
    await sql.execute(f"UPDATE towline.jobs SET created_at = created_at - {ago}")
    await sql.execute(
        f"UPDATE towline.finished SET finished_at = finished_at - {ago} WHERE job_id = ANY ($1)",
        job_ids,
    )


async def test_files_go_with_the_last_job_that_refers_to_them(both, disk, sql, tidy):
    disk.put("docs/own", b"own")
    async with both(**disk.settings, storage_prefixes="docs") as client:
        shared = {"source": (await client.upload(b"shared")).id}
        first = await run(client, "file.copy", files=shared)
        second = await run(client, "file.copy", files=shared)
        own = {"source": StoreKey("docs/own")}
        saved = await run(client, "file.copy", files=own, save_to={"copy": "docs/saved"})
        waiting = await client.enqueue("file.foreign", files={"source": first.files["copy"].id})

        async def left():
            await tidy()
            rows = await sql.fetch("SELECT id::text, key FROM towline.files")
            assert disk.stored() == {key for _, key in rows} | {"docs/own", "docs/saved"}
            return {file_id for file_id, _ in rows}

        everything = await left()
        await age(sql, 13, first.id, saved.id)
        assert await left() == everything and len(everything) == 4
        await age(sql, 2, first.id, saved.id)
        assert await left() == everything - {saved.files["copy"].id}
        with pytest.raises(Refused, match="404"):
            await client.get(first.id)
        await age(sql, 1000, second.id)
        assert await left() == {first.files["copy"].id}
        await client.cancel(waiting)
        await age(sql, 15, waiting)
        assert await left() == set()
        assert not await sql.fetchval("SELECT count(*) FROM towline.trash")


async def test_unused_abandoned_and_losing_uploads_are_cleared(start_web, disk, sql, tidy):
    async with start_web(**disk.settings, storage_prefixes="out") as web:
        used, unused = await web.client.upload(b"used"), await web.client.upload(b"unused")
        await web.post(f"/v1/uploads/{uuid.uuid4()}", {"name": "abandoned", "size": 5})
        await web.client.enqueue(
            "file.foreign", files={"source": used.id}, save_to={"copy": "out/a"}
        )
        job = await web.claim(types=["file.foreign"])
        for role in ("copy", "extra"):
            await web.put(f"/worker/{job['id']}/files/{role}", b"made")
        await age(sql, 0.9)
        await tidy()
        assert (len(disk.stored()), disk.unfinished()) == (3, 2)
        await age(sql, 0.2)
        await tidy()
        assert (len(disk.stored()), disk.unfinished()) == (2, 1)  # The attempt can still win.
        assert (await web.get(f"/v1/files/{unused.id}")).status == 404
        await web.post(f"/worker/{job['id']}/fail", {"fatal": True})
        await age(sql, 1)
        await tidy()
        assert (len(disk.stored()), disk.unfinished()) == (1, 0)
        assert (await web.get(f"/v1/files/{used.id}")).body == b"used"  # For a retry by hand.


async def test_a_job_accepted_as_its_file_expires_has_that_file(start_web, db, sql):
    async def post(client, file):
        try:
            return await client.enqueue("file.foreign", files={"source": file.id})
        except Refused as refused:
            assert refused.status == 422

    async with start_web() as web:
        for step in range(40):
            file = await web.client.upload(b"x")
            await age(sql, 2)
            posting = asyncio.create_task(post(web.client, file))
            await asyncio.sleep(step / 10_000)
            await db.scans.execute("SELECT towline.sweep_files(100)")
            wanted = 200 if await posting else 404
            assert (await web.get(f"/v1/files/{file.id}")).status == wanted


async def test_done_jobs_are_kept_14_days_failed_90_and_unfinished_for_ever(both, sql, db):
    async with both() as client:
        queued = await client.enqueue("noop", delay=10**8)
        failed = await run(client, "file.forgetful", max_attempts=1)
        done = await client.enqueue_many(NewJob("noop", key=str(n)) for n in range(2500))
        await until(lambda: sql.fetchval("SELECT count(*) = 2501 FROM towline.finished"))
        retention = Retention(db, None, WebSettings.read(environment(database_url="embedded")))

        async def counts():
            while await retention.prune_jobs() < 60:
                pass
            jobs = (await client.stats()).jobs
            assert sum(jobs.values()) == await sql.fetchval("SELECT count(*) FROM towline.jobs")
            return jobs["queued"], jobs["done"], jobs["failed"]

        await age(sql, 15, failed.id, *done[:-1])
        assert await counts() == (1, 1, 1)
        assert not (await client.submit(NewJob("noop", key="0", delay=10**8))).duplicate
        await age(sql, 76, failed.id)
        assert await counts() == (2, 1, 0)
        assert (await client.get(queued)).status == "queued"


@pytest.mark.parametrize(("days", "left"), [("0.00001", 0), ("forever", 1)])
async def test_the_web_prunes_by_itself(both, sql, days, left):
    async with both() as client:
        await age(sql, 1000, (await run(client, "noop")).id)
    async with both(retention_days=days):
        await asyncio.sleep(0.5)
        await until(lambda: sql.fetchval("SELECT count(*) = $1 FROM towline.jobs", left))
