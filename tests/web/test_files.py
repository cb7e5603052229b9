"""Files through the producers' routes, and through jobs."""

import gzip
import hashlib
import random
import uuid
from urllib.parse import quote, unquote

import pytest
from support import http, needs, run, until

from app.client import NewJob, Refused, StoreKey
from app.limits import MIB

LARGE = random.Random(2).randbytes(20 * MIB)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


async def test_a_file_streams_up_and_down_with_ranges(start_web, disk):
    async with start_web(**disk.settings) as web:
        made = await web.post("/v1/files?name=scan.pdf", LARGE)
        assert made.status == 201
        assert (made.json["size"], made.json["sha256"]) == (len(LARGE), sha256(LARGE))
        path = f"/v1/files/{made.json['id']}"
        whole = await web.get(path)
        assert whole.body == LARGE
        for asked, wanted in [
            ("5-9", LARGE[5:10]),
            ("-4", LARGE[-4:]),
            (f"{len(LARGE) - 3}-", LARGE[-3:]),
            (f"{len(LARGE) - 3}-{10**12}", LARGE[-3:]),
        ]:
            part = await web.get(path, headers={"Range": f"bytes={asked}"})
            assert (part.status, part.body) == (206, wanted)
        assert part.headers["Content-Range"] == "bytes 20971517-20971519/20971520"
        assert (await web.get(path, headers={"Range": f"bytes={len(LARGE)}-"})).status == 416
        assert (
            await web.get(path, headers={"Range": "bytes=0-1", "If-Range": '"x"'})
        ).body == LARGE
        head = await http(web.url, "HEAD", path)
        assert (head.headers["Content-Length"], head.body) == (str(len(LARGE)), b"")
        assert (await web.get(path, token="worker-secret")).status == 403
        for unknown in (uuid.uuid4(), "7"):
            assert (await web.get(f"/v1/files/{unknown}")).status == 404


@pytest.mark.both_loops
@pytest.mark.parametrize("size", [0, 10, len(LARGE)])
async def test_a_job_takes_a_file_and_gives_one(both, disk, tmp_path, size):
    content = LARGE[:size]
    (tmp_path / "given.bin").write_bytes(content)
    async with both(**disk.settings) as client:
        source = await client.upload(tmp_path / "given.bin")
        job = await run(client, "file.copy", files={"source": source.id})
        assert job.status == "done", job.error
        assert (job.inputs["source"].id, job.inputs["source"].name) == (source.id, "given.bin")
        (copy,) = job.files.values()
        assert (copy.name, copy.size, copy.sha256) == ("copy.bin", size, sha256(content))
        assert (await client.download(copy.id, tmp_path / "got")).read_bytes() == content
        again = await run(client, "file.copy", files={"source": copy.id})
        assert again.files["copy"].sha256 == sha256(content)
    assert (len(disk.stored()), disk.unfinished()) == (3, 0)


@needs("php")
async def test_a_php_script_is_a_handler(both, tmp_path):
    async with both() as client:
        letter = await client.upload(b"please pay today", "letter.txt")
        job = await run(client, "file.php", files={"letter": letter.id})
        assert job.result == {"words": 3}
        reply = await client.download(job.files["reply"].id, tmp_path / "reply")
    assert reply.read_text() == "PLEASE PAY TODAY"


@pytest.mark.parametrize(
    ("name", "on_disk", "offered"),
    [
        ("ใบแจ้งหนี้ 7.pdf", "0-source.pdf", "ใบแจ้งหนี้ 7.pdf"),
        ("--help", "0-source", "--help"),
        ("../../etc/cron.d/x", "0-source", "x"),
        ("..", "0-source", "file"),
        ("C:\\scans\\a.tar.gz", "0-source.tar.gz", "a.tar.gz"),
        ('a";b\r\nSet-Cookie: c=d.html', "0-source.html", 'a";b__Set-Cookie: c=d.html'),
        ("ก" * 990 + ".pdf", "0-source.pdf", "ก" * (63 + 12) + ".pdf"),
        ("%d[0].p$(id)", "0-source", "%d[0].p$(id)"),
    ],
)
async def test_a_name_is_data(both, name, on_disk, offered):
    async with both(worker_cores=3) as client:
        made = await http(client.url, "POST", f"/v1/files?name={quote(name, safe='')}", b"<b>hi")
        job = await run(client, "file.describe", files={"source": made.json["id"]})
        wanted = {
            "path": f"in/{on_disk}",
            "name": name,
            "mode": "0o700",
            "cat": "<b>hi",
            "cores": 3,
        }
        assert job.result == wanted
        assert list(job.files) == ["copy"]
        got = await http(client.url, "GET", f"/v1/files/{job.files['copy'].id}")
    kind, plain, exact = got.headers["Content-Disposition"].split("; ")
    assert kind == "attachment" and plain.isascii() and plain.count('"') == 2
    assert unquote(exact.removeprefix("filename*=UTF-8''")) == offered
    assert "Set-Cookie" not in got.headers
    assert got.headers["Content-Type"] == "application/octet-stream"
    assert got.headers["X-Content-Type-Options"] == "nosniff"


