import asyncio
import os

import aiohttp.web
import pytest
from commands_support import Shell
from support import relay

from app.commands.saving import safe_name


@pytest.fixture
async def client(both):
    async with both() as client:
        yield client


@pytest.fixture
def towline(client, tmp_path):
    return Shell(tmp_path, client.url)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


async def test_a_result_comes_back_exact_and_alone_on_stdout(towline):
    payload = '{"n":123456789012345678901234567890,"t":"ก\\u001b\\u009b"}'
    ran = await towline("submit", "echo", "--payload", "-", "--wait", stdin=payload.encode())
    assert (ran.code, ran.out) == (0, payload + "\n")
    assert "\r" not in ran.err
    await towline("submit", "noop", "--payload", "0.10000000000000000001")
    assert '"payload":0.10000000000000000001' in (await towline("show", 2, "--json")).out


async def test_options_reach_the_job(towline, client):
    options = "--queue q --group g --name n --key k --priority 0 --delay 60 --job-timeout 7.5"
    first = await towline("submit", "noop", *options.split(), "--meta", "[1]")
    job = await client.get(int(first.out))
    assert (job.queue, job.group, job.name, job.priority) == ("q", "g", "n", 0)
    assert (job.timeout, job.meta, job.status) == (7.5, [1], "queued")
    again = await towline("submit", "noop", "--key", "k", "--json")
    assert again.json == {"id": job.id, "duplicate": True, "status": "queued"}


async def test_exit_codes(towline, client):
    await client.pause(type="facts")
    failing = ["flaky", "--payload", '{"works_on": 9}', "--max-attempts", 1, "--wait"]
    cases = [
        (1, "failed: not on attempt 1", failing),
        (2, "lower case", ["noop", "--payload", "True"]),
        (2, "no.pdf: No such file", ["file.copy", "--file", "no.pdf"]),
        (2, "has no path", ["file.copy", "--file", "source="]),
        (3, 'the type "facts" is paused', ["facts", "--timeout", 0.5]),
        (5, "add --file source=PATH", ["file.copy"]),
        (5, "notify", ["noop", "--notify", "nobody"]),
    ]
    runs = await asyncio.gather(*(towline("submit", *arguments) for _, _, arguments in cases))
    for (code, words, _), ran in zip(cases, runs, strict=True):
        assert (ran.code, ran.out) == (code, "") and words in ran.err, ran.err
    assert (await towline("submit", "noop", TOWLINE_TOKEN="wrong")).code == 4


async def test_a_slip_costs_no_upload(towline, tmp_path, sql):
    (tmp_path / "a").write_text("a")
    ran = await towline("submit", "file.cpy", "--file", "a")
    assert ran.code == 5 and 'did you mean "file.copy"' in ran.err
    assert (await towline("submit", "file.copy", "--file", "a", "--out", "a/b")).code == 2
    assert await sql.fetchval("SELECT count(*) FROM towline.files") == 0


async def test_a_folder_becomes_jobs_and_nothing_is_overwritten(towline, tmp_path, client):
    (tmp_path / "in/sub").mkdir(parents=True)
    names = ["a.txt", "a.pdf", "b c.txt", "\x1b[2J\n.txt", "caf\udce9.txt", ".hidden"]
    for number, name in enumerate(names):
        (tmp_path / "in" / name).write_text(str(number))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/b c.copy.bin").symlink_to(tmp_path / "mine")
    (tmp_path / "mine").write_text("mine")
    ran = await towline("submit", "file.copy", "--file", "in", "--out", "out", "--key", "day-1")
    assert ran.code == 0 and len(ran.out.splitlines()) == 5 and "\x1b" not in ran.out + ran.err
    assert ".hidden, sub" in ran.err and "exists, so this one is b c.copy-2.bin" in ran.err
    saved = contents(tmp_path / "out")
    assert {saved.pop("a.copy.bin"), saved.pop("a.copy-2.bin")} == {"0", "1"}
    assert saved == {
        "b c.copy.bin": "mine",
        "b c.copy-2.bin": "2",
        "_[2J_.copy.bin": "3",
        "caf_.copy.bin": "4",
    }
    (tmp_path / "in/new.txt").write_text("new")
    again = await towline("submit", "file.copy", "--file", "in", "--key", "day-1", "--json")
    assert len(again.lines) == len((await client.jobs()).jobs) == 6


