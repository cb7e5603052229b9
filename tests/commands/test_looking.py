import subprocess
import sys

import aiohttp.web
from commands_support import Shell
from support import JOB_FILES, ROOT, relay, run

from app.cli import COMMANDS
from app.client import NewJob

NASTY = "a\x9b2J\u202eb"


def test_help_loads_nothing_slow():
    code = (
        "import sys, app.cli; app.cli.main(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    words = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert words >= set(COMMANDS)
    assert not words & {"aiohttp", "asyncpg", "asyncio", "msgspec", "jinja2"}


async def test_listing_showing_cancelling_and_retrying(start_web, tmp_path):
    async with start_web() as web:
        towline = Shell(tmp_path, web.url)
        await web.client.enqueue_many([NewJob("noop", {"t": "\x1b[2J"}, name=NASTY)] * 1002)
        listed, shown = await towline("jobs", "--limit", 2), await towline("show", 1)
        assert [line.split()[0] for line in listed.out.splitlines()] == ["ID", "1002", "1001"]
        assert "raise --limit" in listed.err and "no online worker runs noop" in shown.out
        for text in (listed.out, shown.out):
            assert "a\\u009b2J\\u202eb" in text and text.replace("\n", "").isprintable()
        assert len((await towline("jobs", "--ids", "--limit", 5000)).out.split()) == 1002
        cancelled = await towline("cancel", 1, 5000, 2)
        assert cancelled.code == 5 and "5000: there is no job" in cancelled.err
        assert (await towline("retry", 1, "--json")).json["status"] == "queued"
        (job,) = (await towline("jobs", "--status", "cancelled", "--json")).json
        assert (job["id"], job["name"]) == (2, NASTY)
        status = await towline("status")
        assert status.code == 1 and "1,001 queued" in status.out and "no worker" in status.out


async def test_the_whole_and_its_pauses(both, tmp_path):
    async with both(worker_name="office-pc") as client:
        towline = Shell(tmp_path, client.url)
        assert (await towline("pause")).code == 2
        assert (await towline("pause", "--queue", "mail")).out == 'paused: the queue "mail"\n'
        status = await towline("status", "--json")
        assert status.code == 0 and status.json["paused"] == [{"queue": "mail"}]
        assert (await towline("resume", "--queue", "mail", "--json")).json == []
        assert "office-pc  online" in (await towline("workers")).out


async def test_logs(both, tmp_path):
    script = r"printf '\033[31mred\033[0m\033]0;t\007\r50%%\r\n'; sleep 1; echo end; exit 3"
    async with both(ROOT / "tests/job_files/output_jobs.toml") as client:
        towline = Shell(tmp_path, client.url)
        followed = await towline("logs", "-f", await client.enqueue("loud", {"script": script}))
        assert (followed.code, followed.out) == (1, "red\\u001b]0;t\\u0007\n50%\nend\n")
        again = await towline("logs", 1, "--json")
        assert again.code == 0 and again.lines[-1]["text"] == "end\n"
        quiet = await towline("logs", (await run(client, "quiet", {"script": "echo a"})).id)
        assert quiet.code == 5 and "report_output = true" in quiet.err


async def test_notify_replay_and_schedules(both, tmp_path, monkeypatch):
    ids = []

    async def receive(path, body, forward):
        ids.append(forward.request.headers["webhook-id"])
        return aiohttp.web.Response()

    monkeypatch.setenv("CRM_SECRET", "whsec_" + "a" * 32)
    async with relay("", receive) as url:
        (jobs := tmp_path / "web.toml").write_text(
            f'[destinations.crm]\nurl = "{url}"\nsecret_env = "CRM_SECRET"\n'
            '[schedules.leap]\ncron = "0 0 29 2 *"\njob = "noop"\n'
        )
        async with both(*JOB_FILES, jobs) as client:
            towline = Shell(tmp_path, client.url)
            job = (await towline("submit", "noop", "--notify", "crm", "--wait", "--json")).json
            delivery = (await client.wait(job["children"][0]["id"])).id
            assert f"{delivery} (send:crm, done)" in (await towline("show", job["id"])).out
            assert (await towline("replay", delivery)).code == 0
            await client.wait(delivery)
            assert "-02-29 " in (await towline("schedules", TZ="UTC")).out
    assert len(ids) == 2 and len(set(ids)) == 1


async def test_migrate(tmp_path, database_url, sql):
    ran = await Shell(tmp_path)("migrate", "--json", DATABASE_URL=database_url)
    assert ran.json["version"] == await sql.fetchval("SELECT max(version) FROM towline.migrations")
    assert "applied migration 0001" in ran.err
    assert (await Shell(tmp_path)("migrate")).code == 4
