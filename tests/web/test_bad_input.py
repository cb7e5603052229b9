import asyncio
import gzip
import random

import pytest
from support import WORKER_TOKEN

MIB = 2**20
JOBS, BATCH = "/v1/jobs", "/v1/jobs/batch"


def noop(**fields):
    return {"type": "noop", **fields}


def with_payload(text):
    return b'{"type": "noop", "payload": %s}' % text


BAD_POSTS = [
    (JOBS, b"", 400, "empty"),
    (JOBS, b"type=noop", 400, "not valid JSON"),
    (JOBS, b'{"type": "noop"', 400, "not valid JSON"),
    (JOBS, with_payload(b"NaN"), 400, "not valid JSON"),
    (JOBS, with_payload(b'"\xff"'), 400, "not UTF-8"),
    (JOBS, with_payload(b'"\xed\xa0\x80"'), 400, "not UTF-8"),
    (JOBS, with_payload(b'"\x00"'), 400, "not valid JSON"),
    (JOBS, b'{"type": "noop", "group": "\\ud800 x"}', 400, "surrogate"),
    (JOBS, [], 422, "expected `object`"),
    (JOBS, {}, 422, "type is missing"),
    (JOBS, {"type": "text.uper"}, 422, 'did you mean "text.upper"'),
    (JOBS, noop(prio=1), 422, 'prio is not known; did you mean "priority"'),
    (JOBS, noop(priority=256), 422, "priority must be a whole number from 0 (first) to 255"),
    (JOBS, noop(priority="1"), 422, "priority must be"),
    (JOBS, noop(delay=-1), 422, "delay must be"),
    (JOBS, noop(delay=1e300), 422, "delay must be"),
    (JOBS, noop(timeout=0), 422, "timeout must be"),
    (JOBS, noop(max_attempts=0), 422, "max_attempts must be"),
    (JOBS, noop(max_attempts=10**30), 422, "max_attempts must be"),
    (JOBS, noop(run_at="2030-01-01T00:00:00"), 422, "run_at must be a time with its zone"),
    (JOBS, noop(run_at="0001-01-01T00:00:00+14:00"), 422, "run_at must be between"),
    (JOBS, noop(run_at="2030-01-01T00:00:00Z", delay=1), 422, "give one of them"),
    (JOBS, noop(queue=""), 422, "queue must be"),
    (JOBS, noop(group="a\0b"), 422, "group must be"),
    (JOBS, noop(key="k" * 201), 422, "key must be"),
    (JOBS, with_payload(b"[" * 65 + b"]" * 65), 422, "payload is nested more than 64"),
    (JOBS, with_payload(b"[" * 500_000 + b"]" * 500_000), 422, "nested"),
    (JOBS, noop(payload="x" * (8 * MIB - 1)), 413, "payload is 8,388,609 bytes"),
    (JOBS, noop(payload="x" * 20 * MIB), 413, "MAX_PAYLOAD_BYTES"),
    (JOBS, {"type": "text.upper"}, 422, "payload.text is missing"),
    (JOBS, {"type": "text.upper", "payload": 5}, 422, "payload.text is missing"),
    (JOBS, {"type": "text.upper", "payload": {"text": None}}, 422, "payload.text is null"),
    (JOBS, {"type": "shell", "payload": {"script": "\0"}}, 422, "without NUL"),
    (JOBS, {"type": "shell", "payload": {"script": "x" * 200_000}}, 422, "at most 100,000"),
    *(
        (JOBS, {"type": "resize", "payload": {"size": s, "page": {"name": ""}}}, 422, "size must")
        for s in ("--help", "1x1 --help", "1x1\n", ["1x1"])
    ),
    (BATCH, [noop()], 422, "expected `object`"),
    (BATCH, {"jobs": [noop(), noop(delai=1)]}, 422, 'jobs[1].delai is not known; did you mean "de'),
    (BATCH, {"jobs": [noop(), noop(priority=-1)]}, 422, "jobs[1].priority must be"),
    (BATCH, {"jobs": [noop(), noop(meta="x" * 9 * MIB)]}, 413, "jobs[1].meta is"),
    (BATCH, {"jobs": [noop()] * 10_001}, 413, "MAX_BATCH_JOBS"),
    (BATCH, {"jobs": [noop(payload="x" * 7 * MIB)] * 5}, 413, "MAX_BATCH_BYTES"),
    ("/v1/pause", {}, 422, "exactly one"),
    ("/v1/pause", {"queue": "a", "group": "b"}, 422, "exactly one"),
    ("/v1/pause", {"type": "nop"}, 422, 'did you mean "noop"'),
    ("/v1/jobs/99/cancel", None, 404, "no job"),
    ("/v1/jobs/99/retry", None, 404, "no job"),
    ("/v1/stats", None, 405, "GET"),
    ("/worker/claim", {}, 422, "worker is missing"),
    ("/worker/claim", {"worker": "w", "types": "external"}, 422, "types must be a list"),
    ("/worker/claim", {"worker": "w", "types": ["externa"]}, 422, 'did you mean "external"'),
    ("/worker/claim", {"worker": "w", "wait": -1}, 422, "wait must be"),
    ("/worker/heartbeat", {"worker": "w", "protocol": 99}, 422, "upgrade the web"),
    ("/worker/7/result", {}, 404, "not `job_id`"),
    ("/worker/1-0000000000000000/result", {"results": 1}, 422, 'did you mean "result"'),
    ("/worker/1-0000000000000000/fail", {"error": {}}, 422, "error must be a text"),
]
BAD_GETS = [
    ("/v1/jobs/99?wait=5", 404, "no job"),
    ("/v1/jobs/abc", 404, "no job"),
    ("/v1/jobs/²", 404, "no job"),
    ("/v1/jobs/" + "9" * 30, 404, "no job"),
    ("/v1/jobs/1?wait=nan", 422, "wait must be"),
    ("/v1/jobs?status=ok", 422, "status must be queued, running"),
    ("/v1/jobs?state=done", 422, 'did you mean "status"'),
    ("/v1/jobs?status=done&status=failed", 422, "twice"),
    ("/v1/jobs?limit=0", 422, "limit must be"),
    ("/v1/jobs?cursor=x", 422, "cursor must be"),
    ("/v1/jobs?group=%00", 422, "group must be"),
    ("/v2/jobs", 404, "no such route"),
]


