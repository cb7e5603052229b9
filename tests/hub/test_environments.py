"""Environments: taking turns, what CI does with them, and apps that are on other machines."""

import asyncio
import shutil

import pytest
from hub_support import bare_app, body, ended, needs_laravel, newest, post
from rig.laravel import LaravelApp, hub_settings
from support import API_TOKEN, TOWLINE, alive, becomes, run, until, working

from app.client import Refused
from app.wire import Environment

pytestmark = needs_laravel


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def env_command(processes):
    async def start(url, *arguments):
        env = {"TOWLINE_URL": url, "TOWLINE_TOKEN": API_TOKEN}
        return await processes.start(TOWLINE, "env", *arguments, env=env)

    return start


async def test_one_branchs_backlog_does_not_starve_another(start_web, root, sql):
    async with start_web(**hub_settings(root)) as web:
        big, small = LaravelApp(root / "big", web.url), LaravelApp(root / "small", web.url)
        await big.dispatch({})
        await sql.execute(
            """
            SELECT towline.hub_accept(n::text::bytea, 'big', $1, 'default', 'a', 1, 60, '{0}', 0,
                                      (SELECT payload FROM towline.jobs WHERE id = 1), 60)
            FROM generate_series(1, 2000) n
            """,
            str(big.path),
        )
        await small.dispatch({})
        async with working(web.url, worker_concurrency=1, **hub_settings(root)):
            await web.client.wait_for_env("small", timeout=20)
            assert len([run for run in big.journal() if run["at"] < small.journal()[0]["at"]]) <= 1
            assert await web.client.drop_env("big") > 1900
        assert (await web.client.stats()).jobs["queued"] == 0


async def test_an_apps_concurrency_holds_across_workers(start_web, root):
    settings = hub_settings(root) | {"queue_worker_per_app_concurrency": 2}
    async with start_web(**settings) as web:
        apps = [LaravelApp(root / name, web.url) for name in "ab"]
        for app in apps:
            jobs = [
                {"label": f"{n}", "steps": ["await go"], "queue": f"q{n % 2}"} for n in range(6)
            ]
            await app.dispatch(*jobs)
        async with working(web.url, **settings), working(web.url, **settings):
            await until(lambda: all(len(app.journal()) >= 2 for app in apps))
            assert (await run(web.client, "noop")).status == "done"
            assert [env.running for env in await web.client.envs()] == [2, 2]
            for app in apps:
                (app.path / "go").touch()
                await web.client.wait_for_env(app.slug, timeout=20)
    for app in apps:
        steps = sorted(
            (one["at"], by)
            for by, event in ((1, "ran"), (-1, "ended"))
            for one in app.journal(event)
        )
        assert max(sum(by for _, by in steps[:n]) for n in range(len(steps))) == 2


async def test_a_deploy_holds_resumes_and_waits(both, root, env_command):
    async with both(**hub_settings(root)) as client:
        app = LaravelApp(root / "app-1", client.url)
        await app.dispatch({"label": "slow", "steps": ["await go"]}, {"steps": ["throw old"]})
        await until(lambda: app.journal("failed"))
        assert (
            await (await env_command(client.url, "hold", "app-1", "--timeout", "0.2")).exit_code()
            == 3
        )
        hold = await env_command(client.url, "hold", "app-1")
        await app.dispatch({"label": "new", "then": [{"label": "next"}]}, {"delay": 999})
        await asyncio.sleep(1)
        assert hold.process.returncode is None
        (app.path / "go").touch()
        assert await hold.exit_code() == 0
        assert await client.envs() == [Environment("app-1", True, 1, 1, 0, 1)]
        listed = await env_command(client.url, "list")
        assert await listed.exit_code() == 0
        assert listed.log.splitlines()[1].split() == ["app-1", "yes", "1", "1", "0", "1"]
        stuck = await env_command(client.url, "wait", "app-1", "--timeout", "0")
        assert await stuck.exit_code() == 3 and "is held" in stuck.log

        for action in ("resume", "wait"):
            assert await (await env_command(client.url, action, "app-1")).exit_code() == 0
        assert app.journal("ended", "next")
        await app.dispatch({"label": "bad", "steps": ["throw new"]})
        failed = await env_command(client.url, "wait", "app-1", "--timeout", "20")
        assert await failed.exit_code() == 1 and "1 of the jobs of app-1 failed" in failed.log
    assert await (await env_command(client.url, "list")).exit_code() == 4


