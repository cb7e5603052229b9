import asyncio
from urllib.parse import urlsplit

import asyncpg
import pytest
from support import becomes, needs, run

from app.client import NewJob, Refused
from app.web import intake


async def test_requests_share_commits_and_each_gets_its_own_id(start_web, sql):
    async with start_web() as web:
        ids = await asyncio.gather(*(web.client.enqueue("echo", n) for n in range(200)))
    rows = await sql.fetch("SELECT id, payload::int, xmin::text FROM towline.jobs")
    assert {job_id: n for job_id, n, _ in rows} == {job_id: n for n, job_id in enumerate(ids)}
    assert len({transaction for *_, transaction in rows}) < 100


async def test_one_key_sent_to_two_webs_at_once_makes_one_job(start_web):
    async with start_web() as one, start_web() as other:
        answers = await asyncio.gather(
            *(
                web.client.submit(NewJob("echo", key=f"k{n % 10}"))
                for n in range(50)
                for web in (one, other)
            )
        )
        assert (await one.client.stats()).jobs["queued"] == 10
    assert len({answer.id for answer in answers}) == 10
    assert sum(not answer.duplicate for answer in answers) == 10


async def test_a_job_that_postgres_refuses_does_not_fail_its_neighbours(start_web, sql):
    async with start_web() as web:
        await sql.execute("ALTER TABLE towline.jobs ADD CHECK (payload <> '13')")
        posts = (web.client.enqueue("echo", n) for n in range(50))
        answers = await asyncio.gather(*posts, return_exceptions=True)
    assert [n for n, answer in enumerate(answers) if not isinstance(answer, int)] == [13]
    assert await sql.fetchval("SELECT count(*) FROM towline.jobs") == 49


HOLD_KEY = """
    INSERT INTO towline.jobs (timeout_s, max_attempts, priority, type, queue, key, payload)
    VALUES (1, 1, 1, 'echo', 'default', 'held', '{}')
"""


async def test_a_key_in_an_open_transaction_stalls_only_its_own_request(both, sql):
    async with both() as client:
        transaction = sql.transaction()
        await transaction.start()
        await sql.execute(HOLD_KEY)
        held = asyncio.create_task(client.submit(NewJob("echo", key="held")))
        await asyncio.sleep(0.1)
        others = [client.enqueue("echo", key=key) for key in (None, "a", "b")]
        repeats = asyncio.gather(*(client.enqueue("echo", key="held") for _ in range(20)))
        await asyncio.gather(*others)
        assert not held.done()
        await transaction.rollback()
        assert set(await repeats) == {(await held).id}


async def test_a_key_that_stays_locked_gets_503(start_web, sql, monkeypatch):
    monkeypatch.setattr(intake, "KEY_PATIENCE_S", 0.1)
    async with start_web() as web, sql.transaction():
        await sql.execute(HOLD_KEY)
        with pytest.raises(Refused, match="503 key_busy"):
            await web.client.enqueue("echo", key="held")


async def test_without_its_database_the_web_says_503_and_then_recovers(
    both, start_web, database_url, postgres_url
):
    name = urlsplit(database_url).path[1:]
    admin = await asyncpg.connect(postgres_url)
    async with both() as client, start_web() as web:
        await admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        await admin.execute(
            "SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_activity WHERE datname = $1", name
        )
        answer = await web.post("/v1/jobs", {"type": "noop"})
        assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
        assert [(await web.get(path)).status for path in ("/healthz", "/readyz")] == [200, 503]
        await asyncio.sleep(1.2)  # Every chore fails at least once.
        await admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        assert (await run(client, "noop", delay=0.1)).status == "done"
    await admin.close()


@needs("pgbouncer")
async def test_everything_works_behind_pgbouncer(both, pgbouncer_url, database_url):
    async with both(database_url=pgbouncer_url, database_listen_url=database_url) as client:
        await client.pause(queue="default")
        ids = await asyncio.gather(*(client.enqueue("echo", n, key=str(n)) for n in range(100)))
        await client.resume(queue="default")
        assert [(await client.wait(job_id)).result for job_id in ids] == list(range(100))
        long = await client.enqueue("sleep", {"seconds": 60})
        await becomes(client, long, "running")
        assert (await client.cancel(long)).status == "cancelled"
        assert (await run(client, "flaky", {"works_on": 2})).status == "done"
        assert (await client.stats()).jobs["done"] == 101
