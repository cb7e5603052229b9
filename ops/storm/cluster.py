"""The system under test: Postgres, webs and workers, with a relay on every link between them."""

import asyncio
import contextlib
import functools
import os
import secrets
import signal
import tempfile
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import asyncpg
import psutil
from rig.receiver import SECRET
from rig.wires import listening

from app.jobs.watchdog import Watchdog
from app.queue.database import DATABASE_ERRORS
from app.queue.embedded import embedded_postgres
from app.tasks import background
from storm.journal import Journal
from storm.links import Link, Streams, dial_any
from storm.roles import Role

HERE = Path(__file__).parent
LEASE_S = 2
WEBS = ("web1", "web2")
# Each worker's STATE_DIR. Two share a machine.
WORKERS = {"worker1": "machine1", "worker2": "machine1", "worker3": "machine2"}
SLOTS = 12
START_WITHIN_S = 60
_SOCKET = ".s.PGSQL.5432"
_FENCE = " AND token = tokens[width_bucket(job_id, job_ids)]"


@dataclass
class Cluster:
    folder: Path
    database_url: str  # Direct, past the relays.
    journal: Journal
    api_token: str = field(default_factory=secrets.token_hex)
    roles: dict[str, Role] = field(default_factory=dict)
    # By who dials: a web's goes to Postgres; a worker's, and the producer's, to any web.
    links: dict[str, Link] = field(default_factory=dict)

    def web_urls(self) -> list[str]:
        return [role.url for role in self.roles.values() if role.url]

    async def dial_a_web(self) -> Streams:
        return await dial_any(self.web_urls())

    async def all_ready(self) -> None:
        async with asyncio.timeout(START_WITHIN_S):
            for role in self.roles.values():
                await role.ready.wait()

    async def crash_postgres(self) -> None:
        """Returns once it has recovered."""
        pid = int((self.folder / "postgres/data/postmaster.pid").read_text().split()[0])
        (server,) = [one for one in psutil.Process().children(recursive=True) if one.pid == pid]
        _kill([server, *server.children()])
        async with asyncio.timeout(START_WITHIN_S):
            while True:
                await asyncio.sleep(0.2)
                with contextlib.suppress(*DATABASE_ERRORS):
                    return await (await asyncpg.connect(self.database_url)).close()

    async def break_fence(self) -> None:
        """From here on, any attempt's report ends whichever attempt holds the job."""
        db = await asyncpg.connect(self.database_url)
        try:
            source = await db.fetchval("SELECT pg_get_functiondef('towline.end_attempts'::regproc)")
            if _FENCE not in source:
                raise RuntimeError(f"towline.end_attempts no longer has{_FENCE}")
            await db.execute(source.replace(_FENCE, ""))
        finally:
            await db.close()

    async def stop(self, names: Iterable[str]) -> None:
        await asyncio.gather(*(self.roles[name].stop(signal.SIGTERM) for name in names))

    def processes_left(self) -> list[psutil.Process]:
        """An orphan has no parent to be found by, but a program's arguments name our journal."""
        found = {one for role in self.roles.values() for one in role.family}
        ours = [str(HERE / "program.sh"), str(self.journal.path)]
        for one in psutil.process_iter(["cmdline"]):
            if (one.info["cmdline"] or [])[1:3] == ours:
                found.add(one)
        return [one for one in found if _is_alive(one)]

    def files_left(self) -> list[Path]:
        return sorted(self.folder.glob("machine*/workers/**/*"))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.asynccontextmanager
async def running_cluster(folder: Path, receiver_url: str) -> AsyncIterator[Cluster]:
    async with contextlib.AsyncExitStack() as stack:
        url = stack.enter_context(embedded_postgres(folder / "postgres"))
        cluster = Cluster(folder, url, Journal(folder / "journal"))
        db = await asyncpg.connect(url)
        await db.execute("CREATE TABLE ledger (job_id bigint)")
        await db.close()
        stack.callback(lambda: _kill(cluster.processes_left()))
        watchdog = stack.enter_context(contextlib.closing(Watchdog()))  # For SIGKILL to us.
        watchdog.start()

        async def add_link(link: Link, path: Path | None = None) -> Link:
            cluster.links[link.name] = await stack.enter_async_context(listening(link, path))
            return link

        def add_role(name: str, **settings: object) -> None:
            settings |= {
                "PATH": os.environ["PATH"],
                "PYTHONPATH": HERE.parent,
                "APP_JOBS": f"{HERE / 'jobs.py'},{HERE / 'jobs.toml'}",
                "WORKER_TOKEN": f"worker-{cluster.api_token}",
                "CHAOS_JOURNAL": cluster.journal.path,
                "CHAOS_WORKER": name,
            }
            environment = {setting: str(value) for setting, value in settings.items()}
            cluster.roles[name] = Role(name, environment, folder, watchdog)

        server = Path(parse_qs(urlsplit(url).query)["host"][0], _SOCKET)
        for name in WEBS:
            # A private socket, since the server asks for no password; in /tmp, to keep it short.
            sockets = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            dial = functools.partial(asyncio.open_unix_connection, str(server))
            await add_link(Link(name, dial), Path(sockets, _SOCKET))
            add_role(
                name,
                DATABASE_URL=url.replace(str(server.parent), sockets),
                PORT=0,
                CHAOS_RECEIVER=receiver_url,
                CHAOS_SECRET=SECRET,
                REQUIRE_HTTPS="false",
                API_TOKEN=cluster.api_token,
                LEASE_SECONDS=LEASE_S,
                STATE_DIR=folder / name,
                STORAGE_DIR=folder / "store",
            )
        for name, machine in WORKERS.items():
            add_role(
                name,
                APP_ROLE="worker",
                WEB_API_BASE=(await add_link(Link(name, cluster.dial_a_web))).url,
                STATE_DIR=folder / machine,
                WORKER_NAME=name,
                WORKER_CONCURRENCY=SLOTS,
                WORKER_GRACE_SECONDS=0.5,  # Some jobs end within it, and some are interrupted.
            )
        await add_link(Link("producer", cluster.dial_a_web))
        async with background(**{name: one.keep_running() for name, one in cluster.roles.items()}):
            await cluster.all_ready()
            yield cluster
