"""Each check passes on a sound machine, and fails with the fault really there."""

import json
import os
import shutil
import subprocess

import aiohttp.web
import pytest
from deploy_support import Proxies, command, free_port, towline, write_env
from rig import laravel
from rig.minio import KEYS
from rig.receiver import SECRET, receiving
from support import JOB_FILES, TOWLINE, WORKER_TOKEN, needs, relay

from app import settings
from app.doctor.examination import Examination

TOKENS = {f"{kind}_token": f"{kind}-hunter2-0123456789" for kind in ("api", "admin", "worker")}
SECRETS = ("hunter2", WORKER_TOKEN, KEYS["aws_secret_access_key"], "X-Amz-Signature")
# Without this right, root obeys a file's mode as its owner would.
AS_A_USER = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()


class Findings(list):
    def of(self, check):
        return "\n".join(f"{f.status}: {f.detail} / {f.fix}" for f in self if f.check == check)

    def statuses(self, *checks):
        return {one.status for one in self if one.check in checks}


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """Doctor in this process, in a folder with this .env."""
    monkeypatch.chdir(tmp_path)

    async def run(*, poll_s=0, languages=(), inherited=(), mode=0o600, **given):
        (write_env(tmp_path, **{"state_dir": "state", **given}) / ".env").chmod(mode)
        before = dict(os.environ)
        os.environ.update(inherited)
        try:
            found = Findings([f async for f in Examination(None, None, languages, poll_s).run()])
        finally:
            os.environ.clear()
            os.environ.update(before)
            settings.DOTENV_VALUES.clear()
        assert not any(secret in repr(found) for secret in SECRETS)
        assert all(one.fix for one in found if one.status in ("warning", "failed"))
        return found

    return run


@pytest.fixture
def web(examine, database_url):
    sound = {"app_role": "web", "database_url": database_url, "trusted_proxies": "127.0.0.1"}
    return lambda **given: examine(**{**sound, **TOKENS, **given})


@pytest.fixture
def worker(examine):
    sound = {"app_role": "worker", "worker_token": WORKER_TOKEN}
    return lambda url, **given: examine(**{**sound, "web_api_base": url, **given})


@pytest.fixture
def nowhere():
    return f"http://127.0.0.1:{free_port()}"


async def test_a_sound_web_passes_and_is_left_as_it_was(web, sql, tmp_path):
    found = await web()
    checks = "settings", "jobs", "tokens", "https", "database", "notify", "store"
    assert [found.statuses(check) for check in checks] == [{"ok"}] * len(checks)
    assert not found.of(".env") and "--url" in found.of("web")
    assert await sql.fetchval("SELECT to_regnamespace('towline')") is None
    assert not [path for path in (tmp_path / "state").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("given", "check", "said"),
    [
        ({"port": "eighty"}, "settings", "failed: PORT must be"),
        ({"port": '"80'}, "settings", "failed: .env, line"),
        ({"mode": 0o644}, ".env", "chmod 600"),
        ({"retention_day": 3}, ".env", "did you mean RETENTION_DAYS"),
        ({"inherited": {"API_TOKEN": "another-hunter2-0123456"}}, ".env", "another API_TOKEN"),
        ({"app_jobs": "absent.toml"}, "jobs", "failed: APP_JOBS"),
        ({"api_token": "..."}, "tokens", "warning: API_TOKEN is short"),
        ({"admin_token": ""}, "tokens", "warning: ADMIN_TOKEN is not set"),
        ({"trusted_proxies": ""}, "https", "gets 426"),
        ({"trusted_proxies": "0.0.0.0/0"}, "https", "warning: TRUSTED_PROXIES lets anyone"),
        ({"require_https": False, "host": "0.0.0.0"}, "https", "warning: tokens reach"),
        ({"require_https": False}, "https", "ok: not required"),
        ({"tls_cert": "absent.pem"}, "https", "failed: TLS_CERT"),
        ({"database_url": "embedded"}, "database", "failed: the embedded Postgres is not"),
        ({"storage_dir": ".env/files"}, "store", "failed: STORAGE_DIR"),
        ({"state_dir": ".env"}, "disk", "cannot be written"),
    ],
)
async def test_a_fault_in_the_webs_settings(web, given, check, said):
    assert said in (await web(**given)).of(check)


