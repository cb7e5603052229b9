"""How long each dashboard page, and each list of jobs, takes with a long history and a backlog."""

import asyncio
import secrets
import statistics
import time

import aiohttp
import asyncpg
from scale import FILL_AT_ONCE, Sizes
from stack import Stack, new_stack
from workloads import Figures, expect

from app.limits import MIB

LOOKS = 7
# Over 13 days: eight common types, three queues, a rare type throughout, and one that came once.
# One job in six waits, so that no stretch of ids has only one status.
_FILL = """
    WITH new AS (
        INSERT INTO towline.jobs
            (created_at, timeout_s, max_attempts, priority, type, queue, group_name, name, payload)
        SELECT now() - ($3 - n) * interval '13 days' / $3, 600, 3, 5,
               CASE WHEN n = 1 THEN 'once' WHEN n % 6 = 0 THEN 'absent' WHEN n % 20011 = 0
                    THEN 'rare' ELSE 'common' || floor(random() * 8) END,
               CASE WHEN n = 2 THEN 'once' ELSE 'queue' || floor(random() * 3) END,
               CASE WHEN n % 5 = 0 THEN 'group' || floor(random() * 100) END,
               CASE WHEN n = 3 THEN 'once' END, '{"to": "someone@example.com", "template": 7}'
        FROM generate_series($1::integer, $2) n RETURNING *
    ), waiting AS (
        INSERT INTO towline.ready (job_id, seat, attempts, payload_bytes, priority, type, queue)
        SELECT id, towline.seat(group_name), 0, octet_length(payload), priority, type, queue
        FROM new WHERE type = 'absent'
    )
    INSERT INTO towline.finished (job_id, token, started_at, finished_at, attempts, status, worker)
    SELECT id, id, started_at, started_at + 10 * random() ^ 4 * interval '1 second', 1,
           CASE WHEN id = 4 THEN 'cancelled' WHEN type = 'common0' AND random() < 0.1 THEN 'failed'
                ELSE 'done' END::towline.outcome, 'gone'
    FROM (SELECT *, created_at + 5 * random() ^ 4 * interval '1 second' AS started_at FROM new) j
    WHERE type <> 'absent'
"""
_WIDE = """
    UPDATE towline.jobs SET payload = (
        SELECT to_json(string_agg(md5(n::text), ''))::text FROM generate_series(1, $1 / 32 - 1) n)
    WHERE id = 5
"""
_BEHIND = """
    SELECT EXISTS (SELECT FROM towline.changed_blocks)
        OR (SELECT max(id) FROM towline.jobs) > (SELECT counted_to FROM towline.block_progress)
"""
PAGES = [
    "/",
    "/?period=day",
    "/?period=week",
    "/queues",
    "/workers",
    "/environments",
    "/schedules",
    "/deliveries",
    "/jobs/5",
]
# With how many jobs each finds, where that does not depend on the size.
LISTS = {
    "": 50,
    "status=queued": 50,
    "status=running": 0,
    "status=done": 50,
    "status=failed": None,
    "status=cancelled": 1,
    "type=rare": None,
    "type=once": 1,
    "queue=once": 1,
    "name=once": 1,
    "name=once&status=queued": 0,
    "type=absent&status=done": 0,
    "type=common1&status=failed": 0,
    "type=common1&status=queued": 0,
    "group=group7": None,
    "group=group7&status=failed": None,
}


async def fill(db: asyncpg.Connection, jobs: int) -> float:
    """Returns the seconds that the chore still needed after the fill."""
    for first in range(1, jobs + 1, FILL_AT_ONCE):
        await db.execute(_FILL, first, min(first + FILL_AT_ONCE - 1, jobs), jobs)
    await db.execute(_WIDE, 8 * MIB)
    started = time.monotonic()
    async with asyncio.timeout(900):
        while await db.fetchval(_BEHIND):
            await asyncio.sleep(0.5)
    caught_up_s = time.monotonic() - started
    await db.execute("VACUUM ANALYZE")
    return caught_up_s


async def pages(dsn: str, sizes: Sizes) -> Figures:
    token = secrets.token_hex(16)
    async with new_stack(dsn, ADMIN_TOKEN=token) as stack:
        figures: Figures = {"chore caught up after, s": await fill(stack.db, sizes.of(6_000_000))}
        counts = (await stack.client.stats()).jobs
        figures["jobs waiting"] = counts["queued"]
        figures["jobs finished"] = sum(counts.values()) - counts["queued"]
        return figures | await _time_pages(stack, token)


async def _time_pages(stack: Stack, token: str) -> Figures:
    figures: Figures = {}
    async with aiohttp.ClientSession(
        stack.client.url,
        headers={"Authorization": f"Bearer {stack.client.token}"},
        cookie_jar=aiohttp.CookieJar(unsafe=True),  # Cookies from an address, not a name.
        raise_for_status=True,
    ) as session:
        await session.post("/sign-in", data={"token": token})

        async def look(path: str) -> str:
            times = []
            for _ in range(LOOKS):
                started = time.perf_counter()
                async with session.get(path, allow_redirects=False) as response:
                    text = await response.text()
                times.append(time.perf_counter() - started)
                expect(f"the status of {path}", response.status, 200)
            figures[f"{path}, ms"] = 1000 * statistics.median(times)
            return text

        for path in PAGES:
            await look(path)
        for query, jobs in LISTS.items():
            rows = (await look(f"/jobs?{query}")).count('<tr id="job-')
            expect(f"the jobs of {query}", rows, rows if jobs is None else jobs)
        for query in ("type=once", "status=queued"):
            await look(f"/v1/jobs?{query}")
    return figures