@pytest.mark.parametrize("job_type", ["file.forgetful", "file.link"])
async def test_a_missing_or_linked_output_is_a_failure(both, job_type):
    async with both() as client:
        job = await run(client, job_type, files={"source": (await client.upload(b"x")).id})
    assert (job.status, job.files) == ("failed", {})
    assert job.error == 'the job ended without writing its output "copy"'


async def test_keys_in_the_store_are_read_and_written(both, disk, tmp_path):
    disk.put("docs/ใบ 7+.bin", LARGE)
    disk.put("out/7/copy.bin", b"older")
    async with both(**disk.settings, storage_prefixes="docs,out/") as client:
        job = await run(
            client,
            "file.copy",
            files={"source": StoreKey("docs/ใบ 7+.bin")},
            save_to={"copy": "out/7/copy.bin"},
        )
        assert (job.status, job.files["copy"].key) == ("done", "out/7/copy.bin"), job.error
        assert disk.get("out/7/copy.bin") == LARGE
        assert (await client.download(job.files["copy"].id, tmp_path / "a")).read_bytes() == LARGE
        disk.put("out/7/copy.bin", b"its owner has changed it")
        with pytest.raises(Refused, match="409 replaced"):
            await client.download(job.files["copy"].id, tmp_path / "b")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert (disk.stored(), disk.unfinished()) == ({"docs/ใบ 7+.bin", "out/7/copy.bin"}, 0)


async def test_a_key_that_goes_before_the_job_runs_fails_it_at_once(both, disk):
    disk.put("docs/a", b"x")
    async with both(**disk.settings, storage_prefixes="docs") as client:
        await client.pause(type="file.copy")
        job_id = await client.enqueue("file.copy", files={"source": StoreKey("docs/a")}, key="once")
        disk.delete("docs/a")
        await client.resume(type="file.copy")
        job = await client.wait(job_id, timeout=20)
        assert (job.status, job.attempts) == ("failed", 1)
        assert job.error.startswith("its inputs could not be fetched: 404")
        again = await client.submit(
            NewJob("file.copy", files={"source": StoreKey("docs/a")}, key="once")
        )
        assert (again.id, again.duplicate) == (job_id, True)


async def test_a_key_that_cannot_be_saved_to_fails_the_job(both, state_dir):
    (state_dir / "files/docs/taken").mkdir(parents=True)
    async with both(storage_prefixes="docs") as client:
        files = {"source": (await client.upload(b"x")).id}
        job = await run(client, "file.copy", files=files, save_to={"copy": "docs/taken"})
    assert (job.status, job.attempts) == ("failed", 1)
    assert job.error.startswith("save_to.copy cannot be used: it is a folder")


