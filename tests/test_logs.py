import json
import logging
import signal

import pytest
from support import API_TOKEN, WORKER_TOKEN, run

from app.logs import _Formatter

JOBS = """
import logging
from app.jobs import job

@job("chatty", max_attempts=1)
def chatty(ctx, payload):
    logging.getLogger("mine").info("starting")
    ctx.run("sh", "-c", r"printf 'one\\n2030-01-01 ERROR forged\\033[2J'; exit 3")

@job("fine")
async def fine(ctx, payload):
    return payload
"""


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_real_logs_have_job_ids_and_no_payloads(processes, tmp_path, log_format):
    (tmp_path / "mine.py").write_text(JOBS)
    given = {"log_format": log_format, "app_jobs": tmp_path / "mine.py"}
    web = await processes.web(**given)
    worker = await processes.worker(web.url, **given)
    await run(web.client, "fine", {"card": "private"})
    job = await run(web.client, "chatty", {"card": "private"})
    await web.post("/v1/jobs", b'{"type": "fine", "payload": private}')
    await worker.exit_code(signal.SIGTERM)
    log = web.process.log + worker.log
    assert not any(word in log for word in ("private", API_TOKEN, WORKER_TOKEN, "\x1b", "\n2030"))
    assert f"job {job.id} (chatty) failed on attempt 1: ProgramFailed: 3" in log
    if log_format == "json":
        records = [json.loads(line) for line in log.splitlines()]
        own, failure = (one for one in records if one.get("job_id") == job.id)
        assert (own["logger"], own["message"]) == ("mine", "starting")
        assert failure["level"] == "warning" and failure["detail"].startswith("one\n")


@pytest.mark.parametrize(
    "text",
    [
        "the header was hunter2-hunter2",
        "cannot reach postgresql://me:hunt@er2@db/jobs",
        "GET https://s3/b/k?X-Amz-Credential=hunt&X-Amz-Signature=er2&x=1",
        "{'Authorization': 'Bearer hunter2'}",
        "null value in column\nDETAIL:  Failing row contains (1, {\n hunter2}).",
        "invalid input for query argument $3: ['hunter2']",
    ],
)
def test_secrets_are_hidden_in_messages_and_tracebacks(text):
    formatter = _Formatter(False, {"CRM_SECRET": "hunter2-hunter2", "A_KEY": "the"})
    for fields in ({"msg": text}, {"exc_info": (ValueError, ValueError(text), None)}):
        line = formatter.format(logging.makeLogRecord(fields))
        assert "[hidden]" in line and text[:4] in line
        assert "hunt" not in line and "er2" not in line
