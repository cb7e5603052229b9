"""A new user's way: init, a real proxy with TLS, doctor, and a worker, each a process."""

import asyncio
import hashlib
import os
import shutil

import pytest
from deploy_support import (
    Proxies,
    command,
    free_port,
    is_listening,
    replaced,
    shell_blocks,
    stopping,
    towline,
)
from dotenv import dotenv_values
from support import ROOT, TOWLINE, http, needs, until

COPY = """
[jobs.copy]
run = ["cp", "{in.source}", "{out.copy}"]
outputs = { copy = "copy.bin" }
"""


async def copy_a_large_file(url, token, context):
    """In one request from the producer, and in parts from the worker."""

    def call(method, path, body=None):
        return http(url, method, path, body, token=token, ssl=context)

    content = os.urandom(40 * 2**20)
    source = (await call("POST", "/v1/files", content)).json["id"]
    posted = await call("POST", "/v1/jobs", {"type": "copy", "files": {"source": source}})
    job = (await call("GET", f"/v1/jobs/{posted.json['id']}?wait=25")).json
    assert (job["status"], job["attempts"]) == ("done", 1)
    copy = await call("GET", f"/v1/files/{job['files']['copy']['id']}")
    assert hashlib.sha256(copy.body).digest() == hashlib.sha256(content).digest()


@pytest.mark.parametrize(
    ("proxy", "poll_s"),
    [
        pytest.param("nginx", 25, marks=needs("nginx")),
        pytest.param("caddy", 2, marks=needs("caddy")),
    ],
)
async def test_a_worker_works_through_the_shipped_config(processes, tmp_path, proxy, poll_s):
    host, home, port = tmp_path / "host", tmp_path / "home", free_port()
    host.mkdir(), home.mkdir()
    proxies, upstream = Proxies(processes, tmp_path), f"127.0.0.1:{port}"
    if proxy == "nginx":
        url = await proxies.nginx(upstream)
    else:
        changes = {"127.0.0.1:8000": upstream}
        url = await proxies.caddy("ops/proxy/Caddyfile", "jobs.example.com", free_port(), changes)
    await towline("init", "web", "--url", url, "--port", str(port), cwd=host)
    tokens = dotenv_values(host / ".env")
    await towline("init", "worker", "--url", url, cwd=home, stdin=tokens["WORKER_TOKEN"] + "\n")
    for folder in host, home:
        (folder / "jobs.toml").write_text((folder / "jobs.toml").read_text() + COPY)
    trust = {"SSL_CERT_FILE": str(proxies.authority)}

    async with stopping(await processes.start(TOWLINE, "run", env={}, cwd=host)) as web:
        await web.says("serving on")
        worker = await processes.start(TOWLINE, "run", env=trust, cwd=home)
        await worker.says("at a time")
        doctor = "doctor", "--json", "--poll-seconds", str(poll_s)
        for done in await asyncio.gather(
            *(towline(*doctor, cwd=f, env=trust) for f in (host, home))
        ):
            checks = {one["check"]: one["status"] for one in done.json["checks"]}
            assert [checks[name] for name in ("web", "uploads", "long poll")] == ["ok"] * 3
        # The worker's own claim has been parked for as long.
        await copy_a_large_file(url, tokens["API_TOKEN"], proxies.context)
        assert "no answer" not in worker.log
        plain = await http(f"http://{upstream}", "GET", "/v1/stats", token=tokens["API_TOKEN"])
        assert plain.status == 426


@needs("docker-compose", "caddy", "minio", "openssl")
async def test_the_compose_file_fits_together_as_processes(processes, database_url, tmp_path):
    folder = shutil.copytree(
        ROOT / "ops/container", tmp_path / "ops/container", ignore=shutil.ignore_patterns(".env")
    )
    parse = "docker-compose", "--profile", "worker", "config", "--format", "json"  # No engine.
    (folder / ".env").touch()
    assert "set it in .env" in (await command(*parse, cwd=folder, expect=1)).err
    await command("sh", "-ec", shell_blocks("containers.md", "Starting")[0], cwd=folder)
    services = (await command(*parse, cwd=folder)).json["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["proxy"]
    for service in services.values():
        if build := service.get("build"):
            assert f" AS {build['target']}\n" in (tmp_path / build["dockerfile"]).read_text()

    public, web_port, minio_port = free_port(), free_port(), free_port()
    names = {"minio:9000": f"127.0.0.1:{minio_port}", "jobs.example.com": f"localhost:{public}"}

    def environment(service, **changes):
        given = services[service]["environment"]
        for name, address in names.items():
            given = {key: value.replace(name, address) for key, value in given.items()}
        return given | {"STATE_DIR": str(tmp_path / service), **changes}

    *shell, script = services["minio"]["command"]
    script = replaced(script, {"/data": tmp_path / "data", ":9000": names["minio:9000"]})
    quiet = {"HOME": str(tmp_path), "MINIO_CALLHOME_ENABLE": "off"}
    await processes.start(*shell, script, env=environment("minio", **quiet))
    await until(lambda: is_listening(minio_port), within=30)

    async def has_started():
        answer = await http(
            f"http://{names['minio:9000']}", "GET", "/minio/health/cluster", token=""
        )
        return answer.status == 200

    await until(has_started, within=30)
    proxies = Proxies(processes, tmp_path)
    upstreams = {"minio:9000": names["minio:9000"], "web:8000": f"127.0.0.1:{web_port}"}
    url = await proxies.caddy("ops/container/Caddyfile", "{$TOWLINE_HOST}", public, upstreams)
    (folder / "jobs.toml").write_text((folder / "jobs.toml").read_text() + COPY)
    (folder / ".env").unlink()
    here = {"DATABASE_URL": database_url, "PORT": str(web_port), "TRUSTED_PROXIES": "127.0.0.1"}
    web = await processes.start(TOWLINE, "run", env=environment("web", **here), cwd=folder)
    await web.says("serving on")
    trust = {"APP_ROLE": "worker", "SSL_CERT_FILE": str(proxies.authority)}
    await processes.start(TOWLINE, "run", env=environment("worker", **trust), cwd=folder)
    await copy_a_large_file(url, environment("web")["API_TOKEN"], proxies.context)
    assert len(list((tmp_path / "data/towline-files/towline/files").glob("*/*"))) == 2
