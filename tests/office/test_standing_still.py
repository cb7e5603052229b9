"""While Towline is down it keeps what cannot be sent to it again, and itself sends nothing."""

import asyncio

from admin_support import ADMIN
from hub_support import bare_app, body, post
from rig.laravel import hub_settings
from support import API_TOKEN, until, working

from app.client import Client

TOML = """
[hooks.shop]
verify = "token"
secret_env = "TEST_CRM_SECRET"
forward = "crm"

[schedules.yearly]
cron = "@yearly"
job = "noop"

[alerts]
to = "crm"
oldest_job = 0.2
"""


async def test_what_arrives_is_kept_and_nothing_leaves(start_web, office, crm, sql, tmp_path):
    app = bare_app(tmp_path / "root/app")
    settings = office(TOML, admin_token="admin", lease_seconds=0.5, **hub_settings(app.parent))
    async with start_web(**settings) as web:
        await web.client.enqueue("outside", notify="crm")
        held = await web.claim(types=["outside"])
        await web.post("/v1/down", **ADMIN)
        assert (await web.post(f"/worker/{held['id']}/result", {})).status == 200
        assert (await web.post("/hooks/shop", {}, token=settings["test_crm_secret"])).status == 200
        assert (await post(web.url, body(app))).status == 202
        await sql.execute("SELECT towline.enqueue('echo')")
        await sql.execute("UPDATE towline.schedules SET next_at = now()")
    async with start_web(**settings) as web:  # As on the database's new host.
        await asyncio.sleep(1.5)
        waiting = (await web.client.jobs(status="queued")).jobs
        expected = ["echo", "laravel.job", "outside:on_done", "send:crm", "send:crm"]
        assert sorted(job.type for job in waiting) == expected
        assert all("maintenance" in job.waiting_for for job in waiting)
        assert crm.received == [] and (await web.client.stats()).alerts == []
        await web.post("/v1/up", **ADMIN)
        await until(lambda: len(crm.received) == 3)  # The job's end, the hook, and an alert.
        assert (await web.client.jobs(type="noop")).jobs


async def test_what_follows_from_a_trial_waits(start_web, office, crm):
    settings = office(admin_token="admin")
    async with start_web(**settings) as web, working(web.url, **settings):
        await web.post("/v1/down", {"secret": "sesame"}, **ADMIN)
        async with Client(web.url, API_TOKEN, secret="sesame") as trying:
            job = await trying.wait(await trying.enqueue("echo", notify="crm"), timeout=30)
        await asyncio.sleep(0.3)
        assert job.status == "done" and crm.received == []
        await web.post("/v1/up", **ADMIN)
        await until(lambda: crm.received)


async def test_a_hooks_job_is_not_handed_to_a_claim_that_was_parked(start_web, office, sql):
    settings = office(TOML.replace('forward = "crm"', 'job = "echo"'), admin_token="admin")
    async with start_web(**settings) as web:
        parked = await web.park(sql, types=["echo"], wait=1)
        await web.post("/v1/down", **ADMIN)
        assert (await web.post("/hooks/shop", {}, token=settings["test_crm_secret"])).status == 200
        assert await parked is None
