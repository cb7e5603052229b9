"""An attempt reaches only its own files, and only the winner's outputs count."""

import asyncio

from support import http

from app.storage.local import LocalStore


async def claimed(web, **options):
    source = await web.client.upload(b"given", "a.txt")
    await web.client.enqueue("file.foreign", files={"source": source.id}, **options)
    return await web.claim(types=["file.foreign"])


async def test_a_worker_in_another_language_gets_and_puts_files(start_web, disk):
    async with start_web(**disk.settings) as web:
        job = await claimed(web)
        base = f"/worker/{job['id']}"
        assert (job["files"]["source"]["name"], job["files"]["source"]["size"]) == ("a.txt", 5)
        assert (await web.get(f"{base}/files/source")).body == b"given"
        first = await web.get(f"{base}/files/source", allow_redirects=False)
        assert first.status == (307 if disk.settings else 200)
        assert 'did you mean "source"' in (await web.get(f"{base}/files/sorce")).message

        early = await web.post(f"{base}/result", {})
        assert early.status == 422 and '"copy" is not stored' in early.message
        assert (await web.post(f"{base}/progress", {"fraction": 0.5})).status == 200
        await web.put(f"{base}/files/copy", b"a first try")
        assert (await web.put(f"{base}/files/copy?name=b.txt", b"made")).status == 200
        running = await web.client.get(job["job_id"])
        assert (running.files, running.progress.fraction) == ({}, 0.5)
        assert (await web.post(f"{base}/result", {})).status == 200

        done = await web.client.get(job["job_id"])
        assert (done.files["copy"].name, done.progress) == ("b.txt", None)
        assert (await web.get(f"/v1/files/{done.files['copy'].id}")).body == b"made"


async def test_a_stale_attempt_cannot_read_or_overwrite(start_web, disk):
    async with start_web(**disk.settings, storage_prefixes="out") as web:
        stale = await claimed(web, save_to={"copy": "out/a"})
        await web.put(f"/worker/{stale['id']}/files/copy", b"stale")
        assert "out/a" not in disk.stored()
        await web.client.cancel(stale["job_id"])
        await web.client.retry(stale["job_id"])
        winner = await web.claim(types=["file.foreign"])
        await web.put(f"/worker/{winner['id']}/files/copy", b"winner")
        for _ in range(2):
            assert (await web.post(f"/worker/{winner['id']}/result", {})).status == 200

        for attempt, code in ((stale, "superseded"), (winner, "already_ended")):
            for method, path, body in [
                ("GET", "files/source", None),
                ("PUT", "files/copy", b"late"),
                ("POST", "uploads/copy", {"name": "a", "size": 1}),
                ("POST", f"uploads/copy/parts/1?sha256={'0' * 64}", None),
            ]:
                answer = await http(web.url, method, f"/worker/{attempt['id']}/{path}", body)
                assert answer.json["error"]["code"] == code
            assert (await web.post(f"/worker/{attempt['id']}/progress", {})).status == 409
        token = int(stale["id"].partition("-")[2], 16)
        report = [stale["job_id"], token, "done", None, None, False, True]
        late = await web.post("/worker/reports", {"protocol": 2, "reports": [report]})
        assert late.json["superseded"] == [[stale["job_id"], token]]
        assert disk.get("out/a") == b"winner"


async def test_an_attempt_cannot_lose_its_job_while_it_saves_to_a_key(start_web, monkeypatch):
    publishing, go_on, publish = asyncio.Event(), asyncio.Event(), LocalStore.publish

    async def slowly(store, staged):
        publishing.set()
        await go_on.wait()
        await publish(store, staged)

    async with start_web(storage_prefixes="out") as web:
        job = await claimed(web, save_to={"copy": "out/a"})
        await web.put(f"/worker/{job['id']}/files/copy", b"made")
        monkeypatch.setattr(LocalStore, "publish", slowly)
        result = asyncio.create_task(web.post(f"/worker/{job['id']}/result", {}))
        await publishing.wait()
        cancel = asyncio.create_task(web.post(f"/v1/jobs/{job['job_id']}/cancel"))
        await asyncio.sleep(0.2)
        assert (await web.client.get(job["job_id"])).status == "running"
        go_on.set()
        assert ((await result).status, (await cancel).status) == (200, 409)


async def test_no_key_is_replaced_when_another_of_the_jobs_keys_is_unusable(start_web, state_dir):
    out = state_dir / "files/out"
    (out / "folder").mkdir(parents=True)
    (out / "kept").write_text("older")
    (out / "kept").chmod(0o600)
    (state_dir / "jobs.toml").write_text('[jobs."file.foreign"]')
    async with start_web(storage_prefixes="out", app_jobs=state_dir / "jobs.toml") as web:
        for second, status, content in [("folder", "failed", "older"), ("new", "done", "made")]:
            job = await claimed(web, save_to={"a": "out/kept", "b": f"out/{second}"})
            for role in "ab":
                await web.put(f"/worker/{job['id']}/files/{role}", b"made")
            await web.post(f"/worker/{job['id']}/result", {})
            assert (await web.client.get(job["job_id"])).status == status
            assert (out / "kept").read_text() == content
    assert (out / "kept").stat().st_mode & 0o777 == 0o600
