import asyncio
import json
import re

import pytest
import schemathesis
from support import API_TOKEN, JOB_FILES, ROOT, TOWLINE, WORKER_TOKEN

from app.web import output_routes, producer_routes, server, worker_routes
from app.web.openapi import name_of
from app.web.operations import OPERATIONS

# Our own worker's protocol, which has a version of its own; the Laravel hub, whose shape is its
# client's; and the dashboard's pages.
NOT_PUBLIC = re.compile(
    r"POST /worker/(claims|dismiss|apps|start|reports|progress|output|check)"
    r"|.* /worker/{id}/uploads/.*|\* /api/jobs/?"
)
HOOK = '[hooks.shop]\nverify = "token"\nsecret_env = "TEST_HOOK_SECRET"\njob = "echo"'


async def test_every_public_route_is_described_and_nothing_else(start_web, monkeypatch):
    served, build = [], server.build_application

    def noting(gate, routes, *rest):
        served.extend(routes)
        return build(gate, routes, *rest)

    monkeypatch.setattr(server, "build_application", noting)
    async with start_web(admin_token="admin", require_https=True) as web:
        document = (await web.get("/openapi.json", token="")).json
    public = {name_of(route) for route in served if "dashboard" not in repr(route.handler)}
    shown = {f"{m.upper()} {path}" for path, item in document["paths"].items() for m in item}
    assert {name for name in public if not NOT_PUBLIC.fullmatch(name)} == shown == set(OPERATIONS)
    assert len({operation.name for operation in OPERATIONS.values()}) == len(OPERATIONS)
    schemathesis.openapi.from_dict(document).validate()
    assert "echo" not in json.dumps(document)  # It is open to all, so it names no job types.


@pytest.mark.parametrize(
    ("tags", "token"), [("api", API_TOKEN), ("worker", WORKER_TOKEN), ("admin|open", "admin")]
)
async def test_the_web_does_as_the_document_says(start_web, monkeypatch, tmp_path, tags, token):
    monkeypatch.setattr(producer_routes, "MAX_JOB_WAIT_S", 0.001)
    monkeypatch.setattr(worker_routes, "MAX_WAIT_S", 0.001)
    monkeypatch.setattr(output_routes, "MAX_WAIT_S", 0.001)
    monkeypatch.setenv("TEST_HOOK_SECRET", "admin")
    (tmp_path / "hook.toml").write_text(HOOK)
    jobs = ",".join(map(str, [*JOB_FILES, tmp_path / "hook.toml"]))
    async with start_web(admin_token="admin", app_jobs=jobs) as web:
        document = (await web.get("/openapi.json")).json
        schemas = document["components"]["schemas"]
        schemas["NewJob"]["properties"]["type"] = {"const": "echo"}  # Or none would be accepted.
        schemas["NewStep"]["properties"]["type"] = {"const": "echo"}
        source = await web.client.upload(b"hello")
        for _ in range(3):
            await web.client.enqueue("echo", files={"source": source.id})
        claim = await web.claim(types=["echo"])
        examples = {"/worker/{id}": claim["id"], "/v1/files/{id}": source.id, "/v1/jobs/{id}": 1}
        examples["/hooks"] = "shop"
        for path, item in document["paths"].items():
            for operation in item.values():
                for start in filter(path.startswith, examples):
                    operation["parameters"][0]["example"] = examples[start]
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        process = await asyncio.create_subprocess_exec(
            TOWLINE.with_name("schemathesis"),
            *("run", "openapi.json", "--url", web.url, "-H", f"Authorization: Bearer {token}"),
            *("--include-tag-regex", tags, "--seed", "1", "--max-examples", "15", "--no-shrink"),
            # Every slug has an environment, if an empty one, so a dropped one is no 404.
            *("--checks", "all", "--exclude-checks", "positive_data_acceptance,use_after_free"),
            *("--generation-database", "none", "--suppress-health-check", "all"),
            "--continue-on-failure",
            cwd=tmp_path,
            env={"SCHEMATHESIS_HOOKS": str(ROOT / "tests/openapi_checks.py")},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            output = (await process.communicate())[0].decode()
        finally:
            if process.returncode is None:
                process.kill()
    assert process.returncode == 0, output


async def test_a_whole_number_may_be_written_with_a_fraction_but_not_as_text(start_web):
    async with start_web() as web:
        body = b'{"type": "echo", "priority": 7.0, "payload": [1.0, 1e400], "max_attempts": %s}'
        for refused in (b'"2"', b"2.5"):
            assert "max_attempts must be" in (await web.post("/v1/jobs", body % refused)).message
        assert (await web.post("/v1/jobs", body % b"2e0")).status == 202
        shown = (await web.get("/v1/jobs/1")).text
        assert '"priority":7,' in shown and '"payload":[1.0, 1e400]' in shown
        assert "status must be" in (await web.get("/v1/jobs?status=null")).message
        assert (await web.get("/v1/jobs/batch")).status == 405
