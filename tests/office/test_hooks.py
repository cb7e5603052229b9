import asyncio
import base64
import gzip
import hmac
import json
from datetime import UTC, datetime, timedelta

import pytest
from rig.receiver import SECRET
from standardwebhooks import Webhook
from support import until

from app.errors import StartupError
from app.web.jobs import deliveries

KEY = "It's a Secret to Everybody"
HOOKS = "".join(
    f"""
    [hooks.{name}]
    verify = "{verify}"
    secret_env = "{secret}"
    job = "outside"
    {more}
    [hooks.{name}-on]
    verify = "{verify}"
    secret_env = "{secret}"
    forward = "crm"
    {more}
    """
    for name, verify, secret, more in (
        ("line", "line", "TEST_KEY", ""),
        ("github", "github", "TEST_KEY", ""),
        ("standard", "standard-webhooks", "TEST_WHSEC", ""),
        ("bearer", "token", "TEST_KEY", ""),
        ("header", "token", "TEST_KEY", 'header = "X-Api-Key"'),
    )
)
THEIRS = "whsec_dGhlLXByb3ZpZGVycy1vd24tc2VjcmV0"
KINDS = ["line", "github", "standard", "bearer", "header"]


@pytest.fixture
async def web(start_web, office, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setenv("TEST_WHSEC", THEIRS)
    async with start_web(**office(HOOKS, max_payload_bytes=100_000)) as web:
        yield web


def message(event="01A", again=False):
    """With spacing and escapes that a parse and a dump would not keep."""
    context = json.dumps({"isRedelivery": again})
    return f'{{"events" : [{{"webhookEventId":"{event}", "deliveryContext":{context}, '.encode() + (
        '"text":"สวัสดี \\u00e9\\/", "n":1.10, "id":123456789012345678901234}]}\r\n'.encode()
    )


def signed(kind, body, event="01A", key=KEY, age_s=0):
    digest = hmac.digest(key.encode(), body, "sha256")
    if kind == "standard":
        at = datetime.now(UTC) - timedelta(seconds=age_s)
        signature = Webhook(THEIRS if key == KEY else SECRET).sign(event, at, body)
        timestamp = str(int(at.timestamp()))
        return {"webhook-id": event, "webhook-timestamp": timestamp, "webhook-signature": signature}
    return {
        "line": {"x-line-signature": base64.b64encode(digest).decode()},
        "github": {"x-hub-signature-256": f"sha256={digest.hex()}", "x-github-delivery": event},
        "bearer": {"authorization": f"Bearer {key}", "idempotency-key": event},
        "header": {"x-api-key": key, "idempotency-key": event},
    }[kind]


def post(web, name, body, headers):
    return web.post(f"/hooks/{name}", body, token="", headers=headers)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_signed_request_is_one_job_however_often_it_comes(web, kind):
    bodies = [message(), *[message(again=True)] * 5]
    answers = await asyncio.gather(
        *(post(web, kind, one, signed(kind, one) | {"Cookie": "a=b"}) for one in bodies)
    )
    assert {(one.status, one.json["id"]) for one in answers} == {(200, answers[0].json["id"])}
    job = await web.client.get(answers[0].json["id"])
    assert job.payload["body"]["events"][0]["id"] == 123456789012345678901234
    assert job.payload["headers"]["host"] in web.url and job.name == kind
    assert KEY not in str(job.payload) and "cookie" not in job.payload["headers"]
    other = message("01B")
    assert (await post(web, kind, other, signed(kind, other, "01B"))).json["id"] != job.id
    assert (await web.client.stats()).jobs["queued"] == 2


@pytest.mark.parametrize("kind", KINDS)
async def test_anything_else_is_refused(web, kind):
    body, good = message(), signed(kind, message())
    cases = [(body, {}), (body, signed(kind, body, key="other")), (body, dict.fromkeys(good, "é"))]
    if kind not in ("bearer", "header"):
        cases.append((body + b" ", good))
    if kind == "standard":
        cases += [(body, signed(kind, body, age_s=age_s)) for age_s in (310, -310)]
        cases.append((body, good | {"webhook-id": "another"}))
    assert {(await post(web, kind, *case)).status for case in cases} == {401}
    assert (await post(web, "nowhere", body, good)).status == 404
    assert (await post(web, kind, b"x" * 100_001, good)).status == 413
    bomb = gzip.compress(b"x" * 50_000_000)
    assert (await post(web, kind, bomb, good | {"Content-Encoding": "gzip"})).status == 413
    assert (await web.client.jobs()).jobs == []


async def test_the_example_in_githubs_docs_passes(web):
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    answer = await post(web, "github", b"Hello, World!", {"X-Hub-Signature-256": signature})
    assert (await web.client.get(answer.json["id"])).payload["body"] == "Hello, World!"


async def test_whatever_is_signed_is_kept(web):
    texts = [b"", b"a=1&b=%00", b'{"cut":"\\ud83d"}', b"[" * 100 + b"]" * 100, b"[" * 9999, b"\0"]
    for body in [*texts, b"\xff\xfe"]:
        answer = await post(web, "line", body, signed("line", body))
        payload = (await web.client.get(answer.json["id"])).payload
        kept = (
            payload["body"].encode() if body in texts else base64.b64decode(payload["body_base64"])
        )
        assert kept == body
    lines_own_check = b'{"events":[]}'
    assert (await post(web, "line", lines_own_check, signed("line", lines_own_check))).status == 200


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", [b"\xef\xbb\xbf" + message(), b"\xff\x00binary", b""])
async def test_forwarding_keeps_the_body_and_its_signature_through_an_outage(web, crm, kind, body):
    await crm.stop()
    headers = signed(kind, body) | {"content-type": "text/x-odd", "x-forwarded-for": "10.0.0.1"}
    for _ in range(2):
        answer = await post(web, f"{kind}-on", body, headers)
        assert answer.status == 200
    await crm.start()
    await web.client.wait(answer.json["id"], timeout=15)
    (got,) = crm.received
    assert got.body == body and got.headers["content-type"] == "text/x-odd"
    assert KEY not in str(got.headers) and "x-forwarded-for" not in got.headers
    for name, value in signed(kind, body).items() if kind in ("line", "github") else ():
        assert got.headers[name] == value
    if kind == "standard":
        assert got.headers["webhook-signature"].split()[0] == headers["webhook-signature"]
    Webhook(SECRET).verify(got.body, got.headers, json_parse=False)


async def test_a_forwarded_signature_that_would_be_stale_is_made_anew(web, crm):
    age_s = deliveries._STILL_FRESH_S + 60
    headers = signed("standard", message(), age_s=age_s)
    await post(web, "standard-on", message(), headers)
    (got,) = await until(lambda: crm.received)
    assert int(got.headers["webhook-timestamp"]) >= int(headers["webhook-timestamp"]) + age_s
    assert Webhook(THEIRS).verify(got.body, got.headers) and got.id == "01A"


async def test_no_200_comes_before_the_commit(web, sql):
    async with sql.transaction():
        await sql.execute("LOCK towline.jobs")
        posting = asyncio.create_task(post(web, "line", message(), signed("line", message())))
        await asyncio.sleep(0.3)
        assert not posting.done()
    assert (await posting).status == 200


async def test_hooks_need_https_too(start_web, office, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setenv("TEST_WHSEC", THEIRS)
    async with start_web(**office(HOOKS, require_https=True)) as web:
        assert (await post(web, "line", message(), signed("line", message()))).status == 426


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ('secret_env = "PATH"\njob = "noop"', "verify is missing"),
        ('verify = "line"\njob = "noop"', "secret_env is missing"),
        ('verify = "line"\nsecret_env = "TEST_UNSET"\njob = "noop"', "not set"),
        ('verify = "line"\nsecret_env = "PATH"', "give it a job"),
        ('verify = "line"\nsecret_env = "PATH"\njob = "nop"', r'x\]: job "nop".*"noop"'),
        ('verify = "line"\nsecret_env = "PATH"\nforward = "cmr"', 'did you mean "crm"'),
        ('verify = "line"\nsecret_env = "PATH"\njob = "file.upper"', "needs a file"),
    ],
)
async def test_mistakes_in_a_hook_stop_the_start(start_web, office, table, error):
    with pytest.raises(StartupError, match=error):
        async with start_web(**office(f"[hooks.x]\n{table}")):
            pass
