import os
import re

import pytest
from support import ROOT

from app.errors import StartupError
from app.settings import SETTING_NAMES, WebSettings, WorkerSettings, load_dotenv

WEB = {"DATABASE_URL": "postgresql://u:hunter2@db/x"}
WORKER = {"WEB_API_BASE": "https://jobs.example.com/", "WORKER_TOKEN": "hunter2"}


def test_defaults_are_the_safe_ones():
    web = WebSettings.read(WEB | {"API_TOKEN": "", "PORT": " "})
    assert (web.host, web.port, web.require_https, web.lease_seconds) == (
        "127.0.0.1",
        8000,
        True,
        60,
    )
    assert (web.api_token, web.trusted_proxies) == (None, ())
    worker = WorkerSettings.read(WORKER)
    assert (worker.worker_concurrency, worker.worker_grace_seconds) == (os.cpu_count(), 100)
    assert worker.web_api_base == "https://jobs.example.com"
    assert "hunter2" not in repr(web) + repr(worker)


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("APP_ROLE", "both", "web or worker"),
        ("PORT", "80a", "whole number"),
        ("REQUIRE_HTTPS", "maybe", "true or false"),
        ("LEASE_SECONDS", "1m", "seconds"),
        ("LEASE_SECONDS", "nan", "seconds"),
        ("TRUSTED_PROXIES", "*", "IP addresses"),
        ("DATABASE_URL", "mysql://u:hunter2@db/x", "postgresql://"),
        ("DATABASE_URL", "", "is not set"),
        ("API_TOKEN", "hunter2 x", "without spaces"),
        ("MAX_PAYLOAD_BYTES", "8MB", "digits only"),
        ("TLS_KEY", "key.pem", "TLS_CERT"),
        ("WORKER_CONCURRENCY", "0", "from 1"),
        ("WEB_API_BASE", "jobs.example.com", "https://"),
        ("WEB_API_BASE", "https://jobs.example.com:x", "https://"),
        ("WEB_API_BASE", "http://jobs.example.com", "use https://"),
        ("WEB_API_BASE", "http://127.0.0.1.example.com", "use https://"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(name, value, fix):
    role, base = (WorkerSettings, WORKER) if name.startswith("W") else (WebSettings, WEB)
    with pytest.raises(StartupError, match=f"^{name}.*{fix}") as error:
        role.read(base | {name: value})
    assert "hunter2" not in str(error.value)


def test_one_token_cannot_serve_as_two_kinds():
    with pytest.raises(StartupError, match="must differ"):
        WebSettings.read(WEB | {"API_TOKEN": "same", "WORKER_TOKEN": "same"})


@pytest.mark.parametrize(
    "given",
    [
        {"WEB_API_BASE": "http://127.0.0.1:8000"},
        {"WEB_API_BASE": "http://[::1]:8000"},
        {"WEB_API_BASE": "http://localhost"},
        {"WEB_API_BASE": "http://nas.example.com", "REQUIRE_HTTPS": "False"},
    ],
)
def test_plain_http_is_for_loopback_or_by_choice(given):
    assert WorkerSettings.read(WORKER | given).web_api_base == given["WEB_API_BASE"]


def test_dotenv_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SET": "by the shell"})
    file = tmp_path / ".env"
    file.write_bytes(b"\xef\xbb\xbfA=1\r\n\r\nexport B=\"a${b} c\" # note\r\nC = 'x'\r\nSET=file")
    load_dotenv(file)
    assert os.environ == {"A": "1", "B": "a${b} c", "C": "x", "SET": "by the shell"}


@pytest.mark.parametrize("line", ["REQUIRE_HTTPS: true", 'TOKEN="open', "TOKEN"])
def test_a_dotenv_line_that_cannot_be_read_stops_the_start(tmp_path, line):
    file = tmp_path / ".env"
    file.write_text(f"# note\n\n{line}\n")
    with pytest.raises(StartupError, match="line 3"):
        load_dotenv(file)


def test_the_manual_lists_exactly_the_settings():
    rows = re.findall(r"^\| (`[A-Z3_`, ]+`) \|", (ROOT / "docs/settings.md").read_text(), re.M)
    assert set(re.findall(r"[A-Z3_]+", " ".join(rows))) == SETTING_NAMES
