"""What the hub accepts, and how it refuses."""

import asyncio
import json
import time

import asyncpg
import pytest
from hub_support import bare_app, body, newest, post
from rig.laravel import hub_settings
from support import ROOT

from app.client import Refused

RECORDED = ROOT.parent / "shared/laravel-requests"


@pytest.fixture
def app(tmp_path):
    return bare_app(tmp_path / "root/team/app-1")


@pytest.fixture
def hub(start_web, app, tmp_path):
    return lambda **given: start_web(**hub_settings(tmp_path / "root") | given)


async def queued(web):
    return (await web.client.stats()).jobs["queued"]


async def test_a_post_becomes_a_job_that_can_be_found(hub, app, tmp_path):
    (tmp_path / "link").symlink_to(app)
    sent = body(app, {"uuid": "u-1", "maxTries": 3, "timeout": 120}, queue="mail", delay=30)
    async with hub() as web:
        answer = await post(web.url, sent | {"path": f"{tmp_path}/link"})
        assert (answer.status, answer.json) == (202, {"id": "u-1"})
        await post(web.url, body(app, {"displayName": None}), path="/api/jobs/")
        job = await newest(web.client, group="app-1", name="App\\Jobs\\Plain", status="queued")
        assert (job.type, job.queue, job.max_attempts, job.timeout) == (
            "laravel.job",
            "mail",
            3,
            120,
        )
        assert (job.run_at - job.created_at).total_seconds() == 30
        assert (job.payload["path"], job.payload["payload"]) == (str(app), sent["payload"])
        plain = await newest(web.client, name="unknown", status="queued")
        assert (plain.queue, plain.max_attempts, plain.timeout) == ("default", 1, 60)
        with pytest.raises(Refused, match="internal"):
            await web.client.enqueue("laravel.job", job.payload)


async def test_the_checks_come_in_the_originals_order(hub, app):
    async with hub(queue_worker_require_https=True, trusted_proxies="127.0.0.1") as web:
        secure = {"X-Forwarded-Proto": "https"}
        for status, options in [
            (405, {"method": "GET", "token": None}),
            (426, {"token": None}),
            (403, {"token": None, "headers": secure}),
            (403, {"token": "wrong", "headers": secure}),
            (403, {"token": "ไทย", "headers": secure}),
            (422, {"headers": secure}),
        ]:
            answer = await post(web.url, {}, **options)
            assert (answer.status, answer.headers["Content-Type"]) == (status, "application/json")
            assert answer.json["message"]
        assert answer.json == {
            "message": "The slug field is required. (and 2 more errors)",
            "errors": {
                name: [f"The {name} field is required."] for name in ("slug", "path", "payload")
            },
        }
        assert await queued(web) == 0
        assert (await post(web.url, body(app), headers=secure)).status == 202


@pytest.mark.parametrize(
    ("settings", "status", "said"),
    [
        ({"require_https": True}, 426, "use https://"),
        ({"queue_worker_token": ""}, 403, "QUEUE_WORKER_TOKEN is not set"),
        ({"queue_worker_allowed_root": ""}, 422, "QUEUE_WORKER_ALLOWED_ROOT is not set"),
        ({"queue_worker_allowed_root": "", "queue_worker_remote": True}, 422, "ROOT is not set"),
        ({"queue_worker_allowed_root": "/no/such"}, 422, "ROOT does not exist"),
        ({"queue_worker_allowed_ips": "10.0.0.0/8"}, 403, "'127.0.0.1' is not in QUEUE_WORKER_ALL"),
        ({"queue_worker_route_prefix": "hub"}, 404, "no such route"),
        ({"max_payload_bytes": 1024}, 413, "payload is 2,"),
    ],
)
async def test_a_hub_that_is_not_set_up_for_a_post_refuses_it(
    hub, app, sql, settings, status, said
):
    async with hub(**settings) as web:
        answer = await post(web.url, body(app, {"pad": "x" * 2000}))
    assert answer.status == status and said in answer.text[:120]
    assert not await sql.fetchval("SELECT count(*) FROM towline.jobs")


@pytest.mark.parametrize("proxies", ["", "127.0.0.1"])
async def test_a_proxy_does_not_make_a_stranger_local(hub, app, proxies):
    async with hub(trusted_proxies=proxies) as web:
        for header, value, status in [
            ("X-Forwarded-For", "203.0.113.9", 403),
            ("X-Forwarded-For", "10.0.0.1, 203.0.113.9", 403),
            ("X-Real-IP", "203.0.113.9", 403),
            ("X-Forwarded-For", "unknown", 403),
            ("X-Forwarded-For", "100.101.1.2", 202),
            ("X-Forwarded-For", "fd7a:115c:a1e0::1", 202),
        ]:
            assert (await post(web.url, body(app), headers={header: value})).status == status


