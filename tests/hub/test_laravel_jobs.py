"""Jobs that a real Laravel app dispatches, each run inside that app."""

import asyncio
import contextlib
import hashlib
import itertools
import shutil
import signal

import psutil
import pytest
from hub_support import body, ended, needs_laravel, newest, post
from rig.laravel import LaravelApp, hub_settings
from support import alive, outcomes, until

from app.jobs.laravel_apps import choose_php

pytestmark = needs_laravel


@pytest.fixture
def hub(both, tmp_path):
    """Yields the client, and one app."""

    @contextlib.asynccontextmanager
    async def start(**given):
        (tmp_path / "root").mkdir()
        async with both(**hub_settings(tmp_path / "root") | given) as client:
            yield client, LaravelApp(tmp_path / "root/app-1", client.url)

    return start


async def run(client, app, **properties):
    await app.dispatch(properties)
    return await ended(client, group=app.slug)


def gaps(runs):
    return [later["at"] - earlier["at"] for earlier, later in itertools.pairwise(runs)]


async def test_plain_delayed_encrypted_and_chained_jobs_run_inside_the_app(hub):
    async with hub(queue_worker_queue="hub") as (client, app):
        await app.dispatch(
            {"label": "delayed", "delay": 2},
            {"label": "plain", "queue": "mail"},
            {"label": "encrypted", "encrypted": True, "text": "secret"},
            {"label": "link-1", "then": [{"label": "link-2"}, {"label": "link-3"}]},
        )
        await until(lambda: len(app.journal("ended")) == 6)
        await client.wait_for_env(app.slug, timeout=10)
        jobs = [await client.get(job.id) for job in (await client.jobs()).jobs]
    assert {(job.status, job.queue) for job in jobs} == {("done", "hub")}
    runs = {run["label"]: run for run in app.journal()}
    assert {run["payload"] for run in runs.values()} == {
        hashlib.sha256(job.payload["payload"].encode()).hexdigest() for job in jobs
    }
    plain = runs["plain"]
    assert (plain["folder"], plain["greeting"]) == (str(app.path), "from-app-1")
    assert (plain["queue"], plain["hidden"]) == ("mail", "São Paulo 東京 🚀\u2028")
    assert plain["arguments"] == [
        *(
            "artisan",
            "queue-consumer:run",
            "--payload=eyJ1dWlkIjoi",
            "--queue=mail",
            "--last-attempt",
        )
    ]
    assert runs["encrypted"]["text"] == hashlib.md5(b"secret").hexdigest()
    assert runs["delayed"]["at"] - jobs[-1].created_at.timestamp() >= 2
    assert runs["link-1"]["at"] < runs["link-2"]["at"] < runs["link-3"]["at"]


async def test_a_5_mb_payload_runs_and_is_not_in_ps(hub):
    text = 'ก"/' * 700_000
    async with hub() as (client, app):
        await app.dispatch({"text": text, "steps": ["await go"]})
        (running,) = await until(app.journal)
        child = psutil.Process(running["pid"])
        assert len(" ".join([*child.cmdline(), *child.environ().values()])) < 20_000
        assert not any("payload" in part for part in child.cmdline())
        (app.path / "go").touch()
        job = await ended(client)
    assert job.status == "done" and len(job.payload["payload"].encode()) > 4_000_000
    assert running["text"] == hashlib.md5(text.encode()).hexdigest()


async def test_a_failing_job_keeps_its_backoff_and_can_be_retried_by_hand(hub):
    steps = ["warn on-stderr;throw Invoice 42 could not be rendered"] * 3 + [""]
    async with hub() as (client, app):
        job = await run(client, app, steps=steps, tries="3", backoff=[1, 0])
        assert outcomes(job) == ["failed"] * 3
        assert job.error.startswith("app-1: exit code 1\non-stderr\n")
        assert "Invoice 42 could not be rendered" in job.error and "towline" not in job.error
        runs = app.journal()
        assert ["--last-attempt" in run["arguments"] for run in runs] == [False, False, True]
        assert gaps(runs)[0] > 1 > gaps(runs)[1] and len(app.journal("failed")) == 1
        await client.retry(job.id)
        assert (await ended(client)).status == "done"


