import asyncio
import collections
import itertools
import signal
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from support import until

from app.errors import StartupError
from app.jobs.registry import load_registry
from app.limits import Limits
from app.queue.database import open_database
from app.web.hints import Hints
from app.web.schedules import Schedules, next_tick

NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC)


def table(name="nightly", cron="30 1 * * *", more="", job="noop"):
    return f'[schedules.{name}]\ncron = "{cron}"\njob = "{job}"\n{more}\n'


@pytest.fixture
def schedules_of(tmp_path):
    async def started(db, toml, now=NEW_YEAR):
        (tmp_path / "jobs.toml").write_text(toml)
        schedules = Schedules(db, load_registry([tmp_path / "jobs.toml"]), Limits(), Hints(db))
        await schedules.publish(now, leads=True)
        return schedules

    return started


def count(sql):
    return sql.fetchval("SELECT count(*) FROM towline.jobs")


async def test_a_year_of_daily_ticks_is_one_for_each_local_day(db, database_url, sql, schedules_of):
    """Each time of day is one that its zone skips or repeats."""
    cases = {
        "prague": ("Europe/Prague", "30 2 * * *"),
        "new_york_repeat": ("America/New_York", "30 1 * * *"),
        "new_york_gap": ("America/New_York", "30 2 * * *"),
        "lord_howe_repeat": ("Australia/Lord_Howe", "45 1 * * *"),
        "lord_howe_gap": ("Australia/Lord_Howe", "15 2 * * *"),
    }
    toml = "".join(
        table(name, cron, f'timezone = "{zone}"\noverlap = true')
        for name, (zone, cron) in cases.items()
    )
    days = collections.defaultdict(list)
    async with open_database(database_url) as other:
        webs = [await schedules_of(one, toml) for one in (db, other)]
        soonest = "SELECT min(next_at) FROM towline.schedules"
        while (now := await sql.fetchval(soonest)) < NEW_YEAR + timedelta(days=365):
            now += timedelta(seconds=1)
            await asyncio.gather(*(web.tick(now) for web in webs))
            made = "SELECT name FROM towline.schedules WHERE last_at = $1"
            for (name,) in await sql.fetch(made, now - timedelta(seconds=1)):
                days[name].append(now.astimezone(ZoneInfo(cases[name][0])).date())
    for name in cases:
        assert days[name] == [days[name][0] + timedelta(days=n) for n in range(365)]
    assert await count(sql) == 5 * 365


@pytest.mark.parametrize("minutes", range(0, 180, 10))
def test_a_start_within_the_repeated_hour_does_not_tick_again(minutes):
    first = datetime(2027, 11, 7, 5, 30, tzinfo=UTC)  # 01:30 in New York, for the first time.
    tick = next_tick("30 1 * * *", "America/New_York", first + timedelta(minutes=minutes))
    assert tick == datetime(2027, 11, 8, 6, 30, tzinfo=UTC)


async def test_downtime_is_caught_up_once_and_a_changed_time_is_not(db, sql, schedules_of):
    later = NEW_YEAR + timedelta(days=10)
    await (await schedules_of(db, table(more="overlap = true"))).tick(NEW_YEAR)
    assert await count(sql) == 0
    restarted = await schedules_of(db, table(more="overlap = true"), later)
    for _ in range(3):
        await restarted.tick(later)
    assert await count(sql) == 1

    later += timedelta(days=10)
    changed = await schedules_of(db, table(cron="@daily"), later)
    await changed.tick(later)
    await restarted.tick(later + timedelta(days=5))  # An older web leaves it alone.
    assert await count(sql) == 1
    await schedules_of(db, "", later)
    assert await sql.fetch("TABLE towline.schedules") == []


async def test_no_tick_overlaps_the_last_job_or_its_chain(start_web, office):
    toml = table(
        "tick", "* * * * * *", 'then = [{ type = "outside" }]\npayload = { a = 1 }', "web.do"
    )
    async with start_web(**office(toml)) as web:

        async def skipped_after(moment):
            (one,) = await web.client.schedules()
            return one.skipped_at and one.skipped_at > moment and one

        first = await until(lambda: skipped_after(NEW_YEAR - timedelta(days=999)))
        again = await until(lambda: skipped_after(first.skipped_at))
        assert (again.last_job_id, again.last_status) == (first.last_job_id, "queued")
        job = await web.client.get(first.last_job_id)
        assert (job.name, job.payload, job.status) == ("tick", {"a": 1}, "done")
        await web.client.cancel(job.id)

        async def ran_again():
            return len((await web.client.jobs(type="web.do")).jobs) == 2

        await until(ran_again)


async def test_web_processes_share_each_tick_and_go_on_when_one_dies(processes, office, sql):
    settings = office(table("tick", "*/2 * * * * *", "overlap = true"))
    first, _ = await asyncio.gather(processes.web(**settings), processes.web(**settings))

    async def has_made(jobs):
        return await count(sql) >= jobs

    await until(lambda: has_made(3))
    await first.process.exit_code(signal.SIGKILL)
    await until(lambda: has_made(5))
    rows = await sql.fetch("SELECT date_part('epoch', created_at) FROM towline.jobs ORDER BY id")
    assert all(a[0] // 2 < b[0] // 2 for a, b in itertools.pairwise(rows))


@pytest.mark.parametrize(
    ("toml", "error"),
    [
        (table(cron="30 25 * * *"), "bad hour"),
        (table(cron="daily"), "give the minute, hour"),
        (table(cron="0 0 31 2 *"), "bad day"),
        (table(more='timezone = "asia/bangkok"'), 'did you mean "Asia/Bangkok"'),
        (table(more='timezone = "../x"'), "is not known"),
        (table(job="say.previous"), "payload.word is missing"),
        (table(more='notify = "cmr"'), 'did you mean "crm"'),
        (
            table(more='then = [{ type = "file.upper", files = { source = { key = "a" } } }]'),
            "only",
        ),
        ('[schedules]\ncron = "@daily"', r"below a line like \[schedules.name\]"),
    ],
)
async def test_mistakes_in_a_schedule_stop_the_start(start_web, office, toml, error):
    with pytest.raises(StartupError, match=error):
        async with start_web(**office(toml)):
            pass
