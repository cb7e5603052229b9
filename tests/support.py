"""What the tests share: roles to start, a relay to break, and ways to wait."""

import asyncio
import contextlib
import inspect
import io
import os
import re
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import aiohttp.web
import msgspec
import psutil
import pytest

from app.client import Client
from app.jobs.registry import load_registry
from app.settings import WebSettings, WorkerSettings
from app.web.server import serving
from app.worker.worker import Worker

ROOT = Path(__file__).parent.parent
TOWLINE = Path(sys.executable).with_name("towline")
JOB_FILES = [
    ROOT / "tests/job_files" / name
    for name in ("jobs.toml", "jobs.py", "file_jobs.toml", "file_jobs.py")
]
API_TOKEN, WORKER_TOKEN = "api-secret", "worker-secret"
SETTINGS = {"api_token": API_TOKEN, "worker_token": WORKER_TOKEN, "worker_concurrency": 4}


def environment(**given):
    base = {"state_dir": os.environ["TEST_STATE_DIR"]} | {
        "app_jobs": ",".join(map(str, JOB_FILES)),
        "port": 0,
        "require_https": False,
    }
    return {name.upper(): str(value) for name, value in (base | SETTINGS | given).items()}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


async def until(condition, within=15):
    """The condition's first true value."""
    async with asyncio.timeout(within):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


async def run(client, job_type, payload=None, **options):
    return await client.wait(await client.enqueue(job_type, payload, **options), timeout=30)


async def becomes(client, job_id, status):
    async def has_status():
        job = await client.get(job_id)
        return job.status == status and job

    return await until(has_status)


def outcomes(job):
    return [attempt.outcome for attempt in job.history]


async def pids_in(file, count=1):
    await until(lambda: file.exists() and len(file.read_text().split()) >= count)
    return [int(pid) for pid in file.read_text().split()]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return msgspec.json.decode(self.text)

    @property
    def message(self):
        return self.json["error"]["message"]


async def http(url, method, path, body=None, *, token=None, headers=(), **options):
    """A body that is bytes goes as it is."""
    token = (WORKER_TOKEN if path.startswith("/worker") else API_TOKEN) if token is None else token
    headers = {"Authorization": f"Bearer {token}", **dict(headers)} if token else dict(headers)
    data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.request(method, url + path, data=data and io.BytesIO(data), **options) as got,
    ):
        return Answer(got.status, dict(got.headers), await got.read())


@dataclass
class Web:
    url: str
    client: Client

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, **given):
        settings = WebSettings.read(environment(**given))
        async with (
            serving(settings, load_registry(settings.app_jobs)) as url,
            Client(url, API_TOKEN, retry_for=0) as client,
        ):
            yield cls(url, client)

    def get(self, path, **options):
        return http(self.url, "GET", path, **options)

    def post(self, path, body=None, **options):
        return http(self.url, "POST", path, body, **options)

    def put(self, path, body=None, **options):
        return http(self.url, "PUT", path, body, **options)

    async def claim(self, **fields):
        """One job by the single-job route, or None."""
        answer = await self.post("/worker/claim", {"worker": "plain", **fields})
        assert answer.status == 200, answer.text
        return answer.json["job"]

    async def park(self, sql, **fields):
        """Starts a long poll, and returns its task once the web has noted it."""
        fields = {"worker": f"parked-{os.urandom(4).hex()}", "wait": 20, **fields}
        claim = asyncio.create_task(self.claim(**fields))
        query = "SELECT true FROM towline.workers WHERE name = $1"
        await until(lambda: sql.fetchval(query, fields["worker"]))
        await asyncio.sleep(0.05)
        assert not claim.done()
        return claim


@contextlib.asynccontextmanager
async def working(url, **given):
    """A worker in this process. `worker.task` ends when it has stopped."""
    given = {"worker_grace_seconds": 0, **given}
    settings = WorkerSettings.read(environment(web_api_base=url, **given))
    worker = Worker(settings, load_registry(settings.app_jobs))
    worker.task = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        worker.stop()
        worker.stop()
        await worker.task


class Process:
    def __init__(self, process, log):
        self.process, self.pid, self._log = process, process.pid, log

    @property
    def log(self):
        return self._log.read_text()

    async def says(self, pattern):
        def found():
            match = re.search(pattern, self.log)
            assert match or self.process.returncode is None, self.log
            return match

        return await until(found, within=60)

    async def exit_code(self, after_signal=None):
        if after_signal and self.process.returncode is None:
            self.process.send_signal(after_signal)
        return await asyncio.wait_for(self.process.wait(), 30)


class Processes:
    """Roles as processes of their own, each stopped at the end of the test."""

    def __init__(self, stack, database_url, folder):
        self.stack, self.database_url, self.folder = stack, database_url, folder

    async def start(self, *argv, env, cwd=None):
        log = self.folder / f"{os.urandom(4).hex()}.log"
        with log.open("w") as output:
            process = await asyncio.create_subprocess_exec(
                *argv,
                env={"PATH": os.environ["PATH"], **env},
                cwd=cwd or self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        started = Process(process, log)
        self.stack.push_async_callback(started.exit_code, signal.SIGKILL)
        return started

    async def web(self, **given):
        env = environment(**{"database_url": self.database_url, **given})
        process = await self.start(TOWLINE, "run", env=env)
        url = (await process.says(r'serving on ([^\s"]+)'))[1]
        web = Web(url, await self.stack.enter_async_context(Client(url, API_TOKEN, retry_for=0)))
        web.process = process
        return web

    async def worker(self, url, says="at a time", before=(), **given):
        env = environment(app_role="worker", web_api_base=url, **given)
        process = await self.start(*before, TOWLINE, "run", env=env)
        await process.says(says)
        return process


@contextlib.asynccontextmanager
async def relay(url, meddle):
    """An HTTP proxy on loopback. `await meddle(path, body, forward)` returns the response."""
    async with aiohttp.ClientSession() as session:

        async def handle(request):
            body = await request.read()

            async def forward():
                headers = {"Authorization": request.headers["Authorization"]}
                async with session.request(
                    request.method, url + request.path_qs, data=body, headers=headers
                ) as got:
                    return aiohttp.web.Response(status=got.status, body=await got.read())

            forward.request = request
            return await meddle(request.path, body, forward)

        application = aiohttp.web.Application(client_max_size=2**26)
        application.router.add_route("*", "/{path:.*}", handle)
        runner = aiohttp.web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()
