import asyncio

import pytest
from support import alive, pids_in, run, until

from app.client import NewJob
from app.testing import both_roles

both_kinds = pytest.mark.parametrize("kind", ["", ".def"], ids=["async", "def"])


@pytest.mark.both_loops
async def test_both_roles_needs_nothing_but_a_job_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1:1/production")
    (tmp_path / "mine.py").write_text(
        'from app.jobs import job\n@job("double")\ndef double(ctx, n): return 2 * n'
    )
    async with both_roles(tmp_path / "mine.py") as client:
        assert (await run(client, "double", 21)).result == 42


async def test_both_roles_passes_on_the_tests_own_error_and_names_a_wrong_setting(both):
    with pytest.raises(ZeroDivisionError):
        async with both():
            raise ZeroDivisionError
    with pytest.raises(TypeError, match='did you mean "worker_concurrency"'):
        async with both(concurrency=1):
            pass


async def test_the_context_describes_the_job(both):
    async with both() as client:
        job = await run(client, "facts", queue="q", group="g")
    assert job.result == [job.id, "facts", 1, "q", "g"]


@both_kinds
async def test_every_way_to_misbehave_ends_the_job_and_spares_its_batch(both, caplog, kind):
    expected = {  # The start of the error, and the attempts spent.
        "raise": ("ValueError", 2),
        "fatal": ("the file is encrypted", 1),
        "odd error": ("nul \ufffd surrogate ? xxx", 2),
        "exit": ("SystemExit", 2),
        "cancel": ("CancelledError", 2),
        "interrupt": ("KeyboardInterrupt", 2),
        "object": ("the result cannot be sent as JSON", 1),
        "surrogate": ("the result cannot be sent as JSON: text that is not valid Unicode", 1),
        "huge": ("TooLarge: the result is 100,000,002 bytes", 1),
        "deep": ("TooDeep: the result is nested more than 64", 1),
    }
    async with both() as client:
        ids = await client.enqueue_many(
            NewJob(f"misbehave{kind}", how) for how in [*expected, "nul"]
        )
        *failed, neighbour = [await client.wait(job_id, timeout=30) for job_id in ids]
    for job in failed:
        error, attempts = expected[job.payload]
        assert (job.status, job.error[: len(error)], job.attempts) == ("failed", error, attempts)
        assert len(job.error) <= 4000
    assert (neighbour.status, neighbour.result) == ("done", "a\0b")
    assert failed[0].error == "ValueError"
    assert "patient 4711" in caplog.text


@both_kinds
async def test_running_a_program_from_a_handler(both, kind):
    script = "cat; printf err >&2; exit 4"
    async with both() as client:
        unchecked = await run(client, f"program{kind}", {"script": script, "check": False})
        checked = await run(client, f"program{kind}", {"script": script, "check": True})
    assert unchecked.result == [4, "in", "err"]
    assert checked.error == "ProgramFailed: 4"


async def test_a_handler_that_swallows_its_timeout_has_still_timed_out(both):
    async with both(worker_concurrency=1) as client:
        ids = await client.enqueue_many(
            [NewJob("stubborn", timeout=0.1), NewJob("sleep", {"seconds": 0.2})]
        )
        stubborn, following = [await client.wait(job_id) for job_id in ids]
    assert (stubborn.status, stubborn.result, stubborn.error[:7]) == ("failed", None, "Timeout")
    assert (following.status, following.attempts) == ("done", 1)


async def test_each_job_in_a_slot_has_its_own_timeout(both):
    async with both(worker_concurrency=1) as client:
        await run(client, "sleep", {"seconds": 0})  # Now they are claimed ahead, into one slot.
        cases = [(0, 0.05), (0.1, 60), (60, 0.1)]
        ids = await client.enqueue_many(
            NewJob("sleep", {"seconds": seconds}, timeout=timeout, max_attempts=1)
            for seconds, timeout in cases
        )
        statuses = [(await client.wait(job_id, timeout=10)).status for job_id in ids]
    assert statuses == ["done", "done", "failed"]