async def test_long_output_is_cut_and_the_payload_is_left_out(hub):
    async with hub() as (client, app):
        long = await run(
            client, app, text="HEAD" + "ก" * 50_000 + "TAIL", steps=["print text;exit 3"]
        )
        leaky = await run(client, app, label="b", text="card 4711", steps=["print payload;exit 3"])
        large = await run(
            client, app, label="c", text="4711 " * 40_000, steps=["print payload;exit 3"]
        )
    assert large.error == "app-1: exit code 3\n[payload]\n[... truncated ...]\n[payload]"
    assert len(long.error) <= 4000 and "[... truncated ...]" in long.error
    assert long.error.startswith("app-1: exit code 3\nHEAD") and long.error.endswith("TAIL")
    assert leaky.error == "app-1: exit code 3\n[payload]"


async def test_a_job_that_fails_itself_is_failed_and_not_retried(hub):
    async with hub() as (client, app):
        job = await run(client, app, steps=["fail card declined"], tries=3)
    assert outcomes(job) == ["failed"] and job.error.endswith(
        "fail()\nDomainException: card declined"
    )


@pytest.mark.parametrize(("fail_on_timeout", "tries"), [(False, 2), (True, 1)])
async def test_a_timeout_kills_the_child_and_costs_a_try(hub, fail_on_timeout, tries):
    async with hub() as (client, app):
        job = await run(
            client, app, steps=["sleep 30"], timeout=1, tries=2, failOnTimeout=fail_on_timeout
        )
    assert outcomes(job) == ["failed"] * tries and job.error.startswith(
        "app-1: timed out after 1 s"
    )
    assert not any(alive(run["pid"]) for run in app.journal()) and not app.journal("ended")
    assert [one["error"] for one in app.journal("failed")] == ["App\\Errand has timed out."]


async def test_no_limit_on_tries_and_a_deadline(hub):
    async with hub() as (client, app):
        endless = await run(client, app, label="a", steps=["throw no"] * 5 + [""], tries=0)
        assert (endless.status, endless.attempts) == ("done", 6)

        timed = await run(client, app, label="b", steps=["throw no"], tries=1, lasts=2)
        assert timed.status == "failed" and timed.attempts > 1
        assert 1 <= (timed.finished_at - timed.created_at).total_seconds() < 5
        assert len(app.journal("failed", "b")) == 1

        late = await run(client, app, label="c", lasts=-5)
        assert "retryUntil had passed" in late.error and not app.journal("ran", "c")
        assert len(app.journal("failed", "c")) == 1
        await client.retry(late.id)
        assert (await ended(client)).status == "done"


@pytest.mark.parametrize(
    "setup", ["plain", "cached config", "no Composer", "an odd artisan", "a job at boot"]
)
async def test_a_released_job_runs_again_after_its_delay_and_spends_no_try(hub, setup):
    async with hub() as (client, app):
        artisan = app.path / "artisan"
        if setup == "cached config":
            await app.artisan("config:cache")
            (app.path / ".env").unlink()
        elif setup == "a job at boot":
            (app.path / "job-at-boot").touch()
        elif setup == "no Composer":
            (app.path / "vendor/autoload.php").write_text(
                "<?php require 'Illuminate/autoload.php'; require 'GuzzleHttp/autoload.php';"
                "require 'app/client.php'; require 'app/jobs.php';"
            )
            (app.path / "vendor").rename(app.path / "lib")
            artisan.write_text(artisan.read_text().replace("/vendor/", "/lib/"))
        elif setup == "an odd artisan":  # Its job cannot be watched, so a post counts as a release.
            artisan.write_text(artisan.read_text().replace("require ", "$x = 1; require "))
        job = await run(
            client, app, steps=["release 0", "release 1", "release 0", ""], queue="mail"
        )
    assert (outcomes(job), job.attempts) == (["released"] * 3 + ["done"], 1)
    runs = app.journal(label="errand")
    assert gaps(runs)[1] >= 1 and {run["queue"] for run in runs} == {"mail"}


