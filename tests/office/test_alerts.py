import asyncio

import pytest
from rig.receiver import SECRET
from standardwebhooks import Webhook
from support import run, until, working

from app.errors import StartupError


def rules(**given):
    given = {"worker_offline": "false", "oldest_job": "false", "failures": "false"} | given
    return '[alerts]\nto = "crm"\n' + "\n".join(f"{key} = {value}" for key, value in given.items())


def told(crm):
    return [Webhook(SECRET).verify(one.body, one.headers) for one in crm.received]


async def test_a_worker_gone_offline_is_told_once_and_so_is_its_return(start_web, office, crm):
    settings = office(rules(worker_offline=0.5), lease_seconds=0.6)
    async with start_web(**settings) as web, start_web(**settings):
        async with working(web.url, worker_name="<!channel> pc"):
            await asyncio.sleep(1.5)
            assert crm.received == []
        await until(lambda: crm.received)
        assert [one.name for one in (await web.client.stats()).alerts] == [
            "worker_offline:<!channel> pc"
        ]
    async with start_web(**settings) as web:
        await asyncio.sleep(1.2)
        async with working(web.url, worker_name="<!channel> pc"):
            await until(lambda: len(crm.received) == 2)
            assert (await web.client.stats()).alerts == []
    started, cleared = told(crm)[:2]
    assert (started["type"], cleared["type"]) == ("alert.started", "alert.cleared")
    assert started["data"] == {"alert": "worker_offline", "worker": "<!channel> pc"}
    assert "pc is offline; last seen" in started["text"] and "<" not in started["text"]
    assert cleared["text"].endswith("pc is back.")


async def test_the_webs_own_downtime_is_not_held_against_workers(start_web, office, crm, db, sql):
    await sql.execute(
        "INSERT INTO towline.workers (instance, name, seen_at) "
        "VALUES (1, 'pc', now() - '1h'::interval)"
    )
    async with start_web(**office(rules(worker_offline=0.2))):
        await asyncio.sleep(0.5)
    assert crm.received == []


async def test_the_oldest_job_is_named_with_its_reason(start_web, office, crm, sql):
    async with start_web(**office(rules(oldest_job=2), lease_seconds=0.5)) as web:
        delayed_id = await web.client.enqueue("noop", delay=1)
        await sql.execute("UPDATE towline.jobs SET created_at = now() - interval '1 day'")
        await asyncio.sleep(2)
        assert crm.received == []  # Its delay does not count.
        await until(lambda: crm.received)
        await web.client.cancel(delayed_id)
        await until(lambda: len(crm.received) == 2)
    started, cleared = told(crm)
    assert started["text"].startswith(f"Towline: Job {delayed_id} (noop) has waited")
    assert started["text"].endswith(": no online worker runs noop.")
    assert (cleared["type"], cleared["data"]) == ("alert.cleared", {"alert": "oldest_job"})


async def test_rising_failures_start_and_clear(start_web, office, crm):
    async with start_web(**office(rules(failures=3, failures_window=2, text_only="true"))) as web:
        await asyncio.gather(*(run(web.client, "web.do", {"exit": True}) for _ in range(3)))
        await until(lambda: len(crm.received) == 2)
    started, cleared = told(crm)
    assert started == {"text": "Towline: Failures are rising: 3 in the last 2 s, of web.do (3)."}
    assert cleared["text"].startswith("Towline: Failures are down again")


@pytest.mark.parametrize(
    ("toml", "error"),
    [
        ('[alerts]\nto = "cmr"', 'did you mean "crm"'),
        ('[alerts]\nto = "crm"\noldest_job = "1h"', "a number above 0, or false"),
        ("[alerts]\noldest_job = 5", "to is missing"),
    ],
)
async def test_mistakes_in_alerts_stop_the_start(start_web, office, toml, error):
    with pytest.raises(StartupError, match=error):
        async with start_web(**office(toml)):
            pass
