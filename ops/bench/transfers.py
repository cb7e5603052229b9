"""Large files each way beside curl, and how busy the slots stay on a slow link."""

import asyncio
import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path

import psutil
from rig.minio import Bucket, running_minio
from rig.wires import wire
from stack import Stack, new_stack
from workloads import Figures

from app.client import NewJob
from app.limits import GIB, MIB


async def in_a_folder(dsn: str) -> Figures:
    async with new_stack(dsn) as stack:
        return await _each_way(stack, None)


async def in_a_bucket(dsn: str) -> Figures:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as data, running_minio(Path(data)) as url:
        bucket = Bucket(url)
        settings = {name.upper(): value for name, value in bucket.settings.items()}
        async with new_stack(dsn, **settings) as stack:
            return await _each_way(stack, bucket)


async def _timed[T](step: Awaitable[T]) -> tuple[float, T]:
    os.sync()  # So that no step pays for writing out the one before.
    # A virtual machine's first touch of a page is slow, and would fall on some steps only.
    with tempfile.TemporaryFile(dir="/var/tmp") as warm:
        warm.writelines([bytes(MIB)] * 1280)
    started = time.monotonic()
    value = await step
    return time.monotonic() - started, value


async def _curl(*arguments: str | Path) -> bytes:
    curl = await asyncio.create_subprocess_exec(
        "curl", "-fsS", "--noproxy", "*", *arguments, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await curl.communicate()
    if curl.returncode:
        raise RuntimeError("curl failed")
    return output


def _check(what: str, found: str, wanted: str) -> None:
    if found != wanted:
        raise RuntimeError(f"{what} has the wrong SHA-256")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.asynccontextmanager
async def _growth(figures: Figures, **pids: int) -> AsyncIterator[None]:
    processes = {name: psutil.Process(pid) for name, pid in pids.items()}
    before = {name: process.memory_info().rss for name, process in processes.items()}
    most = dict(before)

    async def watch() -> None:
        while True:
            for name, process in processes.items():
                most[name] = max(most[name], process.memory_info().rss)
            await asyncio.sleep(0.05)

    watching = asyncio.create_task(watch())
    yield
    watching.cancel()
    figures |= {f"{name}'s growth, MB": (most[name] - before[name]) / MIB for name in pids}


async def _each_way(stack: Stack, bucket: Bucket | None) -> Figures:
    client, figures = stack.client, {}
    as_producer = ("-H", f"Authorization: Bearer {client.token}")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        given, got = Path(folder, "given"), Path(folder, "got")
        with given.open("wb") as file:
            for _ in range(GIB // MIB):
                file.write(os.urandom(MIB))
        sha256, up, down = _sha256(given), {}, {}

        async def download(who: str, step: Awaitable[object]) -> None:
            down[who], _ = await _timed(step)
            _check(f"the download by {who}", _sha256(got), sha256)
            got.unlink()

        async with stack.worker(2) as worker:
            await asyncio.sleep(1)
            async with _growth(figures, web=stack.web.pid, worker=worker.pid):
                curl = "curl through the web" if bucket else "curl"
                post = _curl(*as_producer, "-X", "POST", "-T", given, f"{client.url}/v1/files")
                up[curl], made = await _timed(post)
                url = f"{client.url}/v1/files/{json.loads(made)['id']}"
                await download(curl, _curl(*as_producer, "-o", got, url))
                if bucket:
                    up["curl"], _ = await _timed(
                        _curl("-T", given, bucket.signed("put_object", "a"))
                    )
                    await download("curl", _curl("-o", got, bucket.signed("get_object", "a")))

                up["client"], source = await _timed(client.upload(given))
                await download("client", client.download(source.id, got))

                _, job_id = await _timed(client.enqueue("bench.echo", files={"source": source.id}))
                posted_at = time.monotonic()
                job = await client.wait(job_id)
                down["worker"], up["worker"] = job.result - posted_at, time.monotonic() - job.result
                _check("the output", job.files["copy"].sha256, sha256)
    for way, seconds in (("up", up), ("down", down)):
        figures[f"{way}, curl, MB/s"] = GIB / MIB / seconds["curl"]
        for who in sorted(seconds.keys() - {"curl"}):
            figures[f"{way}, {who}, x curl"] = seconds["curl"] / seconds[who]
    figures["there and back, worker, x curl"] = (up["curl"] + down["curl"]) / (
        up["worker"] + down["worker"]
    )
    return figures


async def over_a_slow_link(dsn: str, jobs: int = 24, slots: int = 2) -> Figures:
    """Each job computes for 1 s, and moves 1 MiB each way on a link of 4 MiB/s each way."""
    free_at = {"up": 0.0, "down": 0.0}

    async def slowly(direction: str, data: bytes) -> bytes:
        free_at[direction] = max(free_at[direction], time.monotonic()) + len(data) / (4 * MIB)
        await asyncio.sleep(free_at[direction] - time.monotonic())
        return data

    async with new_stack(dsn) as stack, wire(stack.client.url) as link:
        link.meddle = slowly
        files = {"source": (await stack.client.upload(os.urandom(MIB))).id}
        job = NewJob("bench.compute", {"seconds": 1}, files=files)
        ids = await stack.client.enqueue_many([job] * jobs)
        async with stack.worker(slots, link.url):
            runs = [(await stack.client.wait(job_id)).result for job_id in ids]
    span_s = max(end for _, end in runs) - min(start for start, _ in runs)
    return {"slots busy, %": 100 * sum(end - start for start, end in runs) / span_s / slots}
