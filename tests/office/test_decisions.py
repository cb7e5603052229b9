import asyncio
import signal

import asyncpg
import pytest
from support import becomes, outcomes, pids_in, run, until

from app.client import NewJob
from app.errors import StartupError
from app.jobs.registry import load_registry
from app.web.jobs import transaction


@pytest.fixture(autouse=True)
async def ledger(sql):
    await sql.execute("CREATE TABLE ledger (job bigint PRIMARY KEY, attempt integer)")


async def child_of(client, job_id, job_type):
    (child,) = [one for one in (await client.get(job_id)).children if one.type == job_type]
    return await client.wait(child.id, timeout=15)


async def test_a_decision_gets_the_result_the_job_and_its_files(both_in_office, crm, sql, tmp_path):
    async with both_in_office() as client:
        job = await run(client, "invoice.read", {"runs": str(tmp_path / "runs")}, meta={"n": 7})
        decision = await child_of(client, job.id, "invoice.read:on_done")
        assert (decision.status, decision.parent) == ("done", job.id)
        assert decision.created_at == job.finished_at  # One transaction's time.
        assert (await child_of(client, decision.id, "noop")).name == "after"
        assert (await child_of(client, decision.id, "send:crm")).result == {"status": 204}
    assert [one.json for one in crm.received] == [
        {"result": {"paid": True}, "text": "PAID", "meta": {"n": 7}}
    ]
    assert await sql.fetchval("SELECT array_agg(job) FROM ledger") == [job.id]


async def test_a_bug_in_a_decision_leaves_nothing_and_reruns_only_itself(
    both_in_office, crm, sql, tmp_path
):
    runs, bug = tmp_path / "runs", tmp_path / "bug"
    bug.touch()
    async with both_in_office() as client:
        job = await run(client, "invoice.read", {"runs": str(runs), "bug": str(bug)})
        decision = await child_of(client, job.id, "invoice.read:on_done")
        assert (outcomes(decision), decision.error) == (["failed", "failed"], "KeyError")
        assert decision.children == [] and await sql.fetch("TABLE ledger") == []
        bug.unlink()
        await client.retry(decision.id)
        await until(lambda: crm.received)
        assert (await client.get(job.id)).status == "done"
    assert (runs.read_text(), len(crm.received)) == ("ran\n", 1)


async def test_on_failed_runs_once_after_the_last_attempt(both_in_office, crm, tmp_path):
    async with both_in_office() as client:
        job = await run(client, "invoice.read", {"runs": str(tmp_path / "r"), "unreadable": True})
        assert [one.type for one in job.children] == ["invoice.read:on_failed"]
        assert (await until(lambda: crm.received))[0].json == {"sorry": "it is smudged"}


async def test_decisions_follow_any_worker_and_not_a_cancel(start_web, office):
    async with start_web(**office()) as web:
        cancelled = await web.client.cancel(await web.client.enqueue("outside"))
        assert cancelled.children == []
        for route, body, decision in (("result", {"result": 5}, "done"), ("fail", {}, "failed")):
            job_id = await web.client.enqueue("outside")
            await web.post(f"/worker/{(await web.claim(types=['outside']))['id']}/{route}", body)
            seen = await child_of(web.client, job_id, f"outside:on_{decision}")
            assert seen.result == {"saw": body.get("result", "the worker gave no reason")}


async def test_a_decision_that_is_deployed_while_a_job_runs_follows_it(start_web, office, tmp_path):
    (tmp_path / "old.toml").write_text("[jobs.outside]")
    async with start_web(app_jobs=tmp_path / "old.toml") as web:
        job_id = await web.client.enqueue("outside")
        claimed = await web.claim(types=["outside"])
    async with start_web(**office()) as web:
        await web.post(f"/worker/{claimed['id']}/result", {"result": 1})
        assert (await child_of(web.client, job_id, "outside:on_done")).result == {"saw": 1}


