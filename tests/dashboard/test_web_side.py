"""Schedules, deliveries, alerts, limits and related jobs on the dashboard."""

import pytest
from aiohttp.web import Response
from rig.receiver import receiving
from support import JOB_FILES, becomes, until, working
from visitor import ADMIN_TOKEN, fail

from app.wire import NewStep

DEFINITIONS = """
[destinations.crm]
url = "{url}"
backoff = [3600]

[jobs.metered]
limit = 2
rate = "10/min"

[schedules.nightly]
cron = "30 1 * * *"
timezone = "Asia/Bangkok"
job = "echo"

[alerts]
to = "crm"
failures = 1
failures_window = 4
"""


@pytest.fixture
async def crm():
    async with receiving() as receiver:
        yield receiver


@pytest.fixture
async def web(start_web, crm, tmp_path):
    (file := tmp_path / "web.toml").write_text(DEFINITIONS.format(url=crm.url))
    files = ",".join(map(str, [*JOB_FILES, file]))
    async with start_web(admin_token=ADMIN_TOKEN, app_jobs=files) as started:
        yield started


async def test_a_delivery_shows_each_answer_and_can_be_replayed(web, visitor, crm, sql):
    async def refuse(request):
        return Response(status=503)

    crm.answer = refuse
    job_id = await web.client.enqueue("echo", notify="crm")
    await web.client.cancel(job_id)
    (child,) = (await web.client.get(job_id)).children
    await visitor.waits_for("/", "Deliveries to crm are being retried 1 queued; HTTP 503")
    assert "HTTP 503 Waiting: its retry" in await visitor.reads("/deliveries")

    crm.answer = None
    await sql.execute("UPDATE towline.scheduled SET due_at = now()")
    await visitor.waits_for("/deliveries", "HTTP 204")
    text = await visitor.reads(f"/jobs/{child.id}")
    assert text.index("HTTP 503") < text.index("HTTP 204") and f"Made by job {job_id}" in text
    assert "Delivery send:crm done" in await visitor.reads(f"/jobs/{job_id}")
    await visitor.post("/do/replay", id=[child.id, job_id])
    await until(lambda: len(crm.received) == 3)
    assert len({one.id for one in crm.received}) == 1


async def test_a_chain_leads_from_step_to_step(web, visitor):
    async with working(web.url):
        first = await web.client.enqueue("echo", then=[NewStep("external")])
        second = (await becomes(web.client, first, "done")).chain.latest
    assert f'<a href="/jobs/{second}">latest' in (await visitor.get(f"/jobs/{first}")).text
    assert "step 2 of 2 · first" in await visitor.reads(f"/jobs/{second}")


async def test_a_schedule_shows_its_last_and_next_run(web, visitor, sql):
    assert "nightly echo 30 1 * * * Asia/Bangkok not yet in " in await visitor.reads("/schedules")
    job_id = await web.client.enqueue("echo")
    await sql.execute(
        "UPDATE towline.schedules SET last_job_id = $1, last_at = now() - interval '1 day', "
        "skipped_at = now() - interval '5 minutes'",
        job_id,
    )
    text = await visitor.reads("/schedules")
    assert "24 h ago queued Skipped 5 min ago" in text and "18:30:00 UTC" in text


async def test_limits_and_open_alerts_are_shown(web, visitor):
    assert "metered at most 2 at once, 10/min" in await visitor.reads("/queues")
    await fail(web)
    await visitor.waits_for("/", "Failures are rising")
