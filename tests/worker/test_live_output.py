import asyncio

import aiohttp.web
import pytest
from support import ROOT, becomes, outcomes, relay, run, until, working

from app.client import Refused
from app.jobs.live_output import UNSENT_CHARACTERS, OutputBoard
from app.protocol import VERSION
from app.queue import output, upkeep

JOBS = ROOT / "tests/job_files/output_jobs.toml"


async def printed(client, job_id):
    return "".join([piece.text async for page in client.follow(job_id) for piece in page.pieces])


async def post(web, attempt, number, text):
    pieces = [[*attempt, number, text, 0, False]]
    answer = await web.post("/worker/output", {"protocol": VERSION, "pieces": pieces})
    assert answer.status == 200, answer.text


async def take(web, sql):
    await until(lambda: web.claim(types=["loud"]))
    return tuple(await sql.fetchrow("SELECT job_id, token FROM towline.running"))


async def test_it_arrives_while_the_job_runs_and_to_the_last_line(both, tmp_path):
    script = f"echo one; until [ -e {tmp_path}/go ]; do sleep 0.02; done; printf two >&2"
    async with both(JOBS) as client:
        job_id = await client.enqueue("loud", {"script": script})
        first = await client.output(job_id, wait=20)
        assert [(one.attempt, one.text) for one in first.pieces] == [(1, "one\n")]
        assert not first.ended and (await client.get(job_id)).status == "running"
        assert not (await client.output(job_id, after=first.cursor)).pieces
        (tmp_path / "go").touch()
        assert await printed(client, job_id) == "one\ntwo"


async def test_any_bytes_become_text(both):
    script = r"printf 'a\0b\377c\340\270'; sleep 0.3; printf '\201 \340'"
    async with both(JOBS) as client:
        job_id = await client.enqueue("loud", {"script": script})
        assert await printed(client, job_id) == "a\ufffdb\ufffdc\u0e01 \ufffd"


async def test_each_attempt_has_its_own(both):
    async with both(JOBS) as client:
        job = await run(client, "loud", {"script": "echo try; exit 1"}, max_attempts=2)
        assert await printed(client, job.id) == "try\ntry\n"
        await client.retry(job.id)
        assert await printed(client, job.id) == "try\n" * 4
        assert [one.attempt for one in (await client.output(job.id)).pieces] == [1, 2, 1, 2]


async def test_a_cancelled_program_has_its_last_words(both):
    script = "trap 'echo bye; exit' TERM; echo hi; while :; do sleep 0.05; done 2>/dev/null"
    async with both(JOBS) as client:
        job_id = await client.enqueue("loud", {"script": script})
        await client.output(job_id, wait=20)
        await client.cancel(job_id)
        assert await printed(client, job_id) == "hi\nbye\n"


async def test_a_flood_keeps_its_end_and_says_what_is_left_out(both):
    async with both(JOBS) as client:
        job = await run(client, "loud", {"script": "yes | head -c 50000000 >&2; echo end >&2"})
        text = await printed(client, job.id)
    assert job.status == "done" and text.endswith("y\nend\n")
    assert "characters left out" in text and len(text) < 2 * output.KEPT_BYTES


async def test_other_types_send_nothing(start_web):
    paths = set()

    async def note(path, body, forward):
        paths.add(path)
        assert b"hush" not in body
        return await forward()

    async with start_web(app_jobs=JOBS) as web, relay(web.url, note) as url:
        async with working(url, app_jobs=JOBS):
            job = await run(web.client, "quiet", {"script": "echo hush >&2; sleep 0.3; exit 1"})
        found = await web.client.output(job.id, wait=20)
    assert "/worker/reports" in paths and "/worker/output" not in paths
    assert (found.pieces, found.enabled) == ([], False)


async def test_stalled_output_holds_up_nothing_and_a_resend_doubles_nothing(start_web):
    flowing, sent = asyncio.Event(), []

    async def stall(path, body, forward):
        if path != "/worker/output":
            return await forward()
        await flowing.wait()
        sent.append(await forward())
        return aiohttp.web.Response(status=502) if len(sent) == 1 else sent[-1]

    async with (
        start_web(app_jobs=JOBS, lease_seconds=1.5) as web,
        relay(web.url, stall) as url,
        working(url, app_jobs=JOBS),
    ):
        job = await run(web.client, "loud", {"script": "echo one; sleep 2; echo two"})
        assert outcomes(job) == ["done"] and not sent
        flowing.set()
        assert await printed(web.client, job.id) == "one\ntwo\n"


async def test_a_stopping_worker_sends_the_last_lines(start_web):
    async with start_web(app_jobs=JOBS) as web:
        async with working(web.url, app_jobs=JOBS):
            job = await run(web.client, "loud", {"script": "seq 30000"})
        text = "".join(one.text for one in (await web.client.output(job.id)).pieces)
    assert text.split() == [str(n) for n in range(1, 30001)]


async def test_only_the_jobs_own_attempts_are_heard(start_web, sql):
    async with start_web(app_jobs=JOBS, lease_seconds=1) as web:
        job_id = await web.client.enqueue("loud", {"script": ""})
        first = await take(web, sql)
        await post(web, (job_id, first[1] ^ 1), 1, "a stranger ")
        await post(web, (job_id + 1, first[1]), 1, "no job ")
        await sql.execute("UPDATE towline.running SET deadline = NULL, started_at = '2020-01-01'")
        await becomes(web.client, job_id, "queued")
        await post(web, first, 1, "lost ")
        second = await take(web, sql)
        await post(web, first, 2, "replaced ")
        await post(web, second, 1, "new")
    assert await sql.fetchval("SELECT string_agg(text, '' ORDER BY ends) FROM towline.printed") == (
        "lost new"
    )


async def test_the_newest_is_kept_and_goes_with_its_job(start_web, sql, db):
    async with start_web(app_jobs=JOBS) as web:
        job_id = await web.client.enqueue("loud", {"script": ""})
        attempt = await take(web, sql)
        for number in range(1, 21):
            await post(web, attempt, number, chr(64 + number) * 65536)
        found = await web.client.output(job_id)
        assert found.truncated and "".join(p.text[0] for p in found.pieces) == "EFGHIJKLMNOPQRST"
        assert not (await web.client.output(job_id, after=found.cursor - 65536)).truncated
        await web.client.cancel(job_id)
        await upkeep.prune(db, 0, 10, 0, 0)
        assert await sql.fetchval("SELECT count(*) FROM towline.printed") == 0
        with pytest.raises(Refused, match="404"):
            await web.client.output(job_id)


def test_an_outage_cannot_fill_the_workers_memory():
    board = OutputBoard()
    for job_id in range(5000):
        board.of((job_id, 0)).stream()(b"x" * 2 * UNSENT_CHARACTERS + b"end")
        board.end((job_id, 0))
    pieces = [piece for taken in iter(board.take, []) for piece in taken]
    assert sum(len(piece.text) for piece in pieces) < 5_000_000
    assert sum(piece.last and piece.text.endswith("end") for piece in pieces) > 1000
    board.of((1, 1)).stream()(b"x" * 60_000)
    board.end((1, 1))
    assert len(board.take()[0].text) == 60_000