async def test_a_web_with_other_job_files_switches_nothing_off(start_web, office, sql):
    toml = '[jobs.noop]\nlimit = 1\n[schedules.daily]\ncron = "@daily"\njob = "noop"'
    async with start_web(**office(toml)) as web, start_web(app_jobs=""):
        job_id = await web.client.enqueue("outside")
        await web.post(f"/worker/{(await web.claim(types=['outside']))['id']}/result", {})
        assert (await child_of(web.client, job_id, "outside:on_done")).status == "done"
        assert len(await web.client.schedules()) == 1
        assert await sql.fetchval("SELECT max_running FROM towline.job_types WHERE name = 'noop'")


async def test_many_large_jobs_that_end_together_are_all_followed(start_web, office):
    async with start_web(**office()) as web:
        await web.client.pause(type="outside:on_done")
        ids = [await web.client.enqueue("outside", "x" * 8_000_000) for _ in range(9)]
        claims = [await web.claim(types=["outside"]) for _ in ids]
        reports = [[one["job_id"], int(one["id"].split("-")[1], 16), "done"] for one in claims]
        await web.post("/worker/reports", {"protocol": 3, "reports": reports})
        assert len((await web.client.jobs(type="outside:on_done")).jobs) == 9


async def test_web_side_types_are_never_handed_out_or_posted_as_decisions(start_web, office):
    async with start_web(**office()) as web:
        for name in ("send:crm", "invoice.read:on_done"):
            assert "is internal" in (await web.post("/v1/jobs", {"type": name})).message
        refused = await web.post("/worker/claim", {"worker": "w", "types": ["web.do"]})
        assert "runs on the web" in refused.message
        busy = {"until": "/nowhere"}
        await web.client.enqueue_many([NewJob("web.do", busy)] * 20)
        ask = {"protocol": 3, "worker": "w", "instance": 1, "number": 0, "queues": None}
        ask |= {"costs": {"web.do": 1}, "budget": 5, "wait": 0}
        assert (await web.post("/worker/claims", ask)).json == [] and await web.claim() is None
        for job in (await web.client.jobs(limit=100)).jobs:
            await web.client.cancel(job.id)
        assert [one.name for one in (await web.client.stats()).workers if "web" in one.name] == []


async def test_handlers_are_bounded_and_leave_the_routes_their_connections(
    start_web, office, sql, tmp_path
):
    began, go = tmp_path / "began", tmp_path / "go"
    payload = {"sql": ["SELECT 1"], "began": str(began), "until": str(go)}
    async with start_web(**office(web_job_concurrency=5)) as web:
        ids = await web.client.enqueue_many([NewJob("web.do", payload)] * 30)
        await pids_in(began, 3)
        assert (await web.client.stats()).jobs["running"] == 5
        assert (await web.client.get(ids[-1])).waiting_for == "a free slot on the web"
        await web.client.enqueue("outside")
        assert await web.claim(types=["outside"])
        held = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction' AND "
        assert await sql.fetchval(held + "datname = current_database()") == 3
        go.touch()
        assert {(await web.client.wait(one, timeout=15)).status for one in ids} == {"done"}


INSERT = "INSERT INTO ledger VALUES (1, 1)"


