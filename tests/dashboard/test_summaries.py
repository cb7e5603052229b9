"""Lists and counts must be right however far the chore has got."""

import itertools
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest

from app.queue import jobs, summaries, upkeep
from app.queue.database import open_database
from app.queue.migrate import MIGRATIONS
from app.web.dashboard import charts
from app.web.summarising import Summariser

STATUSES = [None, "queued", "running", "done", "failed", "cancelled"]
FILTERS = [{}, {"type": "rare"}, {"queue": "q1"}, {"type": "t0", "queue": "q2"}, {"group": "g"}]
ADD = """
    WITH new AS (
        INSERT INTO towline.jobs
            (timeout_s, max_attempts, priority, type, queue, group_name, payload)
        SELECT 600, 3, 5, CASE WHEN n % 1499 = 1 THEN 'rare' ELSE 't' || n % 2 END, 'q' || n % 3,
               CASE WHEN n % 97 = 0 THEN 'g' END, '{}'
        FROM generate_series(1, $1) n RETURNING *)
    INSERT INTO towline.ready (job_id, seat, attempts, payload_bytes, priority, type, queue)
    SELECT id, towline.seat(group_name), 0, 2, priority, type, queue FROM new
"""
START = """
    WITH taken AS (DELETE FROM towline.ready WHERE job_id = ANY ($1) RETURNING job_id)
    INSERT INTO towline.running (job_id, token, instance, claim_number, attempt, worker)
    SELECT job_id, (random() * 1e15)::bigint, 1, 1, 1, 'w' FROM taken
"""
END = """
    WITH ended AS (DELETE FROM towline.running WHERE job_id = ANY ($1) RETURNING *)
    INSERT INTO towline.finished (job_id, token, started_at, finished_at, attempts, status, worker)
    SELECT job_id, token, started_at, started_at + $3, 1, $2::text::towline.outcome, 'w' FROM ended
"""


async def finish(sql, ids, status="done", took_s=0):
    await sql.execute(START, ids)
    await sql.execute(END, ids, status, timedelta(seconds=took_s))


async def listed(db, status=None, before_id=2**63 - 1, limit=20, **given):
    given = dict.fromkeys(["type", "queue", "group", "name"]) | given
    found = await jobs.newest(db, status=status, before_id=before_id, limit=limit, **given)
    return [job.id for job in found]


async def agrees_with_the_tables(db, sql, before_id=2**63 - 1):
    query = 'SELECT id, type, queue, group_name AS "group", status FROM towline.job_status'
    rows = await sql.fetch(f"{query} ORDER BY id DESC")
    for status, given in itertools.product(STATUSES, FILTERS):
        wanted = given | ({"status": status} if status else {})
        matches = (r["id"] for r in rows if all(r[name] == it for name, it in wanted.items()))
        expected = list(itertools.islice((one for one in matches if one < before_id), 20))
        assert await listed(db, status, before_id, **given) == expected, wanted
    census = await summaries.census(db)
    assert not census.behind
    counts = {count[:3]: count.jobs for count in census.counts}
    assert counts == Counter((row["type"], row["queue"], row["status"]) for row in rows)


async def tallies(db, step_s=60):
    since = datetime.now(UTC) - timedelta(days=8)
    return await summaries.activity(db, step_s, since, None, None)


async def test_lists_and_counts_hold_at_every_stage_of_the_chore(db, sql):
    chance, newest = random.Random(1), 0
    for turn in range(9):
        await sql.execute(ADD, 1500)
        newest += 1500
        some = chance.sample(range(1, newest + 1), 900)
        await finish(sql, some[:800])
        await finish(sql, some[800:860], "failed")
        await sql.execute(START, some[860:880])
        for job_id in some[880:]:
            await jobs.cancel(db, job_id)
        for job_id in await listed(db, "failed", chance.randint(1, newest), 5):
            await jobs.retry(db, job_id)
        if turn == 6:
            await sql.execute("UPDATE towline.migrations SET applied_at = now() - interval '1 day'")
            await upkeep.prune(db, 0, 1000, 0, 0)
        if turn % 2:
            await summaries.fold_finished(db, chance.choice([3, 1000]), 100)
        if turn % 3:
            await summaries.count_blocks(db, chance.choice([1, 2, 32]))
        await agrees_with_the_tables(db, sql, chance.choice([2**63 - 1, chance.randint(1, newest)]))
    await Summariser(db).summarise()
    assert await sql.fetchval("SELECT sum(jobs) FROM towline.blocks") == newest - 1000
    assert not await sql.fetch("SELECT * FROM towline.changed_blocks")
    await agrees_with_the_tables(db, sql)


