import asyncio
import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import asyncpg
import pytest
import uvloop
from hypothesis import settings
from rig.minio import Bucket, running_minio
from stores import Folder
from support import JOB_FILES, SETTINGS, Processes, Web, until

from app.queue.database import open_database
from app.queue.embedded import embedded_postgres
from app.testing import both_roles

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
_database_numbers = itertools.count()


def pytest_asyncio_loop_factories(config, item):
    """Towline runs on uvloop, but users' tests run both_roles on asyncio's own loop."""
    loops = {"uvloop": uvloop.new_event_loop}
    if item.get_closest_marker("both_loops"):
        loops["asyncio"] = asyncio.new_event_loop
    return loops


def pytest_configure(config):
    config.addinivalue_line("markers", "both_loops: run on uvloop and on asyncio's own loop")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def state_dir(tmp_path_factory, monkeypatch):
    """Where the roles that a test starts keep their files."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("TEST_STATE_DIR", str(folder))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return folder


@pytest.fixture(scope="session")
def postgres_url(tmp_path_factory):
    with embedded_postgres(tmp_path_factory.mktemp("postgres")) as url:
        yield url


@pytest.fixture
async def new_database(postgres_url):
    """Makes empty databases, and drops them after the test."""
    admin = await asyncpg.connect(postgres_url)
    names = []

    async def create(options=""):
        names.append(f"test_{next(_database_numbers)}")
        await admin.execute(f"CREATE DATABASE {names[-1]} {options}")
        return postgres_url.replace("/postgres?", f"/{names[-1]}?")

    yield create
    for name in names:
        await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
    await admin.close()


@pytest.fixture
async def database_url(new_database):
    return await new_database()


@pytest.fixture
async def sql(database_url):
    """A connection of the test's own."""
    connection = await asyncpg.connect(database_url)
    yield connection
    await connection.close()


@pytest.fixture
async def db(database_url):
    async with open_database(database_url) as database:
        yield database


@pytest.fixture
async def pgbouncer_url(database_url):
    parts = urlsplit(database_url)
    server = Path(parse_qs(parts.query)["host"][0])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            f"[databases]\n* = host={server} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 3\n"
        )
        # It refuses to run as root, and only the server's own user can reach the socket.
        user = {"user": server.stat().st_uid} if os.geteuid() == 0 else {}
        for path in (folder, config) if user else ():
            shutil.chown(path, **user)
        with subprocess.Popen(["pgbouncer", "--quiet", config], **user) as process:

            def listening():
                with socket.socket() as client:
                    return client.connect_ex(("127.0.0.1", port)) == 0

            try:
                await until(listening)
                yield f"postgresql://postgres@127.0.0.1:{port}{parts.path}"
            finally:
                process.kill()


@pytest.fixture(scope="session")
def minio_url(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not installed")
    with running_minio(tmp_path_factory.mktemp("minio")) as url:
        yield url


@pytest.fixture
def bucket(minio_url):
    return Bucket(minio_url)


@pytest.fixture(params=["local", "s3"])
def disk(request, state_dir):
    """Each back end in turn: its `settings`, and a view of it from outside."""
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return Folder(state_dir / "files")


@pytest.fixture
def both(database_url, state_dir):
    """`async with both(...) as client`: both roles, with the tests' job files."""
    return lambda *files, **given: both_roles(
        *(files or JOB_FILES),
        **{"database_url": database_url, "state_dir": state_dir, **SETTINGS, **given},
    )


@pytest.fixture
def start_web(database_url):
    """`async with start_web(...) as web`: the web role alone, in this process."""
    return lambda **given: Web.start(**{"database_url": database_url, **given})


@pytest.fixture
async def processes(database_url, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield Processes(stack, database_url, tmp_path)
