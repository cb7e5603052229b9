import asyncio
import itertools
import re
import sys
import time
import types
import zlib

import aiohttp.web
import pytest
from support import API_TOKEN, ROOT, http, needs, relay

from app import retrying
from app.client import Client, NewJob, Refused
from app.queue import receipts


def losing_first_answers(url, *, cut=False):
    """Each post is carried out, and the first answer to it is lost."""
    seen = set()

    async def meddle(path, body, forward):
        request = forward.request
        key = request.headers.get("Idempotency-Key", "")
        got = await http(
            url, request.method, request.path_qs, body, headers={"Idempotency-Key": key}
        )
        if request.method == "GET" or (key, body) in seen:
            return aiohttp.web.Response(status=got.status, body=got.body)
        seen.add((key, body))
        if cut:
            request.transport.close()
        return aiohttp.web.Response(status=502)

    return relay(url, meddle)


@pytest.mark.parametrize("cut", [False, True])
async def test_a_lost_answer_doubles_nothing(start_web, sql, cut):
    async with (
        start_web() as web,
        losing_first_answers(web.url, cut=cut) as url,
        Client(url, API_TOKEN) as client,
    ):
        parked = await web.park(sql, types=["echo"])
        handed_over = await client.submit(NewJob("echo"))
        assert (await parked)["job_id"] == handed_over.id and not handed_over.duplicate
        singles = await asyncio.gather(*(client.submit(NewJob("noop", n)) for n in range(20)))
        assert not any(one.duplicate for one in singles)
        sizes = [1, 2, 3, 5000]
        batches = await asyncio.gather(
            *(
                client.enqueue_many([NewJob("noop", [size, n]) for n in range(size)])
                for size in sizes
            )
        )
        first, again = [await client.submit(NewJob("noop", key="k")) for _ in range(2)]
        assert (first.duplicate, again.duplicate, again.id) == (False, True, first.id)
    stored = dict(await sql.fetch("SELECT id, payload FROM towline.jobs"))
    assert len(stored) == 1 + 20 + sum(sizes) + 1
    assert [stored[one.id] for one in singles] == [str(n) for n in range(20)]
    for size, ids in zip(sizes, batches, strict=True):
        assert [stored[job_id] for job_id in ids] == [f"[{size},{n}]" for n in range(size)]


async def test_the_header_holds_across_webs_for_one_body_and_one_hour(start_web, sql, db):
    async def post(web, payload, key="k"):
        body = {"type": "noop", "payload": payload}
        return await web.post("/v1/jobs", body, headers={"Idempotency-Key": key})

    async with start_web() as one, start_web() as other:
        answers = await asyncio.gather(*(post(web, 1) for web in [one, other] * 10))
        assert len({(got.status, got.text) for got in answers}) == 1 and answers[0].status == 202
        assert (await post(one, 2)).json != answers[0].json
        assert (await post(one, 1, "k" * 201)).status == 422
    assert await sql.fetchval("SELECT count(*) FROM towline.jobs") == 2
    await sql.execute(
        "UPDATE towline.receipts SET created_at = now() - interval '61 min' WHERE ids[1] = $1",
        answers[0].json["id"],
    )
    assert await receipts.forget_old(db, 10) == 1


async def test_two_bodies_with_one_checksum_are_two_jobs(start_web):
    bodies = [b'{"type": "noop", "payload": "%b"}' % word for word in (b"plumless", b"buckeroo")]
    assert zlib.crc32(bodies[0]) == zlib.crc32(bodies[1])
    async with start_web() as web:
        key = {"Idempotency-Key": "k"}
        posts = [await web.post("/v1/jobs", body, headers=key) for body in bodies]
    assert [post.json["id"] for post in posts] == [1, 2]


async def test_after_a_long_sleep_a_wait_goes_on_and_a_post_does_not(start_web, monkeypatch):
    """By then the web may have forgotten the post's Idempotency-Key."""
    hours, tries = itertools.count(step=3600), itertools.count()
    clock = types.SimpleNamespace(time=lambda: next(hours), monotonic=time.monotonic)
    monkeypatch.setattr(retrying, "time", clock)

    async def every_other(path, body, forward):
        return await forward() if next(tries) % 2 else aiohttp.web.Response(status=502)

    async with start_web() as web, relay(web.url, every_other) as url:
        await web.client.cancel(job_id := await web.client.enqueue("noop"))
        async with Client(url, API_TOKEN) as client:
            assert (await client.wait(job_id)).status == "cancelled"
            with pytest.raises(Refused, match="502"):
                await client.enqueue("noop")


@pytest.mark.parametrize(
    ("call", "status", "retry_after", "tries"),
    [("get", 503, "1", 2), ("get", 503, "60", 1), ("get", 500, "", 1), ("retry", 502, "", 1)],
)
async def test_what_is_tried_again(call, status, retry_after, tries):
    seen = []

    async def refuse(path, body, forward):
        seen.append(path)
        return aiohttp.web.Response(status=status, headers={"Retry-After": retry_after})

    async with relay("", refuse) as url, Client(url, API_TOKEN, retry_for=1.9) as client:
        with pytest.raises(Refused, match=str(status)):
            await getattr(client, call)(1)
    assert len(seen) == tries


async def test_a_restart_is_ridden_out(start_web):
    async with start_web() as web:
        port = web.url.rpartition(":")[2]
    async with Client(web.url, API_TOKEN) as client:
        posting = asyncio.create_task(client.enqueue("noop"))
        await asyncio.sleep(0.2)
        async with start_web(port=port):
            assert await posting == 1


@needs("curl", "jq", "php")
@pytest.mark.parametrize("language", ["python", "sh", "php"])
async def test_the_examples_run_and_survive_a_lost_answer(both, processes, tmp_path, language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.S)
    (tmp_path / "example").write_text(code)
    (tmp_path / "jobs.toml").write_text(
        '[jobs."text.upper"]\nrun = ["tr", "a-z", "A-Z"]\nstdin = "{payload.text}"\n'
    )
    async with both(tmp_path / "jobs.toml") as client, losing_first_answers(client.url) as url:
        program = sys.executable if language == "python" else language
        env = {"TOWLINE_URL": url, "TOWLINE_TOKEN": API_TOKEN}
        example = await processes.start(program, "example", env=env)
        assert await example.exit_code() == 0 and example.log.endswith("done HELLO\n"), example.log
        assert len((await client.jobs()).jobs) == (3 if language == "python" else 1)
