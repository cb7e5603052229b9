import pytest
from support import run, until

from app.client import NewJob, NewStep, StoreKey
from app.queue import files


async def test_each_step_gets_the_result_before_it_and_notify_has_the_end(both_in_office, crm):
    steps = [
        NewStep("chain.add", {"add": 2}),
        NewStep("chain.add", {"add": 2**70}),
        NewStep("echo"),
    ]
    async with both_in_office() as client:
        options = {"notify": "crm", "meta": "m", "group": "g", "priority": 1, "queue": "q"}
        first_id = await client.enqueue("echo", 40, then=steps, **options)
        last = await client.wait(first_id, timeout=15)
        assert last.result == {"previous": 42 + 2**70}
        assert (last.meta, last.group, last.priority, last.queue) == ("m", "g", 1, "q")
        first = await client.get(first_id)
        assert (first.chain.step, first.chain.steps, first.chain.latest) == (1, 4, last.id)
        assert (await client.get(first.children[0].id)).created_at == first.finished_at
        await client.wait(last.children[0].id, timeout=15)
    ((kind, data),) = [(one.json["type"], one.json["data"]) for one in crm.received]
    assert (kind, data["id"]) == ("job.done", last.id)
    assert data["chain"] == {"id": first_id, "step": 4, "steps": 4, "latest": last.id}


async def test_payloads_come_through_as_they_went_in(both_in_office):
    odd = {"nul": "\0", 'quote"}': "\\u0000", "big": 10**30}
    async with both_in_office() as client:
        last = await run(client, "echo", odd, then=[NewStep("echo", odd)])
        assert last.result == odd | {"previous": odd}
        assert (await run(client, "noop", then=[NewStep("echo", [1])])).result == [1]


async def test_files_are_passed_on_by_name(both_in_office, disk, db, sql):
    async with both_in_office(**disk.settings, storage_prefixes="docs") as client:
        source, extra = [(await client.upload(text)).id for text in (b"one ", b"two")]
        disk.put("docs/three", b"three")
        await client.pause(type="file.pair")
        steps = [
            NewStep("file.pair", files={"left": "upper", "right": "source"}),
            NewStep("file.pair", files={"right": extra}),
            NewStep(
                "file.upper", files={"source": StoreKey("docs/three")}, save_to={"upper": "docs/4"}
            ),
            NewStep("say.previous", {"word": "said"}),
        ]
        first_id = await client.enqueue("file.upper", files={"source": source}, then=steps)
        await client.get(first_id, wait=15)
        # However long the next step waits, its files outlast the job that made them.
        await sql.execute("DELETE FROM towline.jobs WHERE id = $1", first_id)
        await sql.execute("UPDATE towline.files SET check_at = now()")
        await files.sweep(db, 100)
        await client.resume(type="file.pair")
        await client.wait((await client.jobs()).jobs[0].id, timeout=15)
        results = [(await client.get(one.id)).result for one in (await client.jobs()).jobs[::-1]]
    assert [one["stdout"] for one in results] == ["ONE one ", "ONE two", "upper", "said upper\n"]
    assert disk.get("docs/4") == b"THREE"


async def test_a_failure_stops_it_and_a_retry_goes_on_from_there(both_in_office, crm, tmp_path):
    gate, runs = tmp_path / "gate", tmp_path / "runs"
    steps = [NewStep("chain.gate", {"open": str(gate)}), NewStep("echo")]
    async with both_in_office() as client:
        script = {"script": f"echo ran >> {runs}; printf 7"}
        first_id = await client.enqueue("shell", script, then=steps, notify="crm")
        stopped = await client.wait(first_id, timeout=15)
        assert (stopped.type, stopped.status, stopped.chain.step) == ("chain.gate", "failed", 2)
        await until(lambda: crm.received)
        gate.touch()
        assert (await client.retry(first_id)).id == stopped.id
        assert (await client.wait(first_id, timeout=15)).result == {"previous": {"stdout": "7"}}
        await until(lambda: len(crm.received) == 2)
    assert [one.json["type"] for one in crm.received] == ["job.failed", "job.done"]
    assert runs.read_text() == "ran\n"


async def test_cancelling_its_first_job_cancels_the_step_it_has_reached(both_in_office, crm):
    async with both_in_office() as client:
        job = NewJob("noop", then=[NewStep("outside"), NewStep("noop")], notify="crm", key="k")
        first_id = (await client.submit(job)).id
        await client.get(first_id, wait=15)
        assert (await client.submit(job)).duplicate
        cancelled = await client.cancel(first_id)
        assert (cancelled.type, cancelled.status) == ("outside", "cancelled")
        assert (await until(lambda: crm.received))[0].json["type"] == "job.cancelled"
        assert len((await client.jobs()).jobs) == 3


async def test_a_type_with_a_fixed_payload_is_not_given_the_result(start_web, office):
    async with start_web(**office()) as web:
        steps = [NewStep("doc.index", {"languages": ["eng"]}, files={"source": "pdf"})]
        source = (await web.client.upload(b"x", "a.docx")).id
        first_id = await web.client.enqueue("pdf.render", files={"source": source}, then=steps)
        claim = (await web.claim(types=["pdf.render"]))["id"]
        pdf = (await web.put(f"/worker/{claim}/files/pdf", b"%PDF")).json
        await web.post(f"/worker/{claim}/result", {"result": {"pages": 1}})
        step = await web.client.get((await web.client.get(first_id)).chain.latest)
    assert step.payload == {"languages": ["eng"]}
    assert {role: one.id for role, one in step.inputs.items()} == {"source": pdf["id"]}


@pytest.mark.parametrize(
    ("then", "error"),
    [
        ([{"type": "noop"}, {"type": "nop"}], 'then[1].type "nop" is not in'),
        ([{"type": "laravel.job"}], "is internal"),
        ([{"type": "send:crm"}], "is internal"),
        ([{"type": "noop", "paylod": 1}], 'then[0].paylod is not known; did you mean "payload"'),
        ([{"type": "noop", "payload": {"previous": 1}}], "rename yours"),
        ([{"type": "say.previous", "payload": {"word": "-n"}}], "then[0].payload.word must match"),
        ([{"type": "file.upper"}], "then[0].files.source is missing"),
        ([{"type": "file.upper", "files": {"source": "pdf"}}], 'has no file "pdf"'),
        ([{"type": "file.upper", "files": {"source": {"key": "a"}}}], "STORAGE_PREFIXES"),
        ([{"type": "file.upper", "files": {"source": "0" * 32}}], "is not the id of a file"),
        ([{"type": "noop"}] * 101, "up to 100 steps"),
    ],
)
async def test_a_chain_that_cannot_work_is_refused_at_once(start_web, office, then, error):
    async with start_web(**office()) as web:
        answer = await web.post("/v1/jobs", {"type": "noop", "then": then})
        assert answer.status == 422 and error in answer.message
        batch = await web.post("/v1/jobs/batch", {"jobs": [{"type": "noop", "then": then}]})
        assert batch.status == 422 and batch.message.startswith("jobs[0].then")
        assert (await web.client.jobs()).jobs == []