@pytest.mark.parametrize(
    ("payload", "options", "error"),
    [
        ({"sql": [INSERT], "exit": True}, {}, "SystemExit"),
        ({"sql": [INSERT], "until": "/nowhere"}, {"timeout": 0.2}, "Timeout: still running"),
        ({"sql": [INSERT, "SELECT pg_sleep(20)"]}, {"timeout": 0.3}, "Timeout: still running"),
        ({"group": True, "stubborn": 2}, {"timeout": 0.2}, "Timeout: still running"),
        ({"sql": [INSERT, "SELECT pg_sleep(20)"]}, {}, "ctx.db was open for over"),
        ({"sql": [INSERT, "ROLLBACK", INSERT], "swallow": True}, {}, "leave out COMMIT"),
        ({"sql": [INSERT, INSERT], "swallow": True}, {}, "use ON CONFLICT or a SAVEPOINT"),
        ({"sql": [INSERT], "send": 1, "to": "cmr"}, {}, 'did you mean "crm"'),
        ({"sql": [INSERT], "enqueue": [{"type": "nop"}]}, {}, 'did you mean "noop"'),
        ({"sql": [INSERT], "enqueue": [{"type": "send:crm"}]}, {}, "is internal"),
    ],
)
async def test_a_handler_that_goes_wrong_commits_nothing(
    start_web, office, sql, monkeypatch, payload, options, error
):
    monkeypatch.setattr(transaction, "LONGEST_S", 1)
    async with start_web(**office()) as web:
        job = await run(web.client, "web.do", {"send": "hello", **payload}, **options)
        assert (job.status, job.children) == ("failed", []) and error in job.error
        assert await sql.fetch("TABLE ledger") == []
        assert (await run(web.client, "web.do", {"sql": [INSERT], "result": 1})).result == 1


async def test_session_state_does_not_reach_the_next_handler(start_web, office):
    async with start_web(**office()) as web:
        await run(web.client, "web.do", {"sql": ["SET search_path = nowhere"]})
        as_another = await run(web.client, "web.do", {"sql": ["SET LOCAL ROLE pg_monitor"]})
        assert as_another.status == "done"
        assert (await run(web.client, "web.do", {"sql": [INSERT]})).status == "done"


async def test_no_session_state_passes_from_one_handler_to_the_next(db, sql):
    await sql.execute("CREATE SEQUENCE numbers")
    first = transaction.HandlersTransaction(db)
    user, session, _ = await first.fetchrow("SELECT user, pg_backend_pid(), nextval('numbers')")
    await first.execute("SET SESSION AUTHORIZATION pg_monitor")
    await first.commit()
    await first.close()
    second = transaction.HandlersTransaction(db)
    assert tuple(await second.fetchrow("SELECT user, pg_backend_pid()")) == (user, session)
    with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
        await second.execute("SELECT lastval()")
    await second.close()


async def test_a_query_that_outlasts_its_handler_keeps_no_connection(start_web, office, sql):
    async with start_web(**office()) as web:
        for _ in range(4):  # More than the pool has.
            assert (await run(web.client, "web.do", {"stray": True})).status == "failed"
        assert (await run(web.client, "web.do", {"sql": [INSERT]})).status == "done"
        open_ones = "FROM pg_stat_activity WHERE datname = current_database() AND state = $1"
        await until(
            lambda: sql.fetchval(f"SELECT count(*) = 0 {open_ones}", "idle in transaction"), 5
        )


async def test_a_late_handlers_work_stands_if_nobody_has_run_it_since(
    start_web, office, sql, tmp_path
):
    began, go = tmp_path / "began", tmp_path / "go"
    payload = {"sql": [INSERT], "send": 1, "began": str(began), "until": str(go)}
    async with start_web(**office()) as web:
        job_id = await web.client.enqueue("web.once", payload)
        await pids_in(began)
        await asyncio.sleep(0.5)  # Past its first heartbeat, which would get it back.
        await sql.execute(
            """
            SELECT towline.release(array_agg(job_id), array_agg(token), 'lost', '{silent}', 0)
            FROM towline.running
            """
        )
        go.touch()
        await becomes(web.client, job_id, "done")
        assert (await child_of(web.client, job_id, "send:crm")).status == "done"
        assert await sql.fetchval("SELECT count(*) FROM ledger") == 1


async def test_a_cancel_stops_the_handler_and_undoes_its_work(start_web, office, sql, tmp_path):
    payload = {"sql": [INSERT], "send": 1, "began": str(tmp_path / "b"), "until": "/nowhere"}
    async with start_web(**office(web_job_concurrency=1)) as web:
        job_id = await web.client.enqueue("web.do", payload)
        await pids_in(tmp_path / "b")
        await web.client.cancel(job_id)
        assert (await run(web.client, "web.do", {"sql": [INSERT]})).status == "done"
        assert (await web.client.get(job_id)).children == []


