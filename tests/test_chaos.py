"""A short run of ops/chaos, and proof that each of its checks can fail."""

import json
import os
import signal
import subprocess
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from rig.receiver import Received
from storm.checks import check_listing, check_order
from storm.cluster import HERE, Cluster
from storm.faults import KINDS
from storm.journal import Journal, Run
from storm.orders import Order
from storm.sequels import Record, Step, check_sequels
from storm.trial import Plan, run_trial
from support import until

from app.wire import PastAttempt

pytestmark = pytest.mark.timeout(480)  # Past a trial's own limit, so that it cleans up.
OWN = "the attempt's own outcome"


async def test_every_kind_of_fault_loses_nothing(tmp_path):
    findings = await run_trial(Plan(seed=1, jobs=1000, faults=len(KINDS), seconds=20), tmp_path)
    for violation in findings.violations[:10]:
        print(*violation, sep=": ")
    assert not {rule for rule, _ in findings.violations}, f"the logs are in {tmp_path}"
    assert findings.figures["jobs acknowledged"] == 1000
    assert findings.figures["lost attempts"] > 0
    assert findings.figures["tries at sending them"] > findings.figures["messages"] > 100


async def test_a_broken_fence_is_caught(tmp_path):
    # Without the fence, two workers can interrupt each other's attempts for ever: don't wait.
    plan = Plan(1, 200, 3, seconds=12, kinds=["overtake worker"], break_fence=True, settle_s=1)
    findings = await run_trial(plan, tmp_path)
    assert OWN in {violation.rule for violation in findings.violations}


RUN = Run("r1", 1, "chaos.once", 1, "worker1", began_at=15, first_line=1, last_line=5, ended=True)
DONE = PastAttempt(1, "done", "worker1", *(datetime.fromtimestamp(s, UTC) for s in (10, 20)), None)


def job(**changes):
    facts = {"id": 1, "key": "k", "status": "done", "attempts": 1, "history": [DONE], "files": {}}
    facts |= {"result": {"run": "r1", "key": "k"}, "error": None, "worker": "", "finished_at": 20}
    return SimpleNamespace(**facts | changes)


def broken_rules(runs=(RUN,), ended=None, **records):
    records = {"ids": {1}, "seen": ended or job(), "final": ended or job(), **records}
    order = Order("k", "chaos.once", {}, **records)
    return {violation.rule for violation in check_order(order, list(runs))}


def test_each_wrong_record_breaks_its_rule():
    assert broken_rules() == set()
    assert broken_rules(ids={1, 2}) == {"one job for a key"}
    assert broken_rules(final=job(status="queued")) == {"every job ends"}
    assert broken_rules(seen=job(status="failed", error="Timeout")) == {"one outcome"}
    assert broken_rules(seen=job(status="failed", error="outcome unknown")) == set()
    assert broken_rules(ended=job(status="cancelled", history=[]), runs=[]) == {
        "faults fail no job"
    }
    assert broken_rules(source_bytes=1) == {OWN}
    for wrong in ({"worker": "worker2"}, {"attempt": 2}, {"began_at": 9}, {"ended": False}):
        assert broken_rules([replace(RUN, **wrong)]) == {OWN}
    later = replace(RUN, id="r2", first_line=6, last_line=7)
    assert broken_rules([RUN, later]) == {"no rerun", "every run is on record"}
    assert "no overlap" in broken_rules([RUN, replace(later, first_line=4)], retries_sent=1)


def test_a_missing_or_doubled_job_is_caught():
    orders = [Order("k", "chaos.quick", {}, ids={1})]
    assert not list(check_listing(orders, [job()]))
    assert [rule for rule, _ in check_listing(orders, [])] == ["accepted means kept"]
    assert "one job for a key" in dict(check_listing(orders, [job(), job(id=2)]))


async def test_leftovers_are_found(tmp_path):
    cluster = Cluster(tmp_path, "", Journal(tmp_path / "journal"))
    argv = ["sh", HERE / "program.sh", cluster.journal.path, "r1", "1"]
    with subprocess.Popen(argv, start_new_session=True) as program:
        try:
            program.wait()
            assert cluster.processes_left()
        finally:
            os.killpg(program.pid, signal.SIGKILL)
    await until(lambda: not cluster.processes_left())
    (tmp_path / "machine1/workers/7/spool").mkdir(parents=True)
    assert cluster.files_left()


def message(message_id, kind, job_id, result):
    body = {"type": kind, "data": {"id": job_id, "result": result}}
    return Received("/", {"webhook-id": message_id}, json.dumps(body).encode(), taken=True)


def test_the_checks_of_chains_and_deliveries_can_fail():
    orders = [Order("k", "chaos.quick", {}, chain=True, notify=True, final=job(result=0))]
    second, third = {"after": 0}, {"after": {"after": 0}}
    record = Record([Step(2, 1, "done", second), Step(3, 1, "done", third)], Counter([2, 3]), 0)
    good = [message("a", "decided", 2, second), message("b", "decided", 3, third)]
    good += [message("c", "job.done", 3, third)] * 2

    def broken(received=good, **changes):
        return {rule for rule, _ in check_sequels(orders, record._replace(**changes), received)}

    assert broken() == set()
    assert broken(good[1:]) == broken([*good, message("d", "job.done", 3, third)])
    assert broken(good[1:]) == {"each end is told once"}
    assert broken([*good, message("c", "job.done", 3, 1)]) == {"one id, one message"}
    assert broken(ledger=Counter([2, 2, 3])) == {"a decision commits once"}
    assert broken(steps=record.steps * 2) == {"a chain has each step once"}
    assert broken(unfinished=1) == {"every job ends"}
    orders[0].final.result = 1
    assert broken() == {"a step gets the recorded result"}
