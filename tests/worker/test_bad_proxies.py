"""A proxy that answers in HTML, or never, on each route in turn."""

import asyncio
import re

import aiohttp.web
import pytest
from support import outcomes, pids_in, relay, working

from app import transfer
from app.worker import claimer, heartbeat, reporter, starts

ROUTES = [
    "claims",
    "start",
    "files/source",
    "uploads/copy",
    "parts/1",
    "finish",
    "progress",
    "reports",
    "heartbeat",
]


@pytest.mark.parametrize("route", ROUTES)
async def test_the_job_is_done_once_all_the_same(start_web, tmp_path, monkeypatch, route):
    for module in (claimer, heartbeat, reporter, starts):
        monkeypatch.setattr(module, "ANSWER_WITHIN_S", 0.5)
    monkeypatch.setattr(heartbeat, "PROMPT_ANSWER_S", 0.5)
    monkeypatch.setattr(transfer, "STALL_S", 0.5)
    faults, times = [502, "never", 504, 413], []
    if route == "files/source":
        faults.pop()  # A GET has no body to be too large.

    async def meddle(path, body, forward):
        if not (faults and re.search(f"/{route}$", path)):
            return await forward()
        times.append(asyncio.get_running_loop().time())
        if (fault := faults.pop(0)) == "never":
            await asyncio.Event().wait()
        return aiohttp.web.Response(
            status=fault, text="<html>Oops</html>", content_type="text/html"
        )

    (tmp_path / "jobs.toml").write_text(
        f"""
        [jobs.copy]
        run = ["sh", "-c", 'echo $$ >> runs; sleep $2; cp "$0" "$1"',
               "{{in.source}}", "{{out.copy}}", "{5 if route == "progress" else 0}"]
        outputs = {{ copy = "copy" }}
        rerun = false
        """
    )
    jobs = {"app_jobs": tmp_path / "jobs.toml"}
    async with start_web(lease_seconds=3, **jobs) as web, relay(web.url, meddle) as url:
        job_id = await web.client.enqueue(
            "copy", files={"source": (await web.client.upload(b"x")).id}
        )
        async with working(url, **jobs):
            job = await web.client.wait(job_id, timeout=30)
    assert (outcomes(job), job.files["copy"].size, faults) == (["done"], 1, [])
    assert len(await pids_in(tmp_path / "runs")) == 1
    assert times[1] - times[0] >= 0.04  # It waits between tries.


async def test_a_claims_answer_that_vanishes_costs_little_more_than_a_heartbeat(start_web):
    swallowed = []

    async def swallow(path, body, forward):
        answer = await forward()
        if path == "/worker/claims" and answer.body != b"[]" and not swallowed:
            swallowed.append(asyncio.get_running_loop().time())
            await asyncio.Event().wait()
        return answer

    async with start_web(lease_seconds=9) as web, relay(web.url, swallow) as url, working(url):
        job = await web.client.wait(await web.client.enqueue("noop"), timeout=20)
        took_s = asyncio.get_running_loop().time() - swallowed[0]
    assert (outcomes(job), job.attempts) == (["done"], 1) and took_s < 9
