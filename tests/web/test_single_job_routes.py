import re

from support import ROOT, WORKER_TOKEN, becomes, needs, run


async def test_no_types_means_the_types_defined_without_run(start_web):
    async with start_web() as web:
        program = await web.client.enqueue("cat")
        await web.client.enqueue("echo")
        external = await web.client.enqueue("external", {"n": 1}, group="g")
        job = await web.claim()
        assert re.fullmatch(r"[\w-]{17,}", job.pop("id"))
        assert job == {
            "job_id": external,
            "type": "external",
            "payload": {"n": 1},
            "attempt": 1,
            "timeout": 600,
            "queue": "default",
            "group": "g",
            "files": {},
            "save_to": {},
        }
        assert await web.claim() is None
        assert await web.claim(types=[]) is None
        assert (await web.claim(types=["cat"]))["job_id"] == program


async def test_a_report_may_be_repeated_but_a_stale_one_changes_nothing(start_web):
    async with start_web() as web:
        job_id = await web.client.enqueue("external")

        async def report(claim, kind, body):
            return (await web.post(f"/worker/{claim['id']}/{kind}", body)).status

        first = await web.claim()
        assert await report(first, "fail", {"error": "one"}) == 200
        second = await web.claim()
        assert await report(first, "fail", {"error": "one"}) == 200
        assert await report(first, "result", {"result": "stale"}) == 409
        assert await report({"id": f"{job_id}-{0:016x}"}, "result", {"result": "guessed"}) == 409
        assert (await web.client.get(job_id)).status == "running"
        assert await report(second, "result", {"result": "real"}) == 200
        assert await report(second, "result", {"result": "again"}) == 200
        assert await report(second, "fail", {"error": "late"}) == 409
        job = await web.client.get(job_id)
        assert (job.status, job.attempts, job.result) == ("done", 2, "real")


async def test_a_result_over_the_limit_is_refused_and_the_claim_stands(start_web):
    async with start_web(max_payload_bytes=1024) as web:
        await web.client.enqueue("external.slow")
        claim = await web.claim()
        for size in (2000, 2_000_000):
            answer = await web.post(f"/worker/{claim['id']}/result", {"result": "x" * size})
            assert (answer.status, "MAX_PAYLOAD_BYTES" in answer.message) == (413, True)
        assert (await web.post(f"/worker/{claim['id']}/fail", {"error": "too big"})).status == 200
        job = await web.client.get(1)
        assert (job.status, job.attempts, job.result) == ("queued", 1, None)
        assert job.waiting_for.startswith("its retry, at ")


async def test_it_holds_a_job_for_the_timeout_plus_a_minute_without_heartbeats(start_web, sql):
    async with start_web(lease_seconds=0.5) as web:
        await web.post(
            "/worker/heartbeat", {"worker": "plain", "leaving": True}
        )  # An earlier start.
        overdue = await web.client.enqueue("external", timeout=10)
        in_time = await web.client.enqueue("external", timeout=100)
        await web.claim()
        await web.claim()
        await sql.execute(
            "UPDATE towline.running "
            "SET started_at = started_at - interval '71 s', deadline = deadline - interval '71 s'"
        )
        job = await becomes(web.client, overdue, "queued")
        assert (job.attempts, job.history[0].error[:7]) == (1, "Timeout")
        assert (await web.client.get(in_time)).status == "running"


async def test_a_heartbeat_shows_the_worker_as_online(start_web):
    async with start_web() as web:
        assert (await web.post("/worker/heartbeat", {"worker": "php"})).status == 200
        assert [(w.name, w.online) for w in (await web.client.stats()).workers] == [("php", True)]


@needs("curl", "jq")
async def test_the_shell_loop_in_the_manual_is_a_worker(processes):
    manual = (ROOT / "docs/other-languages.md").read_text()
    loop = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1]
    web = await processes.web()
    await processes.start("sh", "-c", loop, env={"WEB": web.url, "WORKER_TOKEN": WORKER_TOKEN})
    for text in ("one two", "a-ไทย \\n 'three' $(four)"):
        job = await run(web.client, "external", {"text": text})
        assert (job.status, job.result) == ("done", {"words": len(text.split())})
    job = await run(web.client, "external", {}, max_attempts=1)
    assert (job.status, job.error) == ("failed", "could not count")
