import asyncio
import os
import sys
import tracemalloc

import psutil
import pytest
from support import alive, pids_in, run, until

from app.jobs import process

pytestmark = pytest.mark.both_loops


def shell(client, script, job_type="shell", **options):
    return run(client, job_type, {"script": script}, **options)


async def test_stdin_and_stdout_of_any_size(both):
    async with both() as client:
        for text in ("", "héllo {payload.text}", "a\0" * 500_000):
            job = await run(client, "text.upper", {"text": text})
            assert job.result == {"stdout": text.encode().upper().decode()}


async def test_a_value_stays_one_argument_and_is_never_run(both):
    name = "a b; $(id) `id` '\" {payload.size} \\1 ไทย"
    async with both() as client:
        job = await run(client, "resize", {"size": "10x20", "page": {"name": name}})
    assert job.result == {"stdout": f"[10x20][--to={name}][{{not a placeholder}}]"}


async def test_the_worker_checks_params_again(both, sql):
    async with both() as client:
        await client.pause(type="resize")
        job_id = await client.enqueue("resize", {"size": "1x1", "page": {"name": ""}})
        await sql.execute("UPDATE towline.jobs SET payload = replace(payload, '1x1', '--help')")
        await client.resume(type="resize")
        job = await client.wait(job_id)
    assert (job.status, job.attempts) == ("failed", 1)
    assert job.error == r"payload.size must match the pattern \d+x\d+ as a whole"


async def test_output_stays_on_the_worker_by_default(both, caplog):
    async with both() as client:
        job = await shell(client, "echo patient; echo 4711 >&2; exit 3")
        killed = await shell(client, "kill -9 $$")
    assert (job.status, job.error, job.history[0].error) == ("failed", *["ProgramFailed: 3"] * 2)
    assert "4711\npatient" in caplog.text
    assert killed.error.startswith("ProgramFailed: -9 (Killed")


async def test_report_output_sends_head_and_tail_and_a_fatal_code_ends_the_retries(both):
    async with both() as client:
        job = await shell(client, "echo first >&2; seq 3000000; exit 9", "shell.loud")
        retried = await shell(client, "exit 1", "shell.loud")
    assert job.error.startswith("ProgramFailed: 9\nfirst\n1\n2\n")
    assert job.error.endswith("\n3000000")
    assert (len(job.error), job.attempts, retried.attempts) == (3999, 1, 3)


async def test_output_that_is_not_text_still_ends_the_job(both):
    odd = r"printf 'a\000b\377\355\240\200'"
    async with both() as client:
        done = await shell(client, odd)
        failed = await shell(client, f"{odd}; exit 9", "shell.loud")
    assert done.result == {"stdout": "a\0b" + "\ufffd" * 4}
    assert failed.error == "ProgramFailed: 9\na\ufffdb" + "\ufffd" * 4


async def test_output_over_the_limit_is_a_failure_never_a_part(both):
    async with both() as client:
        for script, problem in [
            (
                "head -c 200000000 /dev/zero",
                "printed 200,000,000 bytes, over the limit of 8,388,608",
            ),
            ("head -c 2000000 /dev/zero", "result is 12,000,013 bytes"),  # Once it is escaped.
        ]:
            job = await shell(client, script, max_attempts=3)
            assert (job.status, job.result, job.attempts) == ("failed", None, 1)
            assert problem in job.error


async def test_a_child_sees_no_setting_no_token_and_no_descriptor_of_ours(both, monkeypatch):
    for name in ("WORKER_TOKEN", "DATABASE_URL", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "secret")
    with open(__file__) as inherited:
        os.set_inheritable(inherited.fileno(), True)
        async with both() as client:
            job = await shell(client, "env > /dev/stdout")
            leaked = await shell(client, f"test -f /dev/fd/{inherited.fileno()}")
    seen = dict(line.split("=", 1) for line in job.result["stdout"].splitlines())
    assert (seen["TOWLINE_JOB_ID"], seen["PATH"]) == (str(job.id), os.environ["PATH"])
    assert "secret" not in seen.values()
    assert leaked.error == "ProgramFailed: 1"


