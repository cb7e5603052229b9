import asyncio
import email.utils
import json
import time
from datetime import timedelta

import pytest
from aiohttp.web import Response
from rig.receiver import SECRET, receiving
from standardwebhooks import Webhook
from support import becomes, run, until

from app.client import NewJob, Refused
from app.errors import StartupError
from app.jobs.job_type import least_retry_delay_s
from app.jobs.sections import Destination


def answering(*answers):
    """Each in turn, and the last from then on. None cuts the connection."""
    left = list(answers)

    async def answer(request):
        given = left.pop(0) if len(left) > 1 else left[0]
        if given is None:
            request.transport.abort()
        return given if isinstance(given, Response) else Response(status=given or 500)

    return answer


async def send(client, to="crm", body="hello"):
    """The id of the delivery."""
    return (await run(client, "web.do", {"send": body, "to": to})).children[0].id


async def test_notify_sends_the_job_signed_however_it_ends(both_in_office, crm):
    value = {"big": 2**80, "text": "ไทย\u0000"}
    async with both_in_office() as client:
        done = await run(client, "echo", value, notify="crm", meta=[1])
        failed = await run(client, "chain.gate", {"open": "/nowhere"}, notify="crm")
        cancelled = await client.cancel(await client.enqueue("noop", delay=99, notify="crm"))
        await until(lambda: len(crm.received) == 3)
        shown = await client._connected().request("GET", f"/v1/jobs/{done.id}", silence_s=5)
    bodies = [Webhook(SECRET).verify(one.body, one.headers) for one in crm.received]
    by_id = {body["data"]["id"]: body for body in bodies}
    assert [by_id[job.id]["type"] for job in (done, failed, cancelled)] == [
        "job.done",
        "job.failed",
        "job.cancelled",
    ]
    data = by_id[done.id]["data"]
    assert (data["payload"], data["result"], data["meta"]) == (value, value, [1])
    assert data.keys() - {"omitted"} == json.loads(shown).keys() - {"children"}
    assert by_id[done.id]["timestamp"] == data["finished_at"]
    assert by_id[failed.id]["data"]["error"] == "the gate is shut"


async def test_a_large_payload_or_result_is_left_out_and_named(both_in_office, crm):
    async with both_in_office() as client:
        for size in (262_144, 262_145):
            await run(client, "echo", "x" * (size - 2), notify="crm")
        await until(lambda: len(crm.received) == 2)
    fits, over = sorted((one.json["data"] for one in crm.received), key=lambda job: job["id"])
    assert (len(fits["result"]), fits["omitted"]) == (262_142, [])
    assert (over["payload"], over["result"], over["omitted"]) == (None, None, ["payload", "result"])


@pytest.mark.parametrize("late", ["fail", "result"])
async def test_a_job_that_is_given_up_on_notifies_once_for_each_end(
    start_web, office, crm, sql, late
):
    async with start_web(**office(lease_seconds=0.5)) as web:
        await web.client.enqueue("shell.once", {"script": ""}, notify="crm")
        claim = await web.claim(types=["shell.once"])
        await sql.execute("UPDATE towline.running SET exclusive_until = now(), deadline = now()")
        assert "outcome unknown" in (await until(lambda: crm.received))[0].json["data"]["error"]
        assert (await web.post(f"/worker/{claim['id']}/{late}", {})).status == 200
        children = (await web.client.get(claim["job_id"])).children
        names = [(await web.client.get(one.id)).name for one in children]
    assert names == (["job.failed"] if late == "fail" else ["job.failed", "job.done"])


async def test_every_try_has_one_id_and_is_on_record(start_web, office, crm):
    moved = Response(status=302, headers={"Location": "/elsewhere"})
    crm.answer = answering(503, None, moved, 404, Response(headers={"Long": "x" * 20_000}), 200)
    async with start_web(**office()) as web:
        delivery = await web.client.wait(await send(web.client), timeout=15)
        assert [(one.error or "").partition(":")[0] for one in delivery.history] == [
            *("HTTP 503", "no answer", "HTTP 302", "HTTP 404", ""),
        ]
        assert delivery.result == {"status": 200}
        with pytest.raises(Refused, match="only a failed or cancelled"):
            await web.client.retry(delivery.id)
        with pytest.raises(Refused, match="not a delivery"):
            await web.client.replay(delivery.parent)
        await web.client.replay(delivery.id)
        assert len((await web.client.wait(delivery.id, timeout=15)).history) == 6
    assert [(one.path, one.id, one.body) for one in crm.received] == [
        ("/in", delivery.payload["id"], b'"hello"')
    ] * 6


@pytest.mark.parametrize(
    ("header", "wait_s"),
    [("120", 120), ("date", 300), ("9" * 400, 86400), ("soon", 7), ("-5", 7), ("1", 7), ("²", 7)],
)
async def test_retry_after_is_kept(start_web, office, crm, header, wait_s):
    header = email.utils.formatdate(time.time() + 300, usegmt=True) if header == "date" else header
    crm.answer = answering(Response(status=429, headers={"Retry-After": header}))
    async with start_web(**office('[destinations.slow]\nurl = "CRM_URL"\nbackoff = 7')) as web:
        delivery_id = await send(web.client, "slow")

        async def put_off():
            job = await web.client.get(delivery_id)
            return job.run_at and job

        job = await until(put_off)
    waits = (job.run_at - job.history[0].finished_at) / timedelta(seconds=1)
    assert wait_s - (20 if wait_s == 300 else 0) <= waits <= wait_s + 2