async def test_faults_of_the_database(web, db, sql, database_url, new_database):
    async def said(url=database_url):
        return (await web(database_url=url)).of("database")

    assert "up to date" in await said()
    assert "cannot connect" in await said(f"postgresql://u:hunter2@127.0.0.1:{free_port()}/x")
    assert "LATIN1" in await said(await new_database("ENCODING 'LATIN1' TEMPLATE template0"))
    name = await sql.fetchval("SELECT current_database()")
    await sql.execute(f"CREATE ROLE {name}_user LOGIN")
    assert "this role cannot" in await said(database_url.replace("postgres@", f"{name}_user@"))
    await sql.execute(f"DROP ROLE {name}_user")

    newest = await sql.fetchval("SELECT max(version) FROM towline.migrations")
    await sql.execute("DELETE FROM towline.migrations WHERE version = $1", newest)
    assert "restart the web" in await said()
    assert await sql.fetchval("SELECT max(version) FROM towline.migrations") < newest
    await sql.execute("INSERT INTO towline.migrations VALUES (9999)")
    assert "upgrade Towline" in await said()
    for change, expected in {
        "SET synchronous_commit = off": "synchronous_commit is off",
        "CONNECTION LIMIT 10": "allows 10 connections",
        "SET default_transaction_read_only = on": "failed: it is read-only",
    }.items():
        await sql.execute(f"ALTER DATABASE {name} {change}")
        assert expected in await said()


@needs("pgbouncer")
async def test_notify_behind_pgbouncer(web, pgbouncer_url, database_url):
    assert "DATABASE_LISTEN_URL" in (await web(database_url=pgbouncer_url)).of("notify")
    mended = await web(database_url=pgbouncer_url, database_listen_url=database_url)
    assert mended.statuses("notify", "database") == {"ok"}


async def test_the_bucket(web, bucket, nowhere):
    async def said(**changes):
        return (await web(**bucket.settings | changes)).of("store")

    assert (await said()).startswith("ok") and not bucket.stored() and not bucket.unfinished()
    assert "AWS_SECRET_ACCESS_KEY" in await said(aws_secret_access_key="hunter2")
    assert "create it" in await said(s3_bucket="absent")
    assert (await said(s3_endpoint_url=nowhere)).startswith("failed")


async def test_a_sound_link_passes_and_leaves_no_trace(worker, start_web, sql):
    async with start_web() as web:
        job_id = await web.client.enqueue("noop")
        found = await worker(web.url, poll_s=0.2, app_jobs=",".join(map(str, JOB_FILES)))
        assert found.statuses("web", "definitions", "uploads", "long poll") == {"ok"}
        assert (await web.client.get(job_id)).history == []
        assert await sql.fetchval("SELECT count(*) FROM towline.workers") == 0


async def test_faults_of_the_link(worker, web, start_web, new_database, nowhere, tmp_path):
    assert "cannot connect" in (await worker(nowhere)).of("web")
    async with start_web(worker_token=TOKENS["worker_token"]) as ours:
        assert "failed" in (await worker(ours.url)).of("token")
        assert (await web(web_api_base=ours.url)).statuses("web") == {"ok"}
    async with start_web(database_url=await new_database()) as other:
        found = await web(web_api_base=other.url, worker_token=WORKER_TOKEN)
        assert "another database" in found.of("web")
        assert "check the path" in (await worker(f"{other.url}/v1")).of("web")
        (tmp_path / "jobs.toml").write_text('[jobs.mine]\nrun = ["true"]\n[jobs.noop]\ntimeout = 1')
        drift = (await worker(other.url)).of("definitions")
        assert "does not know mine" in drift and "has another noop" in drift

        async def from_an_old_web(path, body, forward):
            answer = json.loads((await forward()).body)
            return aiohttp.web.json_response(answer | {"protocols": [0, 0]})

        async with relay(other.url, from_an_old_web) as url:
            assert "upgrade the web" in (await worker(url)).of("web")