async def test_cwd_env_nice_and_memory(both, tmp_path):
    (tmp_path / "sub").mkdir()
    script = tmp_path / "sub/show.py"
    script.write_text(
        f"#!{sys.executable}\nimport json, os, resource\n"
        "print(json.dumps([os.getcwd(), os.environ['A'], os.nice(0),"
        " resource.getrlimit(resource.RLIMIT_DATA)[0]]))"
    )
    script.chmod(0o755)
    (tmp_path / "jobs.toml").write_text(
        '[jobs.show]\nrun = ["./show.py"]\ncwd = "sub"\nenv = { A = "b" }\nnice = 3\n'
        'memory = "200M"\nresult = "json"\n'
        '[jobs.prose]\nrun = ["echo", "secret"]\nresult = "json"\nmax_attempts = 1'
    )
    async with both(tmp_path / "jobs.toml") as client:
        shown, prose = await run(client, "show"), await run(client, "prose")
    assert shown.result == [str(script.parent), "b", min(os.nice(0) + 3, 19), 200 * 2**20]
    assert prose.error == 'the program did not print valid JSON, as result = "json" requires'


async def test_a_timeout_stops_the_program_politely_and_spends_an_attempt(both, tmp_path):
    script = f"trap 'echo $$ >> {tmp_path}/pids; exit 0' TERM; sleep 60 & wait"
    async with both() as client:
        job = await shell(client, script, "shell.loud", timeout=0.5, max_attempts=2)
    assert (job.status, job.attempts) == ("failed", 2)
    assert job.error == "Timeout: still running after 0.5 s"
    assert not any(map(alive, await pids_in(tmp_path / "pids", 2)))


async def test_a_sleeper_left_behind_delays_nothing_and_is_gone(both):
    async with both() as client:
        job = await shell(client, "sleep 600 & echo $!")
        assert job.status == "done"
        await until(lambda: not alive(int(job.result["stdout"])))


async def test_cancel_stops_a_grandchild_that_ignores_sigterm_and_floods(
    both, tmp_path, monkeypatch
):
    monkeypatch.setattr(process, "TERM_GRACE_S", 0.5)
    note = f"echo $! >> {tmp_path}/pids"
    script = f"trap '' TERM; yes & {note}; yes >&2 & {note}; echo $$ >> {tmp_path}/pids; wait"
    # With this lease, a cancel that waited for the next heartbeat would come too late.
    async with both(worker_concurrency=1, lease_seconds=600) as client:
        tracemalloc.start()
        job_id = await client.enqueue("shell", {"script": script})
        pids = await pids_in(tmp_path / "pids", 3)
        await asyncio.sleep(0.5)
        await client.cancel(job_id)
        assert (await client.wait(await client.enqueue("noop"), timeout=10)).status == "done"
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        await until(lambda: not any(map(alive, pids)))
        assert (await client.get(job_id)).status == "cancelled"
    assert peak < 30 * 2**20


async def test_programs_leave_no_descriptor_open_however_they_end(both):
    async with both() as client:

        async def each_way():
            for script in ("true", "exit 1", "sleep 0.02"):
                await shell(client, script)
            await shell(client, "sleep 60", timeout=0.0001)  # Cancelled while it starts.
            await run(client, "text.upper", {"text": "x" * 200_000}, timeout=0.0001, max_attempts=1)

        def pipes():
            return psutil.Process().num_fds() - len(psutil.Process().net_connections("all"))

        await each_way()
        before = pipes()
        for _ in range(3):
            await each_way()
        assert pipes() == before
        assert "sleep" not in [child.name() for child in psutil.Process().children(recursive=True)]


async def test_a_script_saved_with_windows_line_endings_says_so(both, tmp_path):
    (tmp_path / "script").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    (tmp_path / "script").chmod(0o755)
    (tmp_path / "jobs.toml").write_text('[jobs.a]\nrun = ["./script"]\nmax_attempts = 1')
    async with both(tmp_path / "jobs.toml") as client:
        error = (await run(client, "a")).error
    assert error.startswith("script could not start")
    assert "Unix line endings" in error
