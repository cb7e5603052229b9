"""The queue, driven as the web drives it, against a model small enough to check by eye."""

import asyncio
import collections
from dataclasses import dataclass, field

import asyncpg
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec import Raw

from app.jobs.registry import load_registry
from app.protocol import Report
from app.queue import attempts, jobs, losses, pauses, upkeep
from app.queue.attempts import Claim, Turns
from app.queue.database import open_database
from app.queue.enqueue import JobRow, enqueue
from app.web.hints import Hints
from app.web.outcomes import Outcomes

MAX_ATTEMPTS = 2
TYPES = ["a", "b"]
any_of = st.integers(0, 5)  # Counts back from the newest, so that rules meet on the same job.


@dataclass
class Job:
    id: int
    type: str
    priority: int
    status: str = "queued"
    waits_for: str | None = None  # "time", or "stop".
    spent: int = 0
    result: int | None = None
    holder: Attempt | None = None
    may_return: Attempt | None = None
    stopping: Attempt | None = None
    losses: list = field(default_factory=list)


@dataclass(eq=False)
class Attempt:
    job: Job
    token: int
    once: bool = False
    given_up: bool = False

    @property
    def id(self):
        return self.job.id, self.token


class Queue(RuleBasedStateMachine):
    def __init__(self, run, db, seen):
        super().__init__()
        self.run, self.db, self.seen = run, db, seen
        hints = Hints(db)
        for topic in ("ready", "scheduled", "ended", "stop"):
            hints.on(topic, lambda _: None)
        self.outcomes = Outcomes(db, None, load_registry([]), None, hints, lease_s=60)
        self.jobs, self.attempts, self.keys, self.paused = [], [], {}, set()
        tables = "jobs ready scheduled running finished past_attempts stopping pauses tallies"
        run(db.queries.execute(";".join(f"DELETE FROM towline.{one}" for one in tables.split())))

    def pick(self, among, back):
        return among[-1 - back % len(among)]

    @rule(
        type=st.sampled_from(TYPES),
        priority=st.integers(0, 1),
        key=st.sampled_from([None, None, "k"]),
        delay=st.sampled_from([None, None, None, 999]),
    )
    def enqueue(self, type, priority, key, delay):
        row = JobRow(type, "q", priority, MAX_ATTEMPTS, 600, None, key, None, delay, payload="1")
        (job_id,) = self.run(enqueue(self.db, [row])).ids
        if key and (type, key) in self.keys:
            assert job_id == self.keys[type, key]
        else:
            self.keys[type, key] = job_id
            self.jobs.append(Job(job_id, type, priority, waits_for=delay and "time"))

    @precondition(lambda self: self.jobs)
    @rule(most=st.integers(1, 3), once=st.booleans())
    def claim(self, most, once):
        claim = Claim("w", 1, 0, dict.fromkeys(TYPES, 1), None, most, most)
        got = self.run(attempts.claim(self.db, claim, Turns(), 10**6))
        ready = [j for j in self.jobs if j.status == "queued" and not j.waits_for]
        wanted = sorted((j for j in ready if j.type not in self.paused), key=lambda j: j.priority)
        assert [(one.job_id, one.attempt, one.alone) for one in got] == [
            (job.id, job.spent + 1, len(job.losses) >= 2) for job in wanted[:most]
        ]
        for job, one in zip(wanted, got, strict=False):
            job.status, job.holder = "running", Attempt(job, claim.token, once)
            self.attempts.append(job.holder)
            assert self.run(losses.begin(self.db, job.holder.id, alone=False, once=once)).held
            self.seen["alone"] += one.alone

    def give_back(self, attempt):
        job = attempt.job
        if job.may_return is attempt and not job.holder:
            self.seen[f"back from {job.status}"] += 1
            attempt.given_up = job.status == "failed"
            job.spent -= attempt.given_up
            job.losses.pop()
            job.status, job.holder, job.may_return, job.waits_for = "running", attempt, None, None
        return job.holder is attempt

    def cut_short(self, attempt):
        job = attempt.job
        job.status, job.holder, job.may_return = "failed" if attempt.once else "queued", None, None
        job.spent += attempt.once

    @precondition(lambda self: self.attempts)
    @rule(back=any_of, outcome=st.sampled_from(["done", "failed", "returned", "interrupted"]))
    def report(self, back, outcome):
        attempt = self.pick(self.attempts, back)
        job, result = attempt.job, Raw(str(attempt.token))
        superseded = self.run(self.outcomes.record([Report(*attempt.id, outcome, result)]))
        if job.stopping is attempt:
            job.stopping = None
            if job.waits_for == "stop":
                job.waits_for = None
                self.seen["stop confirmed"] += 1
            self.run(upkeep.promote(self.db, 100))
        if not self.give_back(attempt):
            self.seen["stale report"] += 1
            if outcome == "done":
                assert bool(superseded) == (job.result != attempt.token)
            return
        assert not superseded
        if outcome == "interrupted":
            self.cut_short(attempt)
        elif outcome == "returned":  # As if it had never been claimed.
            job.status, job.holder = "queued", None
        else:
            job.status, job.holder, job.may_return = outcome, None, None
            job.spent += 1
            if outcome == "done":
                job.result = attempt.token
            elif job.spent < MAX_ATTEMPTS and not attempt.given_up:
                job.status, job.waits_for = "queued", "time"

    @precondition(lambda self: self.attempts)
    @rule(back=any_of)
    def lose(self, back):
        attempt = self.pick(self.attempts, back)
        self.run(self.outcomes.release([attempt.id], "silent"))
        if attempt.job.holder is attempt:
            self.cut_short(attempt)
            attempt.job.may_return = attempt
            attempt.job.losses.append(attempt)

    @precondition(lambda self: self.attempts)
    @rule(back=any_of)
    def declare(self, back):
        attempt = self.pick(self.attempts, back)
        held = self.run(losses.give_back(self.db, [attempt.id], 1))
        assert bool(held) == self.give_back(attempt)

    @precondition(lambda self: self.jobs)
    @rule(back=any_of, retry=st.booleans())
    def cancel_and_perhaps_retry(self, back, retry):
        job = self.pick(self.jobs, back)
        if job.status in ("queued", "running"):
            if job.holder and job.holder.once:
                job.stopping = job.holder
            job.spent += job.status == "running"
            job.status, job.holder, job.may_return, job.waits_for = "cancelled", None, None, None
        assert self.run(jobs.cancel(self.db, job.id))["status"] == job.status
        if retry:
            assert (self.run(jobs.retry(self.db, job.id)) is None) == (job.status == "done")
            if job.status != "done":
                job.status, job.spent, job.losses, job.may_return = "queued", 0, [], None
                job.waits_for = job.stopping and "stop"

    @precondition(lambda self: any(job.waits_for == "time" for job in self.jobs))
    @rule()
    def time_passes(self):
        due = [job for job in self.jobs if job.waits_for == "time"]
        query = "UPDATE towline.scheduled SET due_at = now() WHERE job_id = ANY ($1)"
        self.run(self.db.queries.execute(query, [job.id for job in due]))
        self.run(upkeep.promote(self.db, 100))
        for job in due:
            job.waits_for = None

    @precondition(lambda self: len(self.jobs) > 3)
    @rule()
    def pause_or_resume(self):
        self.paused ^= {"b"}
        self.run((pauses.pause if self.paused else pauses.resume)(self.db, "type", "b"))

    @invariant()
    def each_job_is_where_the_model_has_it(self):
        query = """
            SELECT id, status, due_at IS NOT NULL, attempts, result::bigint,
                   (SELECT count(*) FROM (
                       SELECT job_id FROM towline.ready UNION ALL SELECT job_id FROM towline.running
                       UNION ALL SELECT job_id FROM towline.scheduled
                       UNION ALL SELECT job_id FROM towline.finished) states WHERE job_id = id)
            FROM towline.job_status ORDER BY id
        """
        assert list(map(tuple, self.run(self.db.functions.fetch(query)))) == [
            (j.id, j.status, bool(j.waits_for), j.spent + (j.status == "running"), j.result, 1)
            for j in self.jobs
        ]

    def teardown(self):
        counts = collections.Counter(self.run(jobs.counts(self.db)))
        assert counts == collections.Counter(job.status for job in self.jobs)


def test_the_queue_does_what_the_model_does(postgres_url):
    async def administer(statement):
        connection = await asyncpg.connect(postgres_url)
        await connection.execute(statement)
        await connection.close()

    seen = collections.Counter()
    with asyncio.Runner() as runner:

        def run(step):
            return runner.get_loop().run_until_complete(step)

        run(administer("CREATE DATABASE state_machine"))
        opened = open_database(postgres_url.replace("/postgres?", "/state_machine?"))
        db = run(opened.__aenter__())
        try:
            budget = settings(max_examples=100, stateful_step_count=60)
            run_state_machine_as_test(lambda: Queue(run, db, seen), settings=budget)
        finally:
            run(opened.__aexit__(None, None, None))
    rare = ["alone", "back from queued", "back from failed", "stale report", "stop confirmed"]
    assert all(seen[case] for case in rare), seen
