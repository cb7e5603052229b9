"""A heartbeat that was held up on its way says what was true long ago."""

from support import outcomes

from app.queue import losses


async def claim(web, instance, number):
    ask = {"protocol": 2, "worker": "w", "instance": instance, "number": number, "queues": None}
    answer = await web.post("/worker/claims", ask | {"costs": {"noop": 1}, "budget": 1, "wait": 0})
    return tuple(answer.json[0][:2])


async def beat(web, held, next_claim):
    holdings = {"attempts": held, "open_claims": [], "next_claim": next_claim}
    await web.post("/worker/heartbeat", {"worker": "w", "instance": 1, "holdings": holdings})


async def test_it_does_not_erase_a_run_from_the_history(start_web, db):
    async with start_web() as web:
        job_id = await web.client.enqueue("noop")
        attempt = await claim(web, 1, 0)
        await losses.release(db, "lost", {attempt: "silent"})
        await beat(web, [attempt], 1)  # Since then, the worker has dropped it.
        await beat(web, [], 2)
        job = await web.client.get(job_id)
    assert (job.status, outcomes(job)) == ("queued", ["lost"])


async def test_it_does_not_take_away_a_job_that_was_given_back(start_web, db):
    async with start_web() as web:
        job_id = await web.client.enqueue("noop")
        attempt = await claim(web, 1, 5)
        await losses.release(db, "lost", {attempt: "silent"})
        assert await losses.give_back(db, [attempt])  # As a request for its files does.
        await beat(web, [], 5)
        assert (await web.client.get(job_id)).status == "running"
