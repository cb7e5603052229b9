"""A .env as people save or type it gives the right values, or says why not."""

import os

import pytest
from deploy_support import towline

from app import settings
from app.env_file import read_env_file
from app.errors import StartupError
from app.settings import SETTING_NAMES, WorkerSettings, load_dotenv

CLEAN = (
    "WEB_API_BASE=https://example.com\nWORKER_TOKEN=a#b$c\nWORKER_NAME=Büro\nREQUIRE_HTTPS=false\n"
)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "DOTENV_VALUES", {})

    def worker_settings(content, **inherited):
        monkeypatch.setattr(os, "environ", inherited)
        (tmp_path / ".env").write_bytes(content.encode() if isinstance(content, str) else content)
        load_dotenv(tmp_path / ".env")
        return WorkerSettings.read(os.environ)

    return worker_settings


def each_line(form):
    return "".join(form.format(*line.split("=")) for line in CLEAN.splitlines())


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.strip(),
        CLEAN.replace("false", "False"),
        CLEAN.replace("false", "OFF"),
        *map(each_line, ["{}={}\r\n", "{}={}\r", "export {}={}\n", "  {} = {} \t\n\n"]),
        *map(each_line, ['{}="{}"\n', "{}='{}'\r\n", "{}={} # note\n", '{}="{}"# note\n']),
        each_line("{}=\u00a0{}\u00a0\n"),
        "WORKER_TOKEN=old\n" + CLEAN + 'WORKER_TYPES= # none\nMAIL_FROM_NAME="${APP_NAME}"\n',
    ],
)
def test_the_same_values_in_any_form(read, content):
    got = read(content)
    assert (got.web_api_base, got.worker_token) == ("https://example.com", "a#b$c")
    assert (got.worker_name, got.require_https, got.worker_types) == ("Büro", False, ())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (CLEAN.replace("ü", "u").encode("utf-16-le"), "save it as UTF-8"),
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        (CLEAN + "\ufeffWORKER_TYPES=noop", r"line 5: the name has '\\ufeff'"),
        (CLEAN + '$env:WORKER_TYPES="noop"', r"line 5: the name has '\$'"),
        (CLEAN + "worker_types=noop", "line 5: .* in capitals: WORKER_TYPES"),
        (CLEAN + "WORKER_QUEUES=\u201cscans\u201d", "line 5: WORKER_QUEUES has curly quotes"),
        (CLEAN + "WORKER_QUEUES=scans\u200b", "invisible character"),
        (CLEAN + 'STATE_DIR="D:\\towline"', "single quotes"),
        (CLEAN + 'STATE_DIR="/srv\nWORKER_TYPES=noop"', "line break"),
        (CLEAN + "STATE_DIR=$HOME/state", "would not be filled in"),
        (CLEAN + 'WORKER_TOKEN="${hunter2}"', "would not be filled in"),
        (CLEAN + "WORKER_TOKEN=$(hunter2)", "would not be filled in"),
        (CLEAN + "set WORKER_TOKEN=hunter2", "line 5: write NAME=value"),
    ],
)
def test_what_would_be_misread_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(StartupError, match=cause) as error:
        read(content)
    assert "hunter2" not in str(error.value)


def test_single_quotes_keep_a_dollar(read):
    assert read(CLEAN + "WORKER_TOKEN='${a}'").worker_token == "${a}"


@pytest.mark.parametrize(
    ("value", "cause"), [('"/srv/state"', "quotes"), ("/srv/state # note", "a comment")]
)
def test_what_docker_and_systemd_leave_in_a_value_is_refused(read, value, cause):
    with pytest.raises(StartupError, match=f"STATE_DIR has {cause} in it"):
        read(CLEAN, STATE_DIR=value)


def test_an_empty_variable_does_not_hide_the_files(read):
    assert read(CLEAN, WORKER_NAME="").worker_name == "Büro"
    assert read(CLEAN, WORKER_NAME="other").worker_name == "other"


def test_notepads_name_for_it_is_noticed(tmp_path):
    (tmp_path / ".env.txt").write_text(CLEAN)
    with pytest.raises(StartupError, match="rename it"):
        read_env_file(tmp_path / ".env", SETTING_NAMES)


async def test_a_locale_that_lacks_its_letters_is_named(tmp_path):
    (tmp_path / ".env").write_text(CLEAN)
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = await towline("run", cwd=tmp_path, env=ascii_only, expect=1)
    assert "WORKER_NAME has letters that this locale lacks" in done.err


async def test_a_command_still_works_in_an_apps_own_folder(start_web, tmp_path):
    (tmp_path / ".env").write_text('DATABASE_URL="mysql://${DB_HOST}/app"\nport=1\n2FA=on\n')
    async with start_web() as web:
        env = {"TOWLINE_URL": web.url, "TOWLINE_TOKEN": web.client.token}
        assert (await towline("env", "list", "--json", cwd=tmp_path, env=env)).out


async def test_a_commands_own_settings_are_read_with_the_same_care(start_web, tmp_path):
    async with start_web() as web:
        (tmp_path / ".env").write_text(f"TOWLINE_URL={web.url}\nTOWLINE_TOKEN=${{API_TOKEN}}\n")
        refused = await towline("status", cwd=tmp_path, expect=None)
        assert refused.code and "line 2: TOWLINE_TOKEN would not be filled in" in refused.err
        (tmp_path / ".env").write_text(f"TOWLINE_URL={web.url}\nTOWLINE_TOKEN={web.client.token}")
        assert (await towline("status", cwd=tmp_path, env={"TOWLINE_URL": ""})).out
