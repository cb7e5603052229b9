import asyncio
import os
import signal

import pytest
import trustme
from commands_support import Shell
from support import API_TOKEN, TOWLINE, WORKER_TOKEN, relay


@pytest.fixture
async def elsewhere():
    """Another web's address. Nothing may be sent to it."""
    seen = []

    async def note(path, body, forward):
        seen.append(path)

    async with relay("", note) as url:
        yield url
    assert not seen


async def test_commands_for_the_database_beside_dev(processes, tmp_path):
    towline = Shell(tmp_path)
    dev = await processes.start(TOWLINE, "dev", env=towline.env | {"PORT": "0"})
    await dev.says("Ctrl-C stops")
    assert (await towline("migrate", "--json")).json["version"] >= 3
    assert (await towline("backup", "dev.dump", "--json")).json["bytes"]
    checks = (await towline("doctor", "--json", "--poll-seconds", "0")).json["checks"]
    assert {"database", "programs", "web"} <= {c["check"] for c in checks if c["status"] == "ok"}
    (other := tmp_path / "other").mkdir()  # Its owner means another database.
    assert "DATABASE_URL is not set" in (await Shell(other)("backup", "dev.dump")).err


async def test_a_private_authority_in_dotenv(start_web, tmp_path):
    authority, towline = trustme.CA(), Shell(tmp_path)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "cert.pem")
    async with start_web(tls_cert=pem) as web:
        towline.env |= {"TOWLINE_URL": web.url, "TOWLINE_TOKEN": API_TOKEN}
        towline.env |= {"APP_ROLE": "worker", "WEB_API_BASE": web.url, "WORKER_TOKEN": WORKER_TOKEN}
        assert "set SSL_CERT_FILE" in (await towline("submit", "noop")).err
        (tmp_path / ".env").write_text("SSL_CERT_FILE=authority.pem\n")
        assert (await towline("submit", "noop")).out == "1\n"
        assert "check TOWLINE_TOKEN" in (await towline("jobs", TOWLINE_TOKEN="wrong")).err
        assert "takes the token" in (await towline("doctor", "--poll-seconds", "0")).out
        (tmp_path / "jobs.toml").write_text("[")
        assert "the web has the same" not in (await towline("doctor", "--poll-seconds", "0")).out
        overridden = (await towline("doctor", SSL_CERT_FILE="gone.pem")).out
        assert "has another SSL_CERT_FILE" in overridden and "cannot be read" in overridden


async def test_ctrl_c_before_any_request(processes, tmp_path):
    os.mkfifo(tmp_path / "payload")
    argv = TOWLINE, "submit", "noop", "--payload", f"@{tmp_path}/payload"
    command = await processes.start(*argv, env=Shell(tmp_path).env)
    with await asyncio.to_thread(open, tmp_path / "payload", "wb"):  # Once it reads there.
        assert await command.exit_code(signal.SIGINT) == 130


async def test_beside_dev(processes, database_url, tmp_path, elsewhere):
    towline = Shell(tmp_path)
    env = towline.env | {"DATABASE_URL": database_url, "PORT": "0"}
    dev = await processes.start(TOWLINE, "dev", env=env)
    await dev.says("Ctrl-C stops")
    assert (await towline("submit", "noop", "--wait")).code == 0
    refused = await towline("jobs", TOWLINE_URL=elsewhere)
    assert refused.code == 4 and "TOWLINE_TOKEN is not set" in refused.err
    await dev.exit_code(signal.SIGKILL)  # Its port may now be anyone's.
    assert "no web was found" in (await towline("jobs")).err


@pytest.mark.parametrize("tls", ["own", "proxy's"])
async def test_on_the_webs_host(start_web, database_url, tmp_path, elsewhere, tls):
    certificate = trustme.CA().issue_cert("jobs.example.com")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "cert.pem")
    given = {"tls_cert": pem} if tls == "own" else {"trusted_proxies": "127.0.0.1"}
    async with start_web(require_https=True, **given) as web:
        given |= {"database_url": database_url, "api_token": API_TOKEN, "host": "0.0.0.0"}
        given["port"] = web.url.rpartition(":")[2]
        (tmp_path / ".env").write_text("".join(f"{k.upper()}={v}\n" for k, v in given.items()))
        towline = Shell(tmp_path)
        (tmp_path / "big").write_bytes(bytes(2**20))
        assert (await towline("submit", "file.copy", "--file", "big")).out == "1\n"
        assert (await towline("jobs", TOWLINE_URL=elsewhere)).code == 4
        if tls == "own":
            trustme.CA().issue_cert("jobs.example.com").cert_chain_pems[0].write_to_path(pem)
            assert (await towline("jobs")).code == 4


async def test_a_token_in_dotenv_goes_only_to_its_url(start_web, tmp_path, elsewhere):
    async with start_web() as web:
        (tmp_path / ".env").write_text(f"TOWLINE_URL={web.url}/\nTOWLINE_TOKEN={API_TOKEN}\n")
        assert (await Shell(tmp_path)("jobs")).code == 0
        refused = await Shell(tmp_path)("jobs", TOWLINE_URL=elsewhere)
        assert refused.code == 4 and f"is for {web.url}" in refused.err
    down = await Shell(tmp_path)("jobs")
    assert down.code == 4 and f"no answer from {web.url}" in down.err
