import asyncio
import random

from test_claim import add, row, take

from app.queue import attempts, jobs, losses, upkeep


async def end(db, claimed, outcome):
    """The ids of the jobs that these attempts no longer held."""
    if outcome == "lost":
        released = await losses.release(db, "lost", {(j.job_id, j.token): "" for j in claimed})
        return {job_id for job_id, _ in released.missed}
    ended = await attempts.end_attempts(db, [ending(job, outcome) for job in claimed])
    return {one[0] for one in ended.missed}


def ending(job, outcome):
    if outcome == "done":
        return job.job_id, job.token, "done", str(job.token), None, None
    return job.job_id, job.token, outcome, None, None, 0


async def test_a_finished_job_never_reopens_when_completion_races_release(db, sql):
    shuffle = random.Random(1).sample
    await add(db, *[row()] * 3000)
    winners, lost = [], 0

    async def race():
        nonlocal lost
        while claimed := await take(db, 3):
            sides = shuffle(["done", "lost"], 2)
            ended = await asyncio.gather(*(end(db, claimed, side) for side in sides))
            missed = dict(zip(sides, ended, strict=True))
            for job in claimed:
                assert (job.job_id in missed["done"]) != (job.job_id in missed["lost"])
                if job.job_id in missed["lost"]:
                    winners.append((job.job_id, str(job.token)))
            lost += len(missed["done"])

    await asyncio.gather(race(), race(), race())
    assert lost > 500
    finished = await sql.fetch("SELECT job_id, result FROM towline.finished ORDER BY job_id")
    assert list(map(tuple, finished)) == sorted(winners)
    assert await jobs.counts(db) == dict(queued=0, running=0, done=3000, failed=0, cancelled=0)  # noqa: C408


async def test_cancel_catches_a_job_that_is_moving_between_tables(db):
    queued = await add(db, *[row()] * 300)
    cancelling = True

    async def churn():
        while cancelling:
            if claimed := await take(db, 3):
                await attempts.end_attempts(db, [ending(job, "returned") for job in claimed])

    churners = asyncio.gather(churn(), churn())
    try:
        statuses = [(await jobs.cancel(db, job_id))["status"] for job_id in queued]
    finally:
        cancelling = False
        await churners
    assert statuses == ["cancelled"] * 300
    assert await jobs.counts(db) == dict(queued=0, running=0, done=0, failed=0, cancelled=300)  # noqa: C408


async def test_an_old_and_a_new_attempt_of_one_job_in_one_batch(db):
    (job_id,) = await add(db, row())
    (old,) = await take(db)
    await end(db, [old], "lost")
    (new,) = await take(db)
    ended = await attempts.end_attempts(db, [ending(old, "done"), ending(new, "done")])
    assert ended.missed == [ending(old, "done")]
    assert bytes((await jobs.get(db, job_id)).result) == str(new.token).encode()


async def test_folding_the_tallies_keeps_the_counts(db, sql):
    for job_id in await add(db, *[row()] * 150):
        await jobs.cancel(db, job_id)
    await jobs.retry(db, job_id)
    await asyncio.gather(upkeep.fold_tallies(db), upkeep.fold_tallies(db))
    assert await sql.fetchval("SELECT count(*) FROM towline.tallies") <= 2
    counts = await jobs.counts(db)
    assert (counts["cancelled"], counts["queued"]) == (149, 1)


async def test_cancel_ends_for_a_job_whose_state_was_deleted_by_hand(db, sql):
    (job_id,) = await add(db, row())
    await sql.execute("DELETE FROM towline.ready")
    assert (await asyncio.wait_for(jobs.cancel(db, job_id), 10))["status"] == "cancelled"