async def test_bad_input_gets_a_4xx_that_names_the_cause_and_stores_nothing(start_web):
    async with start_web() as web:
        answers = [(await web.post(path, body), *wanted) for path, body, *wanted in BAD_POSTS]
        answers += [(await web.get(path), *wanted) for path, *wanted in BAD_GETS]
        assert (await web.client.jobs()).jobs == []
    wrong = [
        (status, cause, answer.status, answer.text[:200])
        for answer, status, cause in answers
        if answer.status != status or cause not in answer.message
    ]
    assert wrong == []


async def test_input_at_each_limit_is_accepted(start_web):
    async with start_web() as web:
        for path, body in [
            (JOBS, noop(payload="x" * (8 * MIB - 2))),
            (JOBS, with_payload(b"[" * 64 + b"]" * 64)),
            (JOBS, b"\xef\xbb\xbf" + with_payload(b"1") + b"\r\n"),
            (BATCH, {"jobs": [noop()] * 10_000}),
        ]:
            assert (await web.post(path, body)).status == 202


async def test_the_longest_names_fit_the_indexes(start_web):
    pick = random.Random(1).randrange
    name = "".join(chr(pick(0x10000, 0x10FFFF)) for _ in range(200))
    async with start_web() as web:
        await web.client.enqueue("external", queue=name, group=name, key=name)
        assert (await web.claim(worker=name))["group"] == name


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (gzip.compress(with_payload(b"1")), 202),
        (gzip.compress(with_payload(b" " * 100 * MIB + b"1")), 413),
        (b"not gzip", 400),
    ],
    ids=["good", "bomb", "broken"],
)
async def test_limits_hold_after_decompression(start_web, body, status):
    async with start_web() as web:
        assert (await web.post(JOBS, body, headers={"Content-Encoding": "gzip"})).status == status