async def test_each_bad_field_is_named_within_what_the_client_shows(
    hub, app, tmp_path, monkeypatch
):
    outside = bare_app(tmp_path / "root-2/app-1")
    (tmp_path / "root/escape").symlink_to(outside)
    (tmp_path / "root/empty").mkdir()
    monkeypatch.chdir(ours := bare_app(tmp_path / "root/hub"))
    async with hub(queue_worker_max_timeout=900) as web:
        for sent, field, said in [
            (body(outside), "path", "outside"),
            (body(app, path=f"{app}/../../../root-2/app-1"), "path", "outside"),
            (body(app, path=f"{tmp_path}/root/escape"), "path", "outside"),
            (body(app, path="root/team/app-1"), "path", "absolute"),
            (body(tmp_path / "root/gone"), "path", "does not exist"),
            (body(tmp_path / "root/empty"), "path", "no artisan"),
            (body(app, slug="app-2"), "path", "app-1, not app-2"),
            (body(ours), "path", "hub's own folder"),
            (body(app, path=f"{app}\0/x"), "path", "printable"),
            (body(app, slug=5), "slug", "must be a string"),
            (body(app, queue=["a"]), "queue", "must be a string"),
            (body(app, delay=2.5), "delay", "must be an integer"),
            (body(app, delay="soon"), "delay", "must be an integer"),
            (body(app, delay=10**30), "delay", "ten years"),
            (body(app, payload=" "), "payload", "required"),
            (body(app, payload="{no"), "payload", "valid JSON"),
            (body(app, payload="[" * 100_000), "payload", "valid JSON"),
            (body(app, {"timeout": 901}), "payload", "timeout is 901; it must be from 1 to 900"),
            *(
                (body(app, {"timeout": bad}), "payload", "it must be from 1 to 900")
                for bad in (0, -1, 0.5, "x", 1e300)
            ),
            (b"\xff not json", "slug", "required"),
        ]:
            answer = await post(web.url, sent)
            assert answer.status == 422 and field in answer.json["errors"], sent
            assert said in answer.text[:120], answer.text
        assert await queued(web) == 0


async def test_values_are_read_as_laravel_reads_them(hub, app):
    async with hub(queue_worker_max_runs=50, queue_worker_queue="hub") as web:
        for inner, fields, wanted in [
            ({"maxTries": "3", "timeout": "90"}, {"delay": "12"}, (3, 90, 12)),
            ({"maxTries": 0}, {"delay": -5}, (50, 60, 0)),
            ({"maxTries": -2, "timeout": 2.7}, {"delay": 2.0}, (1, 2, 2)),
            ({"maxTries": 2, "retryUntil": 2**33}, {"delay": True}, (50, 60, 1)),
            ({"maxTries": 9, "maxExceptions": 2}, {"delay": None, "queue": " "}, (2, 60, 0)),
            ({"maxTries": 10**40, "displayName": "a\0" * 300}, {}, (50, 60, 0)),
            ({}, {"payload": "5"}, (1, 60, 0)),
        ]:
            assert (await post(web.url, body(app, inner, **fields))).status == 202
            job = await newest(web.client)
            delay_s = (job.run_at - job.created_at).total_seconds() if job.run_at else 0
            assert (job.max_attempts, job.timeout, delay_s) == wanted
            assert (job.queue, job.payload["queue"]) == ("hub", "default")


async def test_a_uuid_makes_one_job_for_each_app_and_window(hub, app, tmp_path, sql):
    other, same = bare_app(tmp_path / "root/app-2"), {"uuid": "u-1"}
    async with hub() as web:
        answers = await asyncio.gather(*(post(web.url, body(app, same)) for _ in range(20)))
        assert {(one.status, one.json["id"]) for one in answers} == {(202, "u-1")}
        assert await queued(web) == 1
        await post(web.url, body(other, same))
        for _ in range(2):
            await post(web.url, body(app, payload='{"job": "raw"}'))
        assert await queued(web) == 4
        await web.client.cancel((await web.client.jobs()).jobs[-1].id)
        for hours, jobs in [(23, 3), (2, 4)]:
            await sql.execute(
                f"UPDATE towline.hub_jobs SET received_at = received_at - '{hours} h'::interval"
            )
            await post(web.url, body(app, same))
            assert await queued(web) == jobs


async def test_recorded_requests_replay(hub, tmp_path):
    """Those of the real client where they are at hand; otherwise, two of the same make."""
    app = bare_app(tmp_path / "root/app-feature-1234")
    texts = [file.read_text() for file in sorted(RECORDED.glob("*.json"))] or [
        json.dumps(body(app, {"timeout": timeout, "data": 'O:1:{s:3:"\0*\0";東京}'})).replace(
            "/", "\\/"
        )
        for timeout in (None, 0)
    ]
    root, stored = str(app.parent).replace("/", "\\/"), set()
    async with hub() as web:
        for text in texts:
            answer = await post(web.url, text.replace("\\/srv\\/environments", root).encode())
            sent = json.loads(text)
            inner = json.loads(sent["payload"])
            if inner["timeout"] == 0:
                assert answer.status == 422
                continue
            assert (answer.status, answer.json) == (202, {"id": inner["uuid"]})
            stored.add(inner["uuid"])
            job = await newest(web.client)
            assert (job.payload["payload"], job.queue) == (sent["payload"], sent["queue"])
            assert (job.name, job.timeout) == (inner["displayName"], inner["timeout"] or 60)
        assert await queued(web) == len(stored) > 0


async def test_a_database_blip_is_ridden_out_and_a_long_one_is_refused_in_time(
    hub, app, tmp_path, postgres_url, database_url
):
    admin = await asyncpg.connect(postgres_url)
    name = database_url.partition("?")[0].rpartition("/")[2]

    async def allow(connections):
        await admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {connections}")
        if not connections:
            query = (
                "SELECT pg_terminate_backend(pid, 2000) FROM pg_stat_activity WHERE datname = $1"
            )
            await admin.execute(query, name)

    async with hub() as web:
        await allow(False)
        started = time.monotonic()
        refused = await post(web.url, body(app))
        assert refused.status == 503 and 3.9 < time.monotonic() - started < 5
        riding = asyncio.create_task(post(web.url, body(app)))
        await asyncio.sleep(2)
        await allow(True)
        assert (await riding).status == 202 and await queued(web) == 1
    await admin.close()


def test_the_hub_never_unserializes():
    sources = [*ROOT.glob("app/*/laravel*"), *ROOT.glob("app/*/hub*")]
    assert len(sources) > 4 and not any("unserialize(" in file.read_text() for file in sources)
