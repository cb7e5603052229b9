"""Progress, typed payloads, `concurrency`, and what jobs.toml may say of files."""

import pytest
from support import becomes, run, until

from app.client import NewJob, Refused
from app.errors import StartupError
from app.jobs.registry import load_registry
from app.wire import Progress


@pytest.mark.parametrize("job_type", ["progress.async", "progress.def"])
async def test_progress_shows_on_a_running_job(both, tmp_path, job_type):
    async with both() as client:
        job_id = await client.enqueue(job_type, {"release": str(tmp_path / "release")})

        async def shown():
            return (await client.get(job_id)).progress == Progress(0.25, "หน้า 1\ufffd")

        await until(shown)
        assert (await client.jobs(status="running")).jobs[0].progress.fraction == 0.25
        (tmp_path / "release").touch()
        assert (await becomes(client, job_id, "done")).progress is None


@pytest.mark.parametrize("job_type", ["typed.async", "typed.def"])
async def test_a_typed_payload_is_checked_and_decoded(both, job_type):
    async with both() as client:
        assert (await run(client, job_type, {"width": 3})).result == "none 3"
        for payload, said in [
            ({}, "payload.width is missing"),
            ({"width": "3"}, "payload.width: expected `int`"),
            ([], "payload: expected `object`"),
        ]:
            with pytest.raises(Refused, match=said):
                await client.enqueue(job_type, payload)


async def test_concurrency_bounds_a_type_and_holds_up_no_other(both):
    async with both(worker_concurrency=6) as client:
        names = ["one.at.a.time"] * 6 + ["two.at.a.time"] * 8
        ids = await client.enqueue_many(NewJob(name) for name in names)
        await run(client, "noop")
        last = await client.get(ids[5])
        assert last.status == "queued" and "busy" in last.waiting_for
        runs = [(await client.wait(job_id, timeout=10)).result for job_id in ids]

    def most_at_once(spans):
        return max(sum(start <= at < end for start, end in spans) for at, _ in spans)

    assert (most_at_once(runs[:6]), most_at_once(runs[6:])) == (1, 2)


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('run = ["cp", "{in.a}", "{out.b}"]', r"\{out.b\} needs its file name"),
        ('run = ["true"]\noutputs = { b = "b.txt" }', r"give the program its path, as \{out.b\}"),
        ('run = ["cat", "{in.a.b}"]', "name a file with letters"),
        ('run = ["{in.a}"]', "may not choose the program"),
        ('run = ["true"]\noutputs = ["b"]', "outputs must be a table of file names"),
    ],
)
def test_a_mistake_about_files_stops_the_start(tmp_path, table, said):
    (tmp_path / "jobs.toml").write_text(f"[jobs.a]\n{table}")
    with pytest.raises(StartupError, match=said):
        load_registry([tmp_path / "jobs.toml"])


def test_a_users_own_type_takes_the_place_of_a_built_in_one(tmp_path):
    (tmp_path / "jobs.toml").write_text(
        '[jobs."doc.index"]\nrun = ["true"]\n[jobs."audio.transcribe"]\ntimeout = 5'
    )
    registry = load_registry([tmp_path / "jobs.toml"])
    assert registry["doc.index"].options.inputs == []
    kept = registry["audio.transcribe"].options
    assert (kept.timeout, kept.concurrency, kept.inputs) == (5, 1, ["source"])