async def test_each_limit_is_a_setting(start_web):
    limits = {"max_payload_bytes": 1024, "max_json_depth": 2, "max_batch_jobs": 2}
    async with start_web(**limits, max_batch_bytes=1500) as web:
        assert (await web.post(JOBS, noop(payload="x" * 1024))).status == 413
        assert (await web.post(JOBS, noop(payload=[[[]]]))).status == 422
        assert (await web.post(BATCH, {"jobs": [noop()] * 3})).status == 413
        assert (await web.post(BATCH, {"jobs": [noop(payload="x" * 900)] * 2})).status == 413


ODD_VALUES = [None, True, -1, 0, 1e-320, 1e308, 2**63, -(2**70), "", "\0", "ก" * 300, [], [[]], {}]
GOOD_BODIES = {
    JOBS: noop(queue="q", group="g", priority=1, delay=0, max_attempts=1, timeout=1, key="k"),
    "/v1/resume": {"group": "g"},
    "/worker/claim": {"worker": "w", "types": ["noop"], "queues": ["q"]},
    "/worker/claims": {
        "protocol": 2,
        "worker": "w",
        "instance": 1,
        "number": 1,
        "costs": {"noop": 1},
        "queues": ["q"],
        "budget": 1,
        "wait": 0,
    },
    "/worker/reports": {"protocol": 2, "reports": [[1, 1, "failed", None, "error", False]] * 2},
    "/worker/heartbeat": {
        "worker": "w",
        "instance": 1,
        "definitions": {"noop": "x"},
        "queues": ["q"],
        "holdings": {"attempts": [[1, 1]], "open_claims": [1], "next_claim": 0},
        "concurrency": 1,
    },
}


def mutations(value):
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, inner in value.items():
            yield {name: kept for name, kept in value.items() if name != key}
            yield {f"{name}\0" if name == key else name: kept for name, kept in value.items()}
            yield from ({**value, key: odd} for odd in mutations(inner) if key != "wait")
    elif isinstance(value, list):
        for i, inner in enumerate(value):
            yield from ([*value[:i], odd, *value[i + 1 :]] for odd in mutations(inner))


async def test_no_odd_value_in_any_field_causes_a_5xx(start_web):
    async with start_web() as web:
        for path, good in GOOD_BODIES.items():
            assert (await web.post(path, good)).status < 300
            for body in mutations(good):
                assert (await web.post(path, body)).status < 500, (path, body)
        assert (await web.get("/v1/stats")).status == 200


async def test_a_bad_report_fails_its_own_job_and_no_other(start_web):
    async with start_web(max_payload_bytes=1024) as web:
        for _ in range(3):
            await web.client.enqueue("noop", queue="q")
        jobs = (
            await web.post("/worker/claims", GOOD_BODIES["/worker/claims"] | {"budget": 3})
        ).json
        endings = [["done", "x" * 2000], ["failed", None, "a\0b", True], ["done", "\0"]]
        reports = [job[:2] + ending for job, ending in zip(jobs, endings, strict=True)]
        answer = await web.post(
            "/worker/reports", {"protocol": 2, "reports": reports}, token=WORKER_TOKEN
        )
        assert answer.json == {"superseded": []}
        large, odd, good = [await web.client.get(job_id) for job_id in (1, 2, 3)]
    assert (large.status, large.result) == ("failed", None)
    assert "2,002 bytes" in large.error
    assert (odd.status, odd.error) == ("failed", "a\N{REPLACEMENT CHARACTER}b")
    assert (good.status, good.result) == ("done", "\0")


@pytest.mark.parametrize("path", [JOBS, "/v1/files"])
async def test_a_body_that_stalls_is_given_up_on(start_web, monkeypatch, path):
    monkeypatch.setattr("app.web.http.BODY_SILENCE_S", 0.2)
    async with start_web() as web:
        reader, writer = await asyncio.open_connection("127.0.0.1", web.url.rpartition(":")[2])
        headers = f"Host: a\r\nAuthorization: Bearer {web.client.token}\r\nContent-Length: 9"
        writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        assert b" 400 " in await asyncio.wait_for(reader.readline(), 10)
        writer.close()