async def test_a_def_handlers_process_is_reused_and_sees_only_what_it_is_given(both, monkeypatch):
    for name in ("WORKER_TOKEN", "SOME_SECRET", "LET_THROUGH"):
        monkeypatch.setenv(name, "x")
    async with both() as client:
        first, second = await run(client, "blocking"), await run(client, "blocking")
    assert first.result["pid"] == second.result["pid"]
    assert not alive(first.result["pid"])
    seen = second.result["environment"]
    assert {"WORKER_TOKEN", "SOME_SECRET", "LET_THROUGH"} & seen.keys() == {"LET_THROUGH"}
    assert int(seen["TOWLINE_JOB_ID"]) == second.result["job_id"] == second.id


@pytest.mark.both_loops
async def test_a_timeout_really_stops_a_def_handler(both, tmp_path):
    async with both() as client:
        await run(client, "blocking")
        job = await run(
            client, "blocking", {"spin": 60, "pid_file": f"{tmp_path}/pid"}, timeout=0.5
        )
        assert job.error == "Timeout: still running after 0.5 s"
        assert not alive(*await pids_in(tmp_path / "pid"))
        assert (await run(client, "blocking")).status == "done"


async def test_a_def_handler_that_crashes_fails_only_its_job(both):
    async with both() as client:
        assert (await run(client, "blocking", {"crash": True})).error == "HandlerCrashed: 7"
        idle = (await run(client, "blocking")).result["pid"]
        await run(client, "shell", {"script": f"kill -9 {idle}"})
        await until(lambda: not alive(idle))
        await asyncio.sleep(0.1)
        assert (await run(client, "blocking")).status == "done"


async def test_a_busy_def_handler_does_not_starve_the_heartbeats(both):
    async with both(lease_seconds=1) as client:
        job = await run(client, "blocking", {"spin": 2.5})
    assert [attempt.outcome for attempt in job.history] == ["done"]


async def test_context_variables_do_not_pass_from_one_job_to_the_next(both):
    async with both(worker_concurrency=1) as client:
        ids = await client.enqueue_many(NewJob("tenant", n) for n in range(20))
        results = [(await client.wait(job_id)).result for job_id in ids]
    assert results == [[None, n] for n in range(20)]


@pytest.mark.parametrize("how", ["gather", "task group"])
async def test_when_one_of_two_programs_fails_the_other_ends_with_the_job(
    both, tmp_path, caplog, how
):
    scripts = [
        f"echo $$ > {tmp_path}/pid; sleep 600",
        f"until [ -s {tmp_path}/pid ]; do sleep 0.01; done; echo the reason; exit 2",
    ]
    async with both() as client:
        job = await run(client, "together", {"scripts": scripts, "how": how})
        assert not alive(*await pids_in(tmp_path / "pid"))
    assert job.error == "ProgramFailed: 2"
    assert "the reason" in caplog.text


async def test_a_job_file_is_an_ordinary_module(both, tmp_path, monkeypatch, capfd):
    (tmp_path / "ordinary_jobs.py").write_text(
        "import logging, multiprocessing\nfrom app.jobs import job\n"
        "def double(n): return 2 * n\n"
        '@job("here")\nasync def here(ctx, n): return double(n)\n'
        '@job("pool")\ndef pool(ctx, numbers):\n'
        '    logging.getLogger(__name__).info("a line for the log")\n'
        '    with multiprocessing.get_context("spawn").Pool(1) as workers:\n'
        "        return workers.map(double, numbers)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("ordinary_jobs.double", lambda n: "patched")
    async with both(tmp_path / "ordinary_jobs.py") as client:
        assert (await run(client, "here", 1)).result == "patched"
        assert (await run(client, "pool", [1, 2])).result == [2, 4]
    assert "INFO a line for the log" in capfd.readouterr().err


async def test_gathered_programs_each_get_their_moment_to_clean_up(both, tmp_path):
    scripts = [f"trap 'sleep 0.3; touch {tmp_path}/clean' TERM; sleep 60 & wait", "exec sleep 60"]
    async with both() as client:
        job = await run(client, "together", {"scripts": scripts, "how": "gather"}, timeout=1)
    assert job.error.startswith("Timeout")
    assert (tmp_path / "clean").exists()