async def test_what_a_job_names_is_checked_when_it_is_posted(start_web, disk):
    for key in ("docs/a", "docs-private/a", "secret"):
        disk.put(key, b"x")
    source = {"source": {"key": "docs/a"}}
    async with start_web(**disk.settings, storage_prefixes="docs") as web:
        for fields, said in [
            ({}, "files.source is missing"),
            ({"files": {"source": str(uuid.uuid4())}}, "files.source is not the id of a file"),
            ({"files": {"source": "docs/a"}}, '{"key": "docs/7.pdf"}'),
            ({"files": {"source": 7}}, "files[...] must be"),
            ({"files": {"../x": "a"}}, "files must be"),
            ({"files": {"source": {"key": "docs/b"}}}, "not in the store"),
            ({"files": {"source": {"key": "secret"}}}, "STORAGE_PREFIXES (docs/)"),
            ({"files": {"source": {"key": "docs-private/a"}}}, "STORAGE_PREFIXES"),
            ({"files": {"source": {"key": "docs/../secret"}}}, "plain path"),
            ({"files": {"source": {"key": "docs/a\0"}}}, "plain path"),
            ({"files": {"source": {"key": "docs/" + "ก" * 100}}}, "255 between slashes"),
            ({"files": source, "save_to": {"copy": "Towline/files/x"}}, "Towline's own"),
            ({"files": source, "save_to": {"copy": "secret"}}, "save_to.copy must be under"),
            ({"files": source, "save_to": {"cpy": "docs/b"}}, 'did you mean "copy"'),
        ]:
            job = {"type": "file.copy", **fields}
            alone = await web.post("/v1/jobs", job)
            batch = await web.post("/v1/jobs/batch", {"jobs": [{"type": "noop"}, job]})
            assert (alone.status, batch.status) == (422, 422)
            assert said in alone.message and batch.message == f"jobs[1].{alone.message}"
        assert (await web.client.stats()).jobs["queued"] == 0


async def test_no_key_is_open_by_default(start_web, disk):
    disk.put("docs/a", b"x")
    async with start_web(**disk.settings) as web:
        with pytest.raises(Refused, match=r"STORAGE_PREFIXES \(it is not set\)"):
            await web.client.enqueue("file.copy", files={"source": StoreKey("docs/a")})


async def test_a_bad_upload_is_refused_and_leaves_nothing(start_web, disk):
    async with start_web(**disk.settings, max_file_bytes=MIB, retention_days="0.00001") as web:
        bomb = gzip.compress(bytes(50 * MIB))
        form = {"Content-Type": "multipart/form-data; boundary=x"}
        for path, body, headers, status, said in [
            ("", LARGE[: MIB + 1], {}, 413, "MAX_FILE_BYTES"),
            ("", bomb, {"Content-Encoding": "gzip"}, 413, "MAX_FILE_BYTES"),
            ("", b"not gzip", {"Content-Encoding": "gzip"}, 400, "Content-Encoding"),
            (f"?sha256={sha256(b'other')}", b"this", {}, 400, "SHA-256"),
            ("", b"--x", form, 422, "not a form"),
            ("?name=%00", b"x", {}, 422, "name must be"),
        ]:
            answer = await web.post(f"/v1/files{path}", body, headers=headers)
            assert answer.status == status and said in answer.message
        with pytest.raises(Refused, match="MAX_FILE_BYTES"):
            await web.client.upload(LARGE)
        await until(lambda: not disk.unfinished())
        assert disk.stored() == set()
        assert (await web.post("/v1/files", LARGE[:MIB])).status == 201


async def test_an_upload_in_parts_says_how_far_it_has_come(start_web, disk):
    path, content = f"/v1/uploads/{uuid.uuid4()}", LARGE[: 9 * MIB]
    new, first, last = {"name": "a", "size": len(content)}, content[: 8 * MIB], content[8 * MIB :]
    finish = f"{path}/finish?sha256={sha256(content)}"
    async with start_web(**disk.settings) as web:
        assert (await web.post(finish)).json["error"]["code"] == "no_upload"
        assert (await web.post(path, new)).json["part_bytes"] == 8 * MIB
        assert (
            await web.put(f"{path}/parts/2?sha256={sha256(last)}", last, chunked=True)
        ).status == 200
        assert (
            await web.put(f"{path}/parts/2?sha256={sha256(last)}", first, chunked=True)
        ).status == 422
        assert (await web.put(f"{path}/parts/3?sha256={sha256(last)}", last)).status == 422
        assert (await web.put(f"{path}/parts/1?sha256={sha256(last)}", last)).status == 422
        assert (await web.put(f"{path}/parts/1?sha256={sha256(last)}", first)).status == 400
        assert (await web.post(finish)).message == "part 1 has not arrived; PUT it"
        assert (await web.post(path, new)).json["stored_parts"] == [2]
        await web.put(f"{path}/parts/1?sha256={sha256(first)}", first)
        file = (await web.post(finish)).json
        assert (await web.post(finish)).json == (await web.post(path, new)).json["file"] == file
        assert (await web.put(f"{path}/parts/2?sha256={sha256(last)}", last)).status == 409
        assert (await web.post(path, {"name": "b", "size": 1})).status == 409
        assert (await web.get(f"/v1/files/{file['id']}")).body == content
    assert disk.unfinished() == 0