async def test_a_bucket_that_workers_cannot_use(worker, start_web, bucket, nowhere):
    for given, status in ({}, "ok"), ({"s3_worker_endpoint_url": nowhere}, "failed"):
        async with start_web(**bucket.settings, **given) as web:
            assert (await worker(web.url)).statuses("bucket") == {status}


@needs("nginx")
async def test_faults_of_a_real_proxy(start_web, processes, tmp_path, nowhere):
    proxies = Proxies(processes, tmp_path)
    folder = write_env(tmp_path / "home", app_role="worker", worker_token=WORKER_TOKEN)

    async def failures(url, trust=True):
        env = {"STATE_DIR": folder, **({"SSL_CERT_FILE": proxies.authority} if trust else {})}
        argv = "doctor", "--json", "--poll-seconds", "2", "--url", url
        done = await towline(*argv, cwd=folder, env=env, expect=1)
        assert done.json["ok"] is False and WORKER_TOKEN not in done.out + done.err
        return {c["check"]: c["fix"] for c in done.json["checks"] if c["status"] == "failed"}

    async with start_web(require_https=True, trusted_proxies="127.0.0.1") as web:
        strict = await proxies.nginx(web.url, {"client_max_body_size 0;": "", "330s": "1s"})
        found = await failures(strict)
        assert found.keys() == {"uploads", "long poll"}
        assert "client_max_body_size" in found["uploads"]
        assert "SSL_CERT_FILE" in (await failures(strict, trust=False))["web"]
        silent = await proxies.nginx(web.url, {"proxy_set_header X-Forwarded-Proto $scheme;": ""})
        assert "X-Forwarded-Proto" in (await failures(silent))["proxy"]
    assert "start the web" in (await failures(strict))["web"]


@needs("tesseract", "pdftotext")
async def test_programs_and_languages(worker, nowhere, tmp_path):
    found = await worker(nowhere, languages=["eng"])
    assert found.statuses("ocr") == {"ok"} and "failed" not in found.of("programs")
    assert "tesseract-ocr-chi-xyz" in (await worker(nowhere, languages=["chi_xyz"])).of("ocr")

    (few := tmp_path / "bin").mkdir()
    for name in "pdfinfo", "pdftotext", "pdfimages", "pdftoppm":
        (few / name).symlink_to(shutil.which(name))
    (tmp_path / "jobs.toml").write_text('[jobs.mine]\nrun = ["absent"]\n[jobs.for_others]')
    found = await worker(nowhere, inherited={"PATH": str(few)})
    assert "warning: tesseract is not on PATH" in found.of("ocr")
    assert "failed: mine: absent is not on PATH" in found.of("programs")
    assert "skipped: media.convert" in found.of("programs")
    assert "for_others" not in found.of("programs")
    found = await worker(nowhere, inherited={"PATH": str(few)}, worker_types="noop,media.convert")
    assert "failed: media.convert" in found.of("programs")