async def test_a_job_claimed_just_before_a_hold_does_not_start(start_web, root):
    async with start_web(**hub_settings(root)) as web:
        await post(web.url, body(bare_app(root / "app-1")))
        ask = {"protocol": 2, "worker": "w", "instance": 1, "number": 0, "queues": None, "wait": 0}
        (job,) = (
            await web.post("/worker/claims", ask | {"costs": {"laravel.job": 1}, "budget": 1})
        ).json
        await web.client.pause(group="app-1")
        start = {"protocol": 2, "attempt": job[:2], "alone": False, "once": True}
        assert (await web.post("/worker/start", start)).json["paused"]


async def test_a_dropped_slug_passes_nothing_on(both, root, env_command):
    async with both(**hub_settings(root)) as client:
        app, other = LaravelApp(root / "app-1", client.url), LaravelApp(root / "app-2", client.url)
        await other.dispatch({"delay": 999})
        await app.dispatch({"label": "bad", "steps": ["throw no"]})
        payload = (await ended(client)).payload["payload"]
        await app.dispatch({"steps": ["sleep 60"]}, {"label": "later", "delay": 999})
        (running,) = await until(lambda: app.journal("ran", "errand"))
        with pytest.raises(Refused, match="timeout"):
            await client.hold_env("app-1", timeout=0)
        await app.dispatch({"label": "due"})
        drop = await env_command(client.url, "drop", "app-1")
        assert await drop.exit_code() == 0 and "cancelled: 3" in drop.log
        assert not alive(running["pid"])
        assert (await newest(client)).error == "app-1: the environment was dropped"
        assert await client.envs() == [Environment("app-2", False, 0, 1, 0, 0)]
        waited = await env_command(client.url, "wait", "app-2", "--json")
        assert await waited.exit_code() == 0 and '"delayed":1' in waited.log

        shutil.rmtree(app.path)
        app = LaravelApp(root / "app-1", client.url)
        await app.dispatch({})
        assert await client.wait_for_env("app-1", timeout=10) == Environment(
            "app-1", False, 0, 0, 0, 0
        )
        await post(client.url, body(app.path, payload=payload))
        await until(lambda: app.journal("ran", "bad"))


@pytest.fixture
def remote(start_web, root):
    """The web's own root is only text. Each host has a folder below it."""
    settings = hub_settings(root) | {"queue_worker_remote": True, "lease_seconds": 1.5}
    for name in "ab":
        (root / name).mkdir()
    return lambda: start_web(**settings)


def host(url, root, name):
    return working(url, worker_name=f"host-{name}", **hub_settings(root / name))


async def test_a_remote_hub_checks_the_text_of_a_path(remote, root):
    async with remote() as web:
        for sent, status in [
            (body(root / "a/not-on-the-web"), 202),
            (body(root / "a/../../x"), 422),
            (body(root.parent / "root-2/x"), 422),
            (body(root / "a/x", slug="y"), 422),
            (body(root / "a/x", path="x"), 422),
        ]:
            assert (await post(web.url, sent)).status == status
        assert (await newest(web.client)).waiting_for == "no online host has its app"


async def test_a_job_goes_only_to_a_host_that_has_its_app(remote, root, monkeypatch):
    monkeypatch.setattr("app.web.hub._TRY_ANOTHER_HOST_S", 0.2)
    async with remote() as web, host(web.url, root, "a"), host(web.url, root, "b"):
        names = ["a/team/app-1", "b/app-2", "a/same", "b/same"]
        apps = [LaravelApp(root / name, web.url) for name in names]
        for app in apps:
            await app.dispatch(*({"label": f"{n}"} for n in range(2)))
        for app in apps:
            await until(lambda app=app: len(app.journal("ended")) == 2, within=30)
        await web.client.wait_for_env("same", timeout=10)
        for summary in (await web.client.jobs()).jobs:
            job = await web.client.get(summary.id)
            wanted = "host-a" if "/root/a/" in job.payload["path"] else "host-b"
            assert [(one.outcome, one.worker) for one in job.history] == [("done", wanted)]