@pytest.mark.parametrize("cached", [False, True])
async def test_a_resend_that_meets_the_running_job_runs_once(hub, cached):
    async with hub() as (client, app):
        if cached:
            await app.artisan("config:cache")
        await app.dispatch({"steps": ["await go;dispatch nested"]})
        await until(app.journal)
        job = await newest(client)
        resend = body(app.path, payload=job.payload["payload"])
        assert (await post(client.url, resend)).status == 202
        (app.path / "go").touch()
        assert outcomes(await client.wait(job.id, timeout=20)) == ["done"]
        await post(client.url, resend)
        await client.wait_for_env(app.slug, timeout=10)
    assert [run["label"] for run in app.journal()] == ["errand", "nested"]


async def test_a_loop_of_releases_ends_visibly(hub):
    async with hub(queue_worker_max_runs=4) as (client, app):
        job = await run(client, app, steps=["release 0"])
        assert "4 runs (QUEUE_WORKER_MAX_RUNS)" in job.error and len(app.journal()) == 4
        await client.retry(job.id)
        assert (await ended(client)).status == "failed" and len(app.journal()) == 8


@pytest.mark.parametrize("columns", ["200", "20"])
async def test_an_outdated_client_is_told_from_a_job_that_quotes_its_line(
    hub, monkeypatch, columns
):
    monkeypatch.setenv("COLUMNS", columns)
    line = 'The "--queue" option does not exist.'
    async with hub() as (client, app):
        for steps in ([f"throw {line}"], ["print text;exit 1"]):
            quoting = await run(client, app, text=line, steps=steps)
            assert quoting.error.startswith("app-1: exit code 1")
        (app.path / "outdated").touch()
        outdated = await run(client, app)
        client_code = app.path / "app/client.php"
        client_code.write_text(
            client_code.read_text().replace("$queue {--last-attempt}", "{--queue=}")
        )
        other_option = await run(client, app)
    assert outdated.error == (
        f"app-1: the client in {app.path} is outdated; run there: "
        "composer require jeffersongoncalves/laravel-queue-consumer:^1.2"
    )
    assert other_option.error.startswith("app-1: exit code 1")


async def test_the_path_and_the_php_are_checked_again_before_each_run(hub, tmp_path):
    async def run_after(client, app, change):
        await client.hold_env(app.slug)
        await app.dispatch({})
        change()
        await client.resume_env(app.slug)
        return await ended(client)

    def wants(constraint):
        text = f'{{"require": {{"php": "{constraint}"}}}}'
        return lambda: (app.path / "composer.json").write_text(text)

    def escape():
        app.path.symlink_to(app.path.rename(tmp_path / "app-1"))

    async with hub() as (client, app):
        assert (await run_after(client, app, wants("^8.1|^8.2"))).status == "done"
        assert 'asks for PHP "^8.3"' in (await run_after(client, app, wants("^8.3"))).error
        assert (await run_after(client, app, wants("^8.2"))).status == "done"
        assert "outside" in (await run_after(client, app, escape)).error
        assert len(app.journal()) == 2

        app = LaravelApp(tmp_path / "root/app-2", client.url)
        job = await run_after(client, app, lambda: shutil.rmtree(app.path))
    assert (job.status, job.error) == ("cancelled", "app-2: the app no longer exists")