async def test_a_job_that_commits_long_after_it_took_its_id_is_found(db, sql, database_url):
    slow = await asyncpg.connect(database_url)
    async with slow.transaction():
        await slow.execute(ADD, 1)
        await sql.execute(ADD, 5000)
        for _ in range(3):
            await Summariser(db).summarise()
    await slow.close()
    for _ in range(2):
        assert (await listed(db, type="rare"))[-1] == 1
        await agrees_with_the_tables(db, sql)
        await Summariser(db).summarise()
    assert await sql.fetchval("SELECT counted_to FROM towline.block_progress") == 5001


@pytest.mark.parametrize("status", STATUSES)
async def test_a_rare_type_is_found_without_reading_the_history(db, sql, status):
    await sql.execute(ADD.replace("% 1499", ""), 30_000)
    await finish(sql, range(2, 20_000))
    await Summariser(db).summarise()
    await sql.execute("ANALYZE")
    read = """SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables
              WHERE relname IN ('jobs', 'finished', 'ready')"""
    async with sql.transaction():
        before = await sql.fetchval(read)
        found = await sql.fetch(jobs._NEWEST_IDS[status], "rare", None, None, 2**62, 50, None)
        assert await sql.fetchval(read) - before < 100
    assert len(found) == (status in (None, "queued"))


async def test_a_burst_is_sampled_and_still_adds_up(db, sql):
    await sql.execute(ADD, 9000)
    await finish(sql, range(1, 8002), took_s=2)
    await finish(sql, range(8002, 8005), "failed", took_s=2)
    assert await summaries.fold_finished(db, 10, 100) == (2, 8004)
    for step_s in summaries.STEPS_S:
        totals = Counter()
        for tally in await tallies(db, step_s):
            totals[tally.measure] += tally.jobs
        assert totals == {"done": 8001, "failed": 3, "wait": 8004, "run": 8004}


async def test_percentiles_are_within_a_tenth(db, sql):
    await sql.execute(ADD, 100)
    for job_id in range(1, 101):
        await finish(sql, [job_id], took_s=job_id / 10)
    await Summariser(db).summarise()
    found = await tallies(db)
    overall = charts.lines([found[0].starts_at], found, "run").overall
    assert overall == (pytest.approx(5, rel=0.1), pytest.approx(9.5, rel=0.1))


@pytest.mark.parametrize("why", ["delay", "retry", None])
async def test_a_wait_leaves_out_a_delay_and_the_time_before_a_retry(db, sql, why):
    await sql.execute(ADD, 1)
    await sql.execute("UPDATE towline.jobs SET created_at = now() - interval '1 hour'")
    if why == "delay":
        await sql.execute("DELETE FROM towline.ready")
        await sql.execute("INSERT INTO towline.scheduled VALUES (1, now(), 0)")
        await upkeep.promote(db, 10)
    elif why == "retry":
        await jobs.cancel(db, 1)
        await Summariser(db).summarise()
        await jobs.retry(db, 1)
    await finish(sql, [1])
    await Summariser(db).summarise()
    (bucket,) = (tally.bucket for tally in await tallies(db) if tally.measure == "wait")
    assert (summaries.bucket_s(bucket) > 3000) == (why is None)


async def test_summaries_go_when_their_jobs_and_their_time_do(db, sql):
    await sql.execute(ADD, 3000)
    await finish(sql, range(1, 3001), "failed")
    await Summariser(db).summarise()
    await sql.execute("UPDATE towline.activity SET starts_at = starts_at - interval '9 days'")
    await upkeep.prune(db, 0, 5000, 0, 0)
    await Summariser(db).summarise()
    for table in ("blocks", "stale_blocks", "newly_finished", "due_times", "activity"):
        assert await sql.fetchval(f"SELECT count(*) FROM towline.{table}") == 0, table


async def test_a_history_from_before_the_summaries_is_listed_and_counted(sql, database_url):
    for file in sorted(MIGRATIONS.glob("000[12]_*.sql")):
        await sql.execute(file.read_text())
    await sql.execute("INSERT INTO towline.migrations VALUES (1), (2)")
    await sql.execute(ADD, 5000)
    await finish(sql, range(1, 4000))
    async with open_database(database_url) as db:
        await agrees_with_the_tables(db, sql)
        await Summariser(db).summarise()
        await agrees_with_the_tables(db, sql)


async def test_the_longest_wait_is_found_behind_other_lanes(db, sql):
    await sql.execute(ADD, 600)
    await sql.execute("UPDATE towline.jobs SET created_at = '2020-01-01' WHERE id = 194")
    (front,) = await summaries.fronts(db, [("t0", "q2"), ("t0", "none")])
    assert front[:3] == ("t0", "q2", 194)