def test_by_default_it_is_tried_for_three_days():
    options = Destination(url="https://example.com").options()
    waits = [least_retry_delay_s(options.backoff, n) for n in range(1, options.max_attempts)]
    assert sum(waits[:-1]) < 3 * 86400 <= sum(waits) and max(waits) == 3600


async def test_gone_is_final_and_a_body_is_shown_only_if_asked_for(start_web, office, crm):
    async def gone(request):
        return Response(status=410, text="no such\0 account")

    crm.answer = gone
    toml = '[destinations.told]\nurl = "CRM_URL"\nreport_output = true'
    async with start_web(**office(toml)) as web:
        quiet, told = [await web.client.wait(await send(web.client, to)) for to in ("crm", "told")]
    assert (quiet.attempts, quiet.error) == (1, "HTTP 410")
    assert told.error == "HTTP 410\nno such\N{REPLACEMENT CHARACTER} account"


async def test_a_dead_destination_delays_no_other(start_web, office, crm):
    async with receiving() as dead:
        dead.answer = lambda _: asyncio.sleep(60)
        toml = f'[destinations.dead]\nurl = "{dead.url}"\nconcurrency = 3'
        async with start_web(**office(toml)) as web:
            await web.client.enqueue_many([NewJob("web.do", notify="dead")] * 200)
            await until(lambda: len(dead.received) == 3)
            assert (await web.client.wait(await send(web.client), timeout=15)).status == "done"
            assert len(dead.received) == 3
            await dead.stop()


@pytest.mark.parametrize("answer", [None, 504, "silence"])
async def test_with_rerun_false_a_lost_answer_is_not_sent_again(start_web, office, crm, answer):
    crm.answer = (lambda _: asyncio.sleep(60)) if answer == "silence" else answering(429, answer)
    await crm.stop()
    toml = '[destinations.pay]\nurl = "CRM_URL"\nrerun = false\nbackoff = 0.1\ntimeout = 1'
    async with start_web(**office(toml)) as web:
        delivery_id = await send(web.client, "pay")

        async def refused():
            return (await web.client.get(delivery_id)).history

        assert (await until(refused))[0].error == "cannot connect: Connection refused"
        await crm.start()
        assert (await becomes(web.client, delivery_id, "failed")).error.startswith("outcome unk")
    assert len(crm.received) == (1 if answer == "silence" else 2)


async def test_headers_and_a_second_secret_come_from_the_environment(
    start_web, office, crm, monkeypatch, sql
):
    monkeypatch.setenv("TEST_AUTH", "Bearer hush")
    monkeypatch.setenv("TEST_BOTH", f"{SECRET} whsec_bmV3LXNlY3JldA==")
    toml = """
        [destinations.api]
        url = "CRM_URL"
        secret_env = "TEST_BOTH"
        headers = { Content-Type = "application/vnd.api+json" }
        headers_env = { Authorization = "TEST_AUTH" }
    """
    async with start_web(**office(toml)) as web:
        await web.client.wait(await send(web.client, "api"))
    (got,) = crm.received
    assert got.headers["authorization"] == "Bearer hush"
    assert got.headers["content-type"] == "application/vnd.api+json"
    for secret in (SECRET, "whsec_bmV3LXNlY3JldA=="):
        assert Webhook(secret).verify(got.body, got.headers) == "hello"
    assert not await sql.fetch("SELECT FROM towline.job_status s WHERE s::text LIKE '%hush%'")


async def test_a_delivery_outlasts_its_destination_being_removed(start_web, office, crm):
    spare = '[destinations.spare]\nurl = "CRM_URL"'
    async with start_web(**office(spare)) as web:
        job_id = await web.client.enqueue("outside", notify="spare")
    async with start_web(**office()) as web:
        refused = await web.post("/v1/jobs", {"type": "noop", "notify": "spare"})
        assert refused.status == 422 and "not a destination" in refused.message
        (child,) = (await web.client.cancel(job_id)).children
        assert "no longer in the web's APP_JOBS" in (await web.client.get(child.id)).waiting_for
    async with start_web(**office(spare)):
        assert (await until(lambda: crm.received))[0].json["type"] == "job.cancelled"


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ("", "give it a url"),
        ('url = "crm.example.com"', "its url must be"),
        ('url = "http://crm.example.com"', "plain http://"),
        ('url = "CRM_URL"\nsecret_env = "TEST_UNSET"', "TEST_UNSET, which is not set"),
        ('url = "CRM_URL"\nsecret_env = "whsec_abc"', "not its value"),
        ('url = "CRM_URL"\nsecret_env = "PATH"', "must be whsec_ and then base64"),
        ('url = "CRM_URL"\nsecret = "X"', 'did you mean "secret_env"'),
        ('url = "CRM_URL"\nheaders = { Webhook-Id = "1" }', "sets the header"),
        ('url = "CRM_URL"\nheaders = { A = "1\\r\\nB: 2" }', "one line"),
        ('url = "CRM_URL"\nbackoff = [10]', "over 10,000 tries"),
        ('url = "CRM_URL"\nheaders_env = { A = "sk_live" }', "^(?!.*sk_live).*variable names"),
        ('url = "CRM_URL"\nrate = "fast"', "such as .10/s"),
    ],
)
async def test_mistakes_in_a_destination_stop_the_start(start_web, office, table, error):
    with pytest.raises(StartupError, match=error):
        async with start_web(**office(f"[destinations.x]\n{table}", require_https=True)):
            pass