@pytest.mark.parametrize(
    ("constraint", "chosen"),
    [
        *(
            (one, "8.2")
            for one in ("^8.2", "~8.2.0", "8.2.*", "^8.2|^8.3", "^7.4 || ^8.2", "8.2.10")
        ),
        *((one, "8.3") for one in ("^8.3|^8.2", ">=8.1 <=8.3", ">=8.1,<8.3.5")),
        *((one, None) for one in ("^8", ">=8.1", "^8.1 <8.3", "*", "^8.20", "!=8.2", "7.8.2")),
    ],
)
def test_the_php_is_the_first_that_is_named_and_mapped(tmp_path, constraint, chosen):
    (tmp_path / "composer.json").write_text(f'\ufeff{{"require": {{"php": "{constraint}"}}}}')
    with contextlib.nullcontext() if chosen else pytest.raises(LookupError, match="PHP_BINARIES"):
        assert choose_php(str(tmp_path), {"8.2": "8.2", "8.3": "8.3"}) == chosen


@pytest.mark.parametrize("content", [None, "{", "[]", '{"require": {"php": 8}}'])
def test_no_php_is_chosen_without_a_constraint(tmp_path, content):
    if content:
        (tmp_path / "composer.json").write_text(content)
    with pytest.raises(LookupError, match=r"composer\.json"):
        choose_php(str(tmp_path), {"8.2": "php"})


async def test_the_child_keeps_the_shells_environment_less_secrets(processes, tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / ".env").write_text("ONLY_IN_OUR_FILE=ours\nPath=/kept\n")
    settings = hub_settings(tmp_path / "root")
    web = await processes.web(**settings)
    shell = {"greeting": "the hub's", "exported": "1", "kept": "yes", "towline_token": "t"}
    secrets = {"database_url": "postgres://secret", "aws_secret_access_key": "s", "pgpassword": "p"}
    await processes.worker(web.url, **settings, **shell, **secrets)
    app = LaravelApp(tmp_path / "root/app-1", web.url)
    with (app.path / ".env").open("a") as file:
        file.write("export EXPORTED=2\r\nPATH=/theirs\n")
    await run(web.client, app)
    (ran,) = app.journal()
    assert (ran["greeting"], ran["environment"]["EXPORTED"]) == ("from-app-1", "2")
    assert ran["environment"]["PATH"] != "/theirs"
    from_the_app = {"GREETING", "EXPORTED", "QUEUE_CONSUMER_HUB_URL", "QUEUE_CONSUMER_TOKEN"}
    from_php = {"LINES", "COLUMNS", "SHELL_VERBOSITY", "LC_CTYPE"}
    assert ran["environment"].keys() - from_the_app - from_php == {
        "PATH",
        "Path",
        "KEPT",
        "TOWLINE_JOB_ID",
    }


async def test_after_a_workers_death_a_job_goes_on_while_it_has_tries(processes, tmp_path):
    (tmp_path / "root").mkdir()
    settings = hub_settings(tmp_path / "root")
    web = await processes.web(**settings)
    worker = await processes.worker(web.url, **settings)
    app = LaravelApp(tmp_path / "root/app-1", web.url)
    await app.dispatch(*({"label": f"{n}", "steps": ["sleep 60", ""], "tries": n} for n in (1, 2)))
    await until(lambda: len(app.journal()) == 2)
    await worker.exit_code(signal.SIGKILL)
    await processes.worker(web.url, **settings)
    two, one = [await web.client.wait(job.id, timeout=20) for job in (await web.client.jobs()).jobs]
    assert one.error.startswith("outcome unknown")
    assert (outcomes(two), two.attempts) == (["lost", "done"], 2)


async def test_fifty_apps_run_through_one_worker(hub, tmp_path):
    async with hub() as (client, first):
        await run(client, first)
        payload = (await newest(client)).payload["payload"]
        apps = [LaravelApp(tmp_path / f"root/branch-{n}", client.url) for n in range(50)]
        await asyncio.gather(*(post(client.url, body(app.path, payload=payload)) for app in apps))
        for app in apps:
            await client.wait_for_env(app.slug, timeout=60)
            assert [run["greeting"] for run in app.journal()] == [f"from-{app.slug}"]
