import asyncio
import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import asyncpg
import psutil
import pytest

from app.errors import StartupError
from app.queue import embedded, postgres_binaries
from app.queue.embedded import embedded_postgres

OWNER = """
import pathlib, sys
from app.queue.embedded import embedded_postgres
with embedded_postgres(pathlib.Path(sys.argv[1])) as url:
    print(url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "postgres"


@pytest.fixture(scope="module")
def made_folder(tmp_path_factory):
    """A cluster shared by the tests that need no new one, as making one takes a second."""
    folder = tmp_path_factory.mktemp("made") / "postgres"
    with embedded_postgres(folder):
        pass
    return folder


@pytest.fixture
def nothing_installed(monkeypatch):
    monkeypatch.setattr(postgres_binaries, "_installed_folders", list)


@asynccontextmanager
async def running(folder):
    server = embedded_postgres(folder)
    url = await asyncio.to_thread(server.__enter__)
    try:
        yield url
    finally:
        await asyncio.to_thread(server.__exit__, None, None, None)


@contextmanager
def owner_process(folder):
    command = [sys.executable, "-c", OWNER, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as owner:
        yield owner


async def query(url, statement):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


def socket_folder(url):
    return Path(url.partition("?host=")[2])


def postmaster(folder):
    return psutil.Process(int((folder / "data/postmaster.pid").read_text().split()[0]))


def server_processes(folder):
    supervisor = postmaster(folder).parent()
    return [supervisor, *supervisor.children(recursive=True)]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_data_survives_a_restart(made_folder):
    async with running(made_folder) as url:
        await query(url, "CREATE TABLE kept AS SELECT 'สวัสดี' AS word")
    async with running(made_folder) as url:
        assert await query(url, "SELECT word FROM kept") == "สวัสดี"


async def test_server_is_durable_and_private(made_folder):
    expected = {
        "fsync": "on",
        "synchronous_commit": "on",
        "full_page_writes": "on",
        "server_encoding": "UTF8",
        "listen_addresses": "",
        "is_superuser": "on",
    }
    async with running(made_folder) as url:
        assert {name: await query(url, f"SHOW {name}") for name in expected} == expected
        assert mode(socket_folder(url)) == 0o700
        assert os.getsid(postmaster(made_folder).pid) != os.getsid(0)


async def test_clients_find_the_server_when_pgport_is_set(made_folder, monkeypatch):
    monkeypatch.setenv("PGPORT", "6001")
    async with running(made_folder) as url:
        assert await query(url, "SELECT 1") == 1


async def test_stop_leaves_nothing_and_waits_for_no_client(made_folder):
    async with running(made_folder) as url:
        connection = await asyncpg.connect(url)
        processes = server_processes(made_folder)
    connection.terminate()
    assert not any(map(alive, processes))
    assert not socket_folder(url).exists()
    assert "database system is shut down" in (made_folder / "postgres.log").read_text()


def test_server_stops_when_its_owner_is_killed(made_folder):
    with owner_process(made_folder) as owner:
        url = owner.stdout.readline().strip()
        processes = server_processes(made_folder)
        owner.kill()
        assert eventually(lambda: not any(map(alive, processes)))
    assert not socket_folder(url).exists()
    assert "database system is shut down" in (made_folder / "postgres.log").read_text()


async def test_recovers_from_a_crash_whose_process_id_was_reused(made_folder):
    pid_file = made_folder / "data/postmaster.pid"
    async with running(made_folder) as url:
        await query(url, "CREATE TABLE committed AS SELECT 7 AS number")
        left_behind = pid_file.read_text().partition("\n")[2]
        server = postmaster(made_folder)
        server.send_signal(signal.SIGQUIT)  # Ends it with no checkpoint.
        assert eventually(lambda: not alive(server))

    run_as = embedded._server_user(made_folder / "data")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **run_as) as bystander:
        pid_file.write_text(f"{bystander.pid}\n{left_behind}")
        pid_file.chmod(0o644)
        async with running(made_folder) as url:
            assert await query(url, "SELECT number FROM committed") == 7
    assert "automatic recovery" in (made_folder / "postgres.log").read_text()


async def test_second_start_on_the_same_folder_is_refused(made_folder, monkeypatch):
    with owner_process(made_folder) as owner:
        url = owner.stdout.readline().strip()
        monkeypatch.setattr(embedded, "LOCK_WAIT_S", 0.1)
        with pytest.raises(StartupError, match="Another process"), embedded_postgres(made_folder):
            pass
        assert await query(url, "SELECT 1") == 1


async def test_start_killed_while_creating_the_cluster_does_not_break_the_next(folder):
    with owner_process(folder) as owner:
        assert eventually((folder / "data.unfinished/PG_VERSION").exists)
        (initdb,) = psutil.Process(owner.pid).children()
        owner.kill()
        os.killpg(initdb.pid, signal.SIGKILL)
    assert not (folder / "data").exists()
    async with running(folder) as url:
        assert await query(url, "SELECT 1") == 1


async def test_runs_under_a_private_folder_and_changes_no_permission(tmp_path):
    home = tmp_path / "my home"
    home.mkdir(mode=0o700)
    before = {path: mode(path) for path in (home, *home.parents)}
    async with running(home / "postgres") as url:
        assert await query(url, "SELECT 1") == 1
        assert {path: mode(path) for path in before} == before
    assert mode(home / "postgres") == 0o700


def test_failure_to_start_quotes_the_log(made_folder):
    settings = made_folder / "data/postgresql.auto.conf"
    settings.write_text("no_such_setting = 1\n")
    try:
        with pytest.raises(StartupError, match="no_such_setting"), embedded_postgres(made_folder):
            pass
    finally:
        settings.write_text("")


def test_only_the_last_two_runs_are_logged(made_folder):
    for _ in range(3):
        with embedded_postgres(made_folder):
            pass
    logs = "".join(path.read_text() for path in made_folder.glob("*.log"))
    assert logs.count("ready to accept connections") == 2


def test_binaries_must_be_runnable_recent_and_of_the_data_s_major(tmp_path, monkeypatch):
    def install(major, mode=0o755):
        folder = tmp_path / str(major)
        folder.mkdir()
        (folder / "initdb").touch()
        (folder / "postgres").write_text(f"#!/bin/sh\necho 'postgres (PostgreSQL) {major}.1'\n")
        (folder / "postgres").chmod(mode)
        return folder

    folders = [install(14), install(18, mode=0o644), install(16), install(15)]
    monkeypatch.setattr(postgres_binaries, "_installed_folders", lambda: folders)
    assert postgres_binaries.find_binaries(None, {}).name == "16"
    assert postgres_binaries.find_binaries(15, {}).name == "15"


@pytest.mark.usefixtures("nothing_installed")
async def test_conda_forge_supplies_a_server_when_none_is_installed(folder):
    # The download stays in the real cache folder, so only a machine's first run pays for it.
    async with running(folder) as url:
        version = await query(url, "SHOW server_version")
        assert version.startswith(f"{postgres_binaries.FETCHED_MAJOR}.")
        assert "towline/postgresql-" in postmaster(folder).cmdline()[0]


@pytest.mark.usefixtures("nothing_installed")
def test_without_rattler_the_error_names_the_extra(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(postgres_binaries, "_cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(StartupError, match=r'install "\.\[postgres\]"'), embedded_postgres(folder):
        pass


def test_interrupted_install_is_done_again_and_a_whole_one_is_not(tmp_path, monkeypatch):
    attempts = []

    async def fetch(spec, prefix):
        attempts.append(spec)
        prefix.mkdir(mode=0o700)
        (prefix / f"attempt-{len(attempts)}").touch(mode=0o600)
        if len(attempts) == 1:
            raise StartupError("cut off")

    monkeypatch.setattr(postgres_binaries, "_fetch", fetch)
    prefix = tmp_path / "prefix"
    with pytest.raises(StartupError, match="cut off"):
        postgres_binaries.install_from_conda_forge("postgresql", prefix)
    postgres_binaries.install_from_conda_forge("postgresql", prefix)
    postgres_binaries.install_from_conda_forge("postgresql", prefix)
    assert [path.name for path in prefix.glob("attempt-*")] == ["attempt-2"]
    assert (mode(prefix), mode(prefix / "attempt-2")) == (0o755, 0o644)