async def test_a_job_is_cancelled_only_when_its_own_host_has_long_lacked_its_app(remote, root, sql):
    async def minutes_pass(minutes):
        ago = f"interval '{minutes} minutes'"
        await sql.execute(
            f"""
            UPDATE towline.hub_jobs SET received_at = received_at - {ago};
            UPDATE towline.hub_apps SET missing_since = missing_since - {ago}
            """
        )
        await asyncio.sleep(1.2)

    def is_missing():
        return sql.fetchval("SELECT bool_or(missing_since IS NOT NULL) FROM towline.hub_apps")

    async with remote() as web, host(web.url, root, "b"):
        app = bare_app(root / "a/app-1")
        async with host(web.url, root, "a"):
            await until(lambda: sql.fetchval("SELECT count(*) FROM towline.hub_apps"))
            shutil.rmtree(app)
            await until(is_missing)
        await asyncio.sleep(1.5)
        await post(web.url, body(app))
        job = await newest(web.client)
        assert job.waiting_for == "no online host has its app (the last was host-a)"
        # A day with its own host off, and with another that lacks it.
        await sql.execute("UPDATE towline.hub_apps SET checked_at = checked_at - interval '1 day'")
        await minutes_pass(24 * 60)
        async with host(web.url, root, "a"):
            await until(
                lambda: sql.fetchval(
                    "SELECT checked_at > now() - '1 s'::interval FROM towline.hub_apps"
                )
            )
            await minutes_pass(4.5)
            assert (await web.client.get(job.id)).status == "queued"
            await minutes_pass(1)
            job = await becomes(web.client, job.id, "cancelled")
    assert job.error == "app-1: the app no longer exists"


async def test_after_a_drop_a_retried_job_counts_and_an_unconfirmed_stop_does_not(
    start_web, root, monkeypatch
):
    monkeypatch.setattr("app.web.env_routes._STOP_WITHIN_S", 0.2)
    ask = {"protocol": 2, "worker": "w", "instance": 1, "number": 0, "queues": None, "wait": 0}
    app = bare_app(root / "app-1")
    async with start_web(**hub_settings(root)) as web:
        for _ in range(2):
            await post(web.url, body(app))
        claim = ask | {"costs": {"laravel.job": 1}, "budget": 1}
        (job,) = (await web.post("/worker/claims", claim)).json
        start = {"protocol": 2, "attempt": job[:2], "alone": False, "once": True}
        await web.post("/worker/start", start)  # Its worker is never heard from again.
        assert await web.client.drop_env("app-1") == 2
        assert await web.client.envs() == []
        await web.client.retry((await newest(web.client)).id)
        assert await web.client.envs() == [Environment("app-1", False, 1, 0, 0, 0)]
        assert (await web.client.hold_env("app-1", timeout=0)).running == 0


async def test_a_reused_slug_is_not_cancelled_for_what_its_old_host_lacks(remote, root, sql):
    app = bare_app(root / "a/app-1")
    async with remote() as web, host(web.url, root, "a"):
        await until(lambda: sql.fetchval("SELECT count(*) FROM towline.hub_apps"))
        await web.client.hold_env("app-1")
        await web.client.drop_env("app-1")
        shutil.rmtree(app)
        await until(lambda: sql.fetchval("SELECT missing_since FROM towline.hub_apps"))
        await post(web.url, body(app))
        await sql.execute(
            """
            UPDATE towline.hub_jobs SET received_at = now() - interval '1 hour';
            UPDATE towline.hub_apps SET missing_since = now() - interval '1 hour'
            """
        )
        await asyncio.sleep(1.2)
        assert (await newest(web.client)).status == "queued"
