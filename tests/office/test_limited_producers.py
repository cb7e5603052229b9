import pytest
from admin_support import create
from support import until

from app.client import Client

LIMITS = [{"types": ["echo"]}, {"queues": ["shop"]}, {"types": ["echo"], "queues": ["shop", "b"]}]
INSIDE, OUTSIDE = {"type": "echo", "queue": "shop"}, {"type": "noop", "queue": "bank"}


@pytest.fixture
async def web(start_web, office):
    async with start_web(**office(admin_token="admin")) as started:
        yield started


async def posted(web, job):
    return (await web.post("/v1/jobs", job)).json["id"]


@pytest.mark.parametrize("limits", LIMITS)
async def test_it_posts_only_within_its_limits(web, limits):
    token = await create(web, "shop", "producer", **limits)
    for refused in (OUTSIDE, INSIDE | {"then": [INSIDE, OUTSIDE]}):
        for path, body in (("/v1/jobs", refused), ("/v1/jobs/batch", {"jobs": [INSIDE, refused]})):
            answer = await web.post(path, body, token=token)
            assert answer.status == 403 and '"shop" is limited to' in answer.message
    assert (await web.client.jobs()).jobs == []
    chain = INSIDE | {"then": [{"type": "echo"}]}
    assert (await web.post("/v1/jobs", chain, token=token)).status == 202


@pytest.mark.parametrize("limits", LIMITS)
async def test_other_jobs_do_not_exist_for_it(web, limits):
    token = await create(web, "shop", "producer", **limits)
    ids = [await posted(web, job) for job in (INSIDE, OUTSIDE) * 3]
    for call, end in [(web.get, ""), (web.get, "/output")] + [
        (web.post, end) for end in ("/cancel", "/retry", "/replay")
    ]:
        absent = await call(f"/v1/jobs/999{end}", token=token)
        other = await call(f"/v1/jobs/{ids[1]}{end}", token=token)
        assert (other.status, other.body) == (404, absent.body)
        own = await call(f"/v1/jobs/{ids[0]}{end}", token=token)
        assert own.status == (409 if end == "/replay" else 200)
    async with Client(web.url, token) as client:
        first = await client.jobs(limit=2)
        last = await client.jobs(limit=2, cursor=first.cursor)
        assert [job.id for job in first.jobs + last.jobs] == ids[4::-2] and last.cursor is None
        assert (await client.jobs(**OUTSIDE)).jobs == []
    for path in ("/v1/stats", "/v1/schedules", "/v1/envs"):
        assert (await web.get(path, token=token)).status == 403


async def test_other_jobs_files_can_be_neither_fetched_nor_borrowed(web):
    token = await create(web, "shop", "producer", queues=["shop"])
    source = (await web.client.upload(b"in")).id
    job_id = await posted(web, OUTSIDE | {"files": {"source": source}})
    claim = await web.claim(types=["noop"])
    await web.put(f"/worker/{claim['id']}/files/out", b"out")
    await web.post(f"/worker/{claim['id']}/result", {})
    for file_id in (source, (await web.client.get(job_id)).files["out"].id):
        assert (await web.get(f"/v1/files/{file_id}", token=token)).status == 404
        files = {"files": {"source": file_id.upper()}}
        for job in (INSIDE | files, INSIDE | {"then": [INSIDE | files]}):
            assert "not the id of a file" in (await web.post("/v1/jobs", job, token=token)).message
    async with Client(web.url, token) as client:
        own = (await client.upload(b"own")).id
        await client.enqueue("echo", queue="shop", files={"source": own})
    assert (await web.get(f"/v1/files/{own}", token=token)).body == b"own"


async def test_it_pauses_only_what_is_wholly_its_own(web):
    targets = [{"type": "echo"}, {"queue": "shop"}, {"type": "noop"}, {"group": "g"}]
    await web.client.pause(queue="bank")
    for number, (limits, own) in enumerate(zip(LIMITS, [*targets[:2], None], strict=True)):
        token = await create(web, f"t{number}", "producer", **limits)
        for target in targets:
            answer = await web.post("/v1/pause", target, token=token)
            assert answer.json == {"paused": [own]} if target == own else answer.status == 403
        assert (await web.post("/v1/resume", {"queue": "bank"}, token=token)).status == 403


async def test_a_key_a_chain_or_a_delivery_shows_it_nothing_of_others(web, crm):
    token = await create(web, "shop", "producer", queues=["default"])
    await posted(web, {"type": "echo", "queue": "bank", "key": "k"})
    assert (await web.post("/v1/jobs", {"type": "echo", "key": "k"}, token=token)).status == 409

    first = await posted(web, {"type": "noop", "then": [OUTSIDE], "notify": "crm"})
    await web.post(f"/worker/{(await web.claim(types=['noop']))['id']}/result", {})
    assert (await web.get(f"/v1/jobs/{first}", token=token)).json["children"] == []
    assert (await web.post(f"/v1/jobs/{first}/cancel", token=token)).status == 403

    await web.client.cancel(first)
    await until(lambda: crm.received)
    (delivery,) = (await web.client.jobs(type="send:crm", queue="default")).jobs
    assert (await web.get(f"/v1/jobs/{delivery.id}", token=token)).status == 404
    assert [job["id"] for job in (await web.get("/v1/jobs", token=token)).json["jobs"]] == [first]
    assert (await web.post("/v1/pause", {"queue": "default"}, token=token)).status == 403
    named = await create(web, "crm", "producer", types=["send:crm"])
    assert (await web.get(f"/v1/jobs/{delivery.id}", token=named)).status == 200


async def test_an_idempotency_key_is_each_tokens_own(web):
    async def post(token):
        answer = await web.post("/v1/jobs", INSIDE, token=token, headers={"Idempotency-Key": "1"})
        return answer.json["id"]

    named = [await create(web, name, "producer", types=["echo"]) for name in ("shop", "bank")]
    assert [await post(token) for token in [None, *named] * 2] == [1, 2, 3] * 2