@pytest.mark.skipif(not laravel.IS_INSTALLED, reason="Laravel is not installed")
async def test_each_apps_php_client_and_storage(tmp_path, nowhere):
    root = tmp_path / "apps"
    faults = {
        "sound": "ok",
        "outdated": "its client is outdated",
        "clientless": "it has no client",
        "broken": "it does not boot",
        "newer": 'asks for PHP "^9.9"',
        "locked": "storage/logs cannot be written",
        "stranger": "would refuse its QUEUE_CONSUMER_TOKEN",
    }
    for name in faults:
        laravel.LaravelApp(root / name, nowhere)
    (root / "outdated/outdated").touch()
    client = root / "clientless/app/client.php"
    client.write_text(client.read_text().replace("queue-consumer:run", "other:run"))
    (root / "broken/vendor/autoload.php").write_text("<?php throw new Exception('hunter2');")
    (root / "newer/composer.json").write_text('{"require": {"php": "^9.9"}}')
    (root / "locked/storage/logs").chmod(0o555)
    (root / "stranger/.env").write_text('QUEUE_CONSUMER_TOKEN="hunter2"')
    given = laravel.hub_settings(root)
    given["queue_worker_php_binaries"] += f",5.6={shutil.which('php')},7.4=/absent/php"
    hub = write_env(
        tmp_path / "hub",
        state_dir=".",
        database_url="embedded",
        web_api_base=nowhere,
        **given,
        **TOKENS,
    )

    done = await command(*AS_A_USER, TOWLINE, "doctor", cwd=hub, expect=1)
    assert "hunter2" not in done.out + done.err
    for name, fault in faults.items():
        (line,) = [line for line in done.out.splitlines() if f"{root}/{name}" in line]
        assert fault in line and line.startswith("ok" if name == "sound" else "failed")
    assert "not 5.6" in done.out and "/absent/php does not run" in done.out


@pytest.mark.parametrize(("size", "status"), [("4g", "ok"), ("64m", "warning"), ("4k", "failed")])
async def test_a_small_disk(tmp_path, nowhere, size, status):
    if subprocess.run(["sh", "-c", "unshare -Urm true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, for a small disk of its own")
    write_env(tmp_path, app_role="worker", worker_token="t", web_api_base=nowhere, state_dir="disk")
    script = (
        f'mkdir disk; mount -t tmpfs -o size={size} x disk; echo > disk/x; exec "$0" doctor --json'
    )
    done = await command("unshare", "-Urm", "sh", "-ec", script, TOWLINE, cwd=tmp_path, expect=1)
    assert [one["status"] for one in done.json["checks"] if one["check"] == "disk"] == [status]


async def test_root_is_kept_from_making_files_in_the_services_folder(tmp_path):
    write_env(tmp_path, database_url="embedded", state_dir="state")
    if is_root := os.geteuid() == 0:
        shutil.chown(tmp_path / ".env", "nobody")
    done = await towline("doctor", cwd=tmp_path, expect=1)
    assert ("sudo -u nobody" in done.out) == is_root
    assert (tmp_path / "state").exists() != is_root


async def test_the_secrets_of_destinations_and_hooks(web, tmp_path):
    async with receiving() as receiver:
        (tmp_path / "jobs.toml").write_text(
            f'[destinations.crm]\nurl = "{receiver.url}"\nsecret_env = "CRM_SECRET"\n'
            '[hooks.chat]\nverify = "token"\nsecret_env = "CHAT_SECRET"\nforward = "crm"\n'
        )
        assert (await web(crm_secret=SECRET, chat_secret="hunter2")).statuses("secrets") == {"ok"}
        said = (await web(crm_secret="hunter2!")).of("secrets")
    assert "CRM_SECRET must be whsec_" in said and "CHAT_SECRET, which is not set" in said
    assert receiver.received == []


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ('[schedules.a]\ncron = "0 1 * * *"\njob = "noop"', "ok: "),
        ('[schedules.a]\ncron = "0 25 * * *"\njob = "noop"', "failed: [schedules.a]"),
        ('[schedules.a]\ncron = "0 1 * * *"\njob = "nop"', "failed: [schedules.a]"),
        ('[hooks.a]\nverify = "token"\nsecret_env = "A"\njob = "nop"', "failed: [hooks.a]"),
        ('[hooks.a]\nverify = "token"\nsecret_env = "A"\nforward = "crm"', "failed: [hooks.a]"),
        ('[alerts]\nto = "crm"', "failed: [alerts]"),
    ],
)
async def test_a_section_that_would_stop_the_webs_next_start(web, tmp_path, section, said):
    (tmp_path / "jobs.toml").write_text(section)
    assert (await web()).of("jobs").startswith(said)