async def test_a_frozen_web_commits_nothing_for_a_job_that_another_has_finished(
    processes, office, sql, crm, tmp_path
):
    began, go, settings = tmp_path / "began", tmp_path / "go", office(lease_seconds=1)
    first = await processes.web(**settings)
    payload = {"send": "once", "began": str(began), "until": str(go)}
    job_id = await first.client.enqueue("web.do", payload)
    await pids_in(began)
    first.process.process.send_signal(signal.SIGSTOP)
    go.touch()
    second = await processes.web(**settings)
    assert outcomes(await second.client.wait(job_id, timeout=20)) == ["lost", "done"]
    first.process.process.send_signal(signal.SIGCONT)
    assert await first.process.exit_code(signal.SIGTERM) == 0
    await child_of(second.client, job_id, "send:crm")
    assert len({one.id for one in crm.received}) == 1


async def test_a_long_handler_keeps_its_job_and_a_stop_hands_it_back(start_web, office, tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    async with start_web(**office(lease_seconds=1)) as web:
        job_id = await web.client.enqueue("web.do", {"began": str(began), "until": str(go)})
        await asyncio.sleep(3)
        assert len(await pids_in(began)) == 1
    go.touch()
    async with start_web(**office()) as web:
        assert outcomes(await web.client.wait(job_id, timeout=5)) == ["interrupted", "done"]


async def test_with_rerun_false_a_lost_run_is_left_to_a_person(processes, office, sql):
    settings = office(lease_seconds=0.5)
    web = await processes.web(**settings)
    await sql.fetchval("SELECT towline.enqueue('web.once', '{\"kill\": true}')")
    assert await web.process.exit_code() == 9
    await sql.execute("UPDATE towline.running SET exclusive_until = now()")
    web = await processes.web(**settings)
    assert "outcome unknown" in (await becomes(web.client, 1, "failed")).error


async def test_a_handler_that_kills_every_web_is_given_up_on(processes, office, db, sql):
    settings = office(lease_seconds=0.5)
    web = await processes.web(**settings)
    await web.client.pause(type="web.do")
    job_id = await web.client.enqueue("web.do", {"kill": True})
    await sql.execute(
        """
        INSERT INTO towline.past_attempts (job_id, token, started_at, finished_at, attempt, outcome,
                                           worker, alone)
        SELECT 1, n, now(), now(), 1, 'lost', 'web', n > 2 FROM generate_series(1, 6) n;
        UPDATE towline.ready SET was_lost = true;
        DELETE FROM towline.pauses
        """
    )
    assert await web.process.exit_code() == 9
    web = await processes.web(**settings)
    assert "worker lost" in (await becomes(web.client, job_id, "failed")).error


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ('@job("a", side="web")\ndef a(ctx, payload): ...', "use async def"),
        ('@job("send:a")\nasync def a(ctx, payload): ...', "name of a delivery"),
        ('@job("a", side="cloud")\nasync def a(ctx, payload): ...', 'side must be "worker"'),
        ('@job("a", side="web", concurrency=1)\nasync def a(c, p): ...', "use limit"),
        ('@on_done("nop")\nasync def a(ctx, result): ...', 'did you mean "noop"'),
        ("@on_done\nasync def a(ctx, result): ...", "needs the name of a job type"),
        ('@on_done("noop")\nasync def a(c, r): ...\n' * 2, "already defined"),
    ],
)
def test_mistakes_in_defining_them_stop_the_start(tmp_path, source, error):
    file = tmp_path / f"{tmp_path.name}.py"
    file.write_text(f"from app.jobs import job, on_done\n{source}")
    with pytest.raises(StartupError, match=error):
        load_registry([file])
