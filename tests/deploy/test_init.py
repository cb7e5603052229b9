import shutil
import stat
import subprocess

import pytest
from deploy_support import free_port, stopping, towline
from dotenv import dotenv_values
from rig import laravel
from support import TOWLINE, needs, until

from app.env_file import read_env_file
from app.settings import SETTING_NAMES


def values_in(folder):
    return read_env_file(folder / ".env", SETTING_NAMES)


async def test_secrets_are_new_private_and_not_shown(tmp_path):
    tokens = []
    for folder in tmp_path / "one", tmp_path / "two":
        folder.mkdir()
        done = await towline("init", "web", cwd=folder)
        assert stat.S_IMODE((folder / ".env").stat().st_mode) == 0o600
        tokens += [value for name, value in values_in(folder).items() if name.endswith("_TOKEN")]
        assert not any(token in done.out + done.err for token in tokens)
    assert len(set(tokens)) == 6


async def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "jobs.toml").write_text("# mine")
    assert (await towline("init", "web", "--json", cwd=tmp_path)).json == {"written": [".env"]}
    before = (tmp_path / ".env").read_text()
    again = await towline("init", "worker", "--url", "https://example.com", cwd=tmp_path, expect=1)
    assert ".env exists" in again.err
    assert [(tmp_path / name).read_text() for name in (".env", "jobs.toml")] == [before, "# mine"]


@pytest.mark.parametrize(
    ("argv", "fix"),
    [
        (["worker", "--url", "jobs.example.com"], "https://"),
        (["worker", "--url", "http://jobs.example.com"], "use https://"),
        (["web", "--database-url", "mysql://x"], "postgresql://"),
        (["hub", "--root", "absent"], "does not exist"),
    ],
)
async def test_a_bad_answer_writes_nothing(tmp_path, argv, fix):
    done = await towline("init", *argv, cwd=tmp_path, env={"WORKER_TOKEN": "t"}, expect=2)
    assert fix in done.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("token", ["a#b$HOME\"c'd\\", "${X}", "plain"])
async def test_a_value_is_read_back_as_it_was_given(tmp_path, token):
    pasted = f"WORKER_TOKEN={token} \n"
    await towline("init", "worker", "--url", "https://example.com", cwd=tmp_path, stdin=pasted)
    assert values_in(tmp_path)["WORKER_TOKEN"] == token


@needs("php")
async def test_the_php_map_has_what_runs_under_its_lasting_name(tmp_path):
    (folder := tmp_path / "bin").mkdir()
    version = subprocess.check_output(["php", "-r", "echo PHP_VERSION;"], text=True)
    version = version.rpartition(".")[0]
    for name in "php", f"php{version}":
        (folder / name).symlink_to(shutil.which("php"))
    (folder / "php5.6").symlink_to(shutil.which("false"))
    (tmp_path / "empty").mkdir()
    argv = "init", "hub", "--root", "."
    none = await towline(*argv, cwd=tmp_path, env={"PATH": tmp_path / "empty"}, expect=1)
    assert "install it" in none.err
    await towline(*argv, cwd=tmp_path, env={"PATH": folder})
    assert values_in(tmp_path)["QUEUE_WORKER_PHP_BINARIES"] == f"{version}={folder}/php{version}"


@pytest.mark.skipif(not laravel.IS_INSTALLED, reason="Laravel is not installed")
async def test_a_new_hub_runs_an_apps_job(processes, tmp_path):
    root, hub, port = tmp_path / "review apps", tmp_path / "hub", free_port()
    root.mkdir(), hub.mkdir()
    await towline("init", "hub", "--root", root, "--port", str(port), cwd=hub)
    values = dotenv_values(hub / ".env")
    app = laravel.LaravelApp(root / "app-1", values["WEB_API_BASE"])
    theirs = app.path / ".env"
    theirs.write_text(theirs.read_text().replace(laravel.TOKEN, values["QUEUE_WORKER_TOKEN"]))
    version = values["QUEUE_WORKER_PHP_BINARIES"].partition("=")[0]
    (app.path / "composer.json").write_text(f'{{"require": {{"php": "^{version}"}}}}')

    async with stopping(await processes.start(TOWLINE, "run", env={}, cwd=hub)) as web:
        await web.says("serving on")
        await processes.start(TOWLINE, "run", env={"APP_ROLE": "worker"}, cwd=hub)
        await app.dispatch({"label": "first"})
        await until(app.journal, within=30)
        done = await towline("doctor", "--poll-seconds", "0", cwd=hub)
    assert "for the web and the worker" in done.out and "are in order" in done.out
