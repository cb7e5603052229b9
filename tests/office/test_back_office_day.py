"""A whole day on real parts, with the web killed at every step of it."""

import asyncio
import base64
import hmac
import json
import signal
import socket

from aiohttp.web import Response
from documents import saved, scan
from rig.receiver import SECRET, receiving
from standardwebhooks import Webhook
from support import ROOT, becomes, needs, outcomes, until

TOML = """
    [hooks.chat]
    verify = "line"
    secret_env = "CHAT_SECRET"
    job = "chat.received"
"""


def chat_message(again):
    event = {"webhookEventId": "01HZX", "deliveryContext": {"isRedelivery": again}}
    event |= {"source": {"userId": "U7"}, "message": {"type": "image", "id": "55"}}
    body = json.dumps({"events": [event]}).encode()
    signature = base64.b64encode(hmac.digest(b"channel-secret", body, "sha256")).decode()
    return {"body": body, "token": "", "headers": {"X-Line-Signature": signature}}


@needs("tesseract", "pdftotext")
async def test_a_scan_in_a_chat_gets_one_reply(processes, office, crm, sql, tmp_path):
    await sql.execute("CREATE TABLE payments (invoice integer)")
    await crm.stop()
    picture = saved(scan("Invoice 4711 was paid in full today. Thank you very much."), "PNG")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    async def content(request):
        return Response(body=picture)

    async with receiving() as chat_api:
        chat_api.answer = content
        settings = office(TOML, port=port, lease_seconds=1, test_gates=tmp_path)
        settings["app_jobs"] += f",{ROOT}/tests/job_files/back_office.py"
        settings |= {"chat_secret": "channel-secret", "test_chat_api": chat_api.url}
        web = await processes.web(**settings)

        async def kill_and_restart(then_open=None):
            await web.process.exit_code(signal.SIGKILL)
            if then_open:
                (tmp_path / f"open-{then_open}").touch()
            return await processes.web(**settings)

        async def the_job(job_type):
            async def listed():
                return (await web.client.jobs(type=job_type)).jobs

            (job,) = await until(listed, within=60)
            return await web.client.get(job.id)

        # The message arrives while the worker is off, and the chat service sends it twice.
        first = await web.post("/hooks/chat", **chat_message(again=False))
        assert first.status == 200
        await until((tmp_path / "at-received").exists)
        web = await kill_and_restart(then_open="received")
        again = await web.post("/hooks/chat", **chat_message(again=True))
        assert (again.status, again.json["id"]) == (200, first.json["id"])
        reading = await the_job("doc.index")
        assert reading.waiting_for == "no online worker runs doc.index"
        web = await kill_and_restart()

        # The worker comes up, with none of the web's secrets, and reads the scan.
        await processes.worker(web.url, app_jobs=settings["app_jobs"])
        await becomes(web.client, reading.id, "running")
        web = await kill_and_restart()

        await until((tmp_path / "at-decision").exists, within=60)
        web = await kill_and_restart(then_open="decision")

        # The receiver is down, then takes the reply without answering.
        async def has_been_refused():
            return "failed" in outcomes(await the_job("send:crm"))

        await until(has_been_refused)
        web = await kill_and_restart()
        crm.answer = lambda _: asyncio.sleep(60)
        await crm.start()
        await until(lambda: crm.received)
        crm.answer = None
        web = await kill_and_restart()
        reply = await becomes(web.client, (await the_job("send:crm")).id, "done")

        day = [await the_job(name) for name in ("chat.received", "doc.index", "doc.index:on_done")]
        assert [outcomes(job) for job in day] == [["lost", "done"], ["done"], ["lost", "done"]]
        assert outcomes(reply)[-2:] == ["lost", "done"]
        assert len((await web.client.jobs()).jobs) == 4

    assert [one.id for one in crm.received] == [reply.payload["id"]] * 2
    for one in crm.received:
        said = Webhook(SECRET).verify(one.body, one.headers)
        assert said == {"to": "U7", "text": "Invoice 4711 is paid."}
    assert await sql.fetchval("SELECT array_agg(invoice) FROM payments") == [4711]
