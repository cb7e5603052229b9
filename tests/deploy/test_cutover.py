"""docs/cutover.md, line by line: from the embedded Postgres and a folder to a server and a bucket.

Only `systemctl` is stood in for. Both webs use one port in turn, which stands for the DNS name.
"""

import os
import signal
import uuid

import asyncpg
import pytest
from deploy_support import command, free_port, shell_blocks, write_env
from rig.minio import KEYS
from support import API_TOKEN, JOB_FILES, TOWLINE, WORKER_TOKEN, becomes, http, needs, outcomes, run

from app.client import Client

pytestmark = needs("rclone", "pg_dump", "pg_restore")


class Move:
    def __init__(self, processes, folder, bucket, new_url, app_urls):
        port = free_port()
        self.url, self._processes, self._webs = f"http://127.0.0.1:{port}", processes, {}
        self.old_app, self.new_app = app_urls
        common = {
            "port": port,
            "state_dir": "state",
            "require_https": False,
            "api_token": API_TOKEN,
            "worker_token": WORKER_TOKEN,
            "storage_prefixes": "docs",
            "app_jobs": ",".join(map(str, JOB_FILES)),
        }
        self.old = write_env(folder / "old", database_url="embedded", **common)
        for copy in self.old / "new", folder / "new":
            self.new = write_env(copy, database_url=new_url, **common, **bucket.settings)
        remote = {
            "TYPE": "s3",
            "PROVIDER": "Minio",
            "ENDPOINT": bucket.url,
            "ACCESS_KEY_ID": KEYS["aws_access_key_id"],
            "SECRET_ACCESS_KEY": KEYS["aws_secret_access_key"],
        }
        self._shell = {f"RCLONE_CONFIG_STORE_{name}": value for name, value in remote.items()} | {
            "HOME": folder,
            "BUCKET": f"store:{bucket.name}",
            "OLD_APP_DB": self.old_app,
            "NEW_APP_DB": self.new_app,
            "SECRET": "a-long-secret-for-the-move",
        }

    async def follow(self, *blocks):
        for block in blocks:
            host, *lines = block.splitlines()
            folder = {"# old host": self.old, "# new host": self.new}[host]
            for line in lines:
                if line == "systemctl start towline-web":
                    await self.start(folder)
                elif line == "systemctl stop towline-web":
                    assert await self._webs.pop(folder).exit_code(signal.SIGTERM) == 0
                else:
                    await command("sh", "-ec", line, cwd=folder, env=self._shell)

    async def start(self, folder):
        self._webs[folder] = await self._processes.start(TOWLINE, "run", env={}, cwd=folder)
        await self._webs[folder].says("serving on")

    async def close(self):
        for web in self._webs.values():
            await web.exit_code(signal.SIGTERM)


@pytest.fixture
async def move(processes, tmp_path, bucket, database_url, new_database):
    app_urls = await new_database(), await new_database()
    await in_app(app_urls[0], "CREATE TABLE orders (id serial PRIMARY KEY)")
    move = Move(processes, tmp_path, bucket, database_url, app_urls)
    try:
        await move.start(move.old)
        yield move
    finally:
        await move.close()


async def in_app(url, query="INSERT INTO orders DEFAULT VALUES RETURNING id"):
    async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
        return await pool.fetchval(query)


async def test_there_and_back_with_work_on_both_sides(move, processes, bucket, tmp_path):
    async def content_of(file):
        return (await client.download(file.id, tmp_path / uuid.uuid4().hex)).read_bytes()

    async def copy(content, **options):
        source = await client.upload(content, "source.bin")
        return await client.enqueue("file.copy", files={"source": source.id}, **options)

    stop, carry, compare, trial, reopen = shell_blocks("cutover.md", "Phase 3: switch")
    worker = await processes.worker(move.url, worker_queues="default,later")
    async with Client(move.url, API_TOKEN) as client:
        large = os.urandom(9 * 2**20)
        done = await client.wait(await copy(large, key="once"))
        saved = await client.wait(await copy(b"saved", save_to={"copy": "docs/ใบเสร็จ 7.bin"}))
        await move.follow(*shell_blocks("cutover.md", "Phase 2: prepare the host"))

        await client.pause(queue="later")
        waiting = await copy(b"after the first pass", queue="later")
        half_uploaded = f"/v1/uploads/{uuid.uuid4()}", {"name": "half", "size": 10}
        await http(move.url, "POST", *half_uploaded)
        assert await in_app(move.old_app) == 1
        running = await client.enqueue("sleep", {"seconds": 2})
        await becomes(client, running, "running")
        await move.follow(stop, carry, compare)
        folder = move.old / "state/files"
        kept = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
        assert bucket.stored() == {key for key in kept if not key.startswith("towline/uploads/")}

        await move.follow(trial)
        assert (await http(move.url, "POST", "/v1/jobs", {"type": "noop"})).status == 503
        await move.follow(reopen)
        assert outcomes(await client.get(running)) == ["done"]
        assert await content_of(done.files["copy"]) == large
        assert await content_of(saved.files["copy"]) == b"saved"
        assert await copy(b"again", key="once") == done.id
        assert (await http(move.url, "POST", *half_uploaded)).json["stored_parts"] == []
        await client.resume(queue="later")
        ran_there = await client.wait(waiting, timeout=30)
        assert await content_of(ran_there.files["copy"]) == b"after the first pass"

        await client.pause(queue="later")
        accepted_there = await copy(b"accepted after the switch", queue="later")
        assert await in_app(move.new_app) == 2
        await move.follow(*shell_blocks("cutover.md", "After DNS has changed"))
        assert (await client.get(waiting)).history == ran_there.history
        assert await content_of(ran_there.files["copy"]) == b"after the first pass"
        assert await content_of(saved.files["copy"]) == b"saved"
        await client.resume(queue="later")
        ran_here = await client.wait(accepted_there, timeout=30)
        assert await content_of(ran_here.files["copy"]) == b"accepted after the switch"
        assert await in_app(move.old_app) == 3
    assert worker.process.returncode is None


async def test_a_missed_file_stops_the_switch_and_the_rollback_loses_nothing(
    move, processes, bucket
):
    stop, carry, compare, *_ = shell_blocks("cutover.md", "Phase 3: switch")
    async with Client(move.url, API_TOKEN) as client:
        source = await client.upload(b"content", "source.bin")
        job_id = await client.enqueue("file.copy", files={"source": source.id})
        await move.follow(stop, carry)
        bucket.delete(*bucket.stored())
        with pytest.raises(AssertionError, match=f"{source.id} is missing"):
            await move.follow(compare)
        await move.start(move.new)
        await move.follow(*shell_blocks("cutover.md", "Before DNS has changed"))
        await processes.worker(move.url)
        assert outcomes(await client.wait(job_id, timeout=30)) == ["done"]
        assert (await run(client, "noop")).status == "done"