async def test_one_failure_in_a_folder_does_not_lose_the_rest(towline, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("bad", "good"):
        (tmp_path / "in" / name).write_text(name)
    payload = '{"script": "grep good $0 > $1"}'
    ran = await towline("submit", "file.shell", "--file", "in", "--payload", payload, "--out", "o")
    assert ran.code == 1 and "1\tfailed\tin/bad\tProgramFailed: 1" in ran.out.splitlines()
    assert contents(tmp_path / "o") == {"good.copy.bin": "good\n"}
    later = await towline("wait", 1, 2, "--json")
    assert later.code == 1 and {job["status"] for job in later.lines} == {"failed", "done"}


async def test_a_bare_exit_code_comes_with_where_to_look(towline, tmp_path):
    (tmp_path / "bad").write_text("bad")
    payload = '{"script": "exit 3"}'
    ran = await towline("submit", "file.shell", "--file", "bad", "--payload", payload, "--wait")
    assert ran.code == 1 and "ProgramFailed: 3\nWhat it printed is in the worker's log" in ran.err


async def test_an_outputs_name_stays_inside_out(towline, client, tmp_path):
    upload = await client.upload(b"x", "../../.bashrc")
    job_id = await client.enqueue("file.describe", files={"source": upload.id})
    ran = await towline("wait", job_id, "--out", "a/b/c", "--json")
    (saved,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert saved == tmp_path / ran.json["saved"]["copy"] and saved.parent == tmp_path / "a/b/c"


@pytest.mark.parametrize(
    "name", ["..", "/etc/x", "..\\x", "-rf", ". .", "a\0b", "ก" * 999 + ".pdf"]
)
def test_any_name_becomes_one_plain_file(name, tmp_path):
    (tmp_path / (safe := safe_name(name))).touch(exist_ok=False)
    assert os.listdir(tmp_path) == [safe] and safe[0] not in ".-"


async def test_wait_follows_a_chain(towline, tmp_path):
    (tmp_path / "a").write_text("text")
    shout = '{"type": "file.shell", "files": {"source": "copy"}, "payload": {"script": "%s"}}'
    then = ["--then", shout % "tr a-z A-Z < $0 > $1"]
    assert (await towline("submit", "file.copy", "--file", "a", *then, "--out", "o")).code == 0
    assert contents(tmp_path / "o") == {"copy.bin": "TEXT"}
    broken = await towline("submit", "noop", "--then", "poison?", "--wait")
    assert broken.code == 5 and "then[0]" in broken.err


async def test_waiting_rides_out_an_outage(client, tmp_path):
    looks = 0

    async def flaky(path, body, forward):
        nonlocal looks
        if path == "/v1/jobs/1" and (looks := looks + 1) < 3:
            return aiohttp.web.Response(status=503, headers={"Retry-After": "1"})
        return await forward()

    async with relay(client.url, flaky) as url:
        ran = await Shell(tmp_path, url)("submit", "echo", "--payload", "7", "--wait")
    assert (ran.code, ran.out, looks) == (0, "7\n", 3)


async def test_a_terminal_gets_a_bar(towline, tmp_path):
    (tmp_path / "a").write_bytes(bytes(2**20))
    ours, theirs = os.openpty()
    ran = await towline("submit", "file.copy", "--file", "a", "--out", ".", stderr=theirs)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert ran.code == 0 and "% sending a, 1.0 MB" in shown and "saved copy.bin" in shown
