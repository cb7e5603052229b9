import asyncio
import shutil
import stat
from urllib.parse import parse_qs, urlsplit

import asyncpg
import psutil
import pytest
from deploy_support import command, free_port, shell_blocks, stopping, towline, write_env
from rig.receiver import receiving
from support import API_TOKEN, TOWLINE, needs, until

from app.client import Client
from app.queue import backup
from app.queue.database import open_database
from app.queue.embedded import embedded_postgres, url_if_running

pytestmark = needs("pg_dump", "pg_restore")
JOBS = """
[jobs.foreign]
[destinations.crm]
url = "{0}/crm"
[destinations.chat]
url = "{0}/chat"
"""


@needs("rclone", "openssl")
async def test_the_manuals_backup_and_restore_repeat_only_what_is_chosen(processes, tmp_path):
    port, disk = free_port(), tmp_path / "disk"
    disk.mkdir()
    settings = {"database_url": "embedded", "state_dir": "state", "require_https": False}
    host = write_env(tmp_path / "host", port=port, api_token=API_TOKEN, **settings)

    async def follow(heading, **variables):
        (block,) = shell_blocks("backup.md", heading)
        env = {"BACKUP": disk, "HOME": tmp_path, **variables}
        return (await command("sh", "-ec", block, cwd=host, env=env)).out

    async def start_web():
        web = await processes.start(TOWLINE, "run", env={}, cwd=host)
        await web.says("serving on")
        return stopping(web)

    async with receiving() as receiver, Client(f"http://127.0.0.1:{port}", API_TOKEN) as client:
        (host / "jobs.toml").write_text(JOBS.format(receiver.url))
        async with await start_web():
            file = await client.upload(b"content", "name")
            for destination in "crm", "chat":
                await client.pause(type=f"send:{destination}")
                await client.cancel(await client.enqueue("foreign", notify=destination))
            await follow("Backing up")
            for destination in "crm", "chat":
                await client.resume(type=f"send:{destination}")
            await until(lambda: len(receiver.received) == 2)
            after_the_backup = await client.enqueue("foreign")
        (dump,) = disk.glob("*.dump")
        assert stat.S_IMODE(dump.stat().st_mode) == 0o600
        shutil.rmtree(host / "state")

        said = await follow("Restoring", DUMP=dump)
        assert "send:crm" in said and "1 checked, 0 wrong" in said
        async with await start_web():
            sql = await asyncpg.connect(url_if_running(host / "state/postgres"))
            await sql.execute("DELETE FROM towline.pauses")  # Now only being down holds them.
            await sql.close()
            await follow("Not doing things twice")
            await until(lambda: len(receiver.received) == 3)
            (to_crm,) = (await client.jobs(type="send:crm")).jobs
            assert to_crm.status == "cancelled"
            assert await client.enqueue("foreign") > after_the_backup
            assert (await client.download(file.id, tmp_path / "file")).read_text() == "content"
    first, again = (one.id for one in receiver.received if one.path.endswith("chat"))
    assert first == again and len(receiver.received) == 3


async def test_missed_ticks_are_dropped_unless_exact(db, sql, database_url, new_database, tmp_path):
    await sql.execute("INSERT INTO towline.schedules VALUES ('nightly', '0 1 * * *', 'UTC', now())")
    await towline("backup", "dump", cwd=tmp_path, env={"DATABASE_URL": database_url})
    for options, ticks_and_downs in ((), (0, 1)), (("--exact",), (1, 0)):
        url = await new_database()
        await towline("restore", "dump", *options, cwd=tmp_path, env={"DATABASE_URL": url})
        async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
            count = "(SELECT count(*) FROM towline.{})".format
            row = await pool.fetchrow(f"SELECT {count('schedules')}, {count('maintenance')}")
        assert tuple(row) == ticks_and_downs


async def test_a_restore_opens_no_function_to_everyone(db, database_url, new_database, tmp_path):
    url = await new_database()
    await towline("backup", "dump", cwd=tmp_path, env={"DATABASE_URL": database_url})
    await towline("restore", "dump", "--exact", cwd=tmp_path, env={"DATABASE_URL": url})
    query = """
        SELECT array_agg(has_function_privilege('public', oid, 'EXECUTE'))
        FROM pg_proc WHERE prosecdef AND pronamespace = 'towline'::regnamespace
    """
    async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
        assert await pool.fetchval(query) == [False]


async def test_nothing_is_lost_to_a_mistake(db, database_url, new_database, tmp_path):
    empty = await new_database()

    async def refusal(*argv, url=database_url):
        env = {"DATABASE_URL": url, "STATE_DIR": tmp_path / "state"}
        done = await towline(*argv, cwd=tmp_path, env=env, expect=None)
        assert done.code in (1, 4) and "Traceback" not in done.err
        return done.err

    await towline("backup", "dump", cwd=tmp_path, env={"DATABASE_URL": database_url})
    whole = (tmp_path / "dump").read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-100])
    (tmp_path / "text").write_text("-- PostgreSQL database dump")
    assert "exists" in await refusal("backup", "dump")
    assert "no Towline tables" in await refusal("backup", "other", url=empty)
    assert "no embedded Postgres" in await refusal("backup", "other", url="embedded")
    assert "no folder absent" in await refusal("backup", "absent/other")
    assert "not empty" in await refusal("restore", "dump")
    assert "pg_dump -Fc" in await refusal("restore", "text", url=empty)
    assert "nothing was kept" in await refusal("restore", "cut", url=empty)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "dump", "text"]
    assert (tmp_path / "dump").read_bytes() == whole
    await towline("restore", "dump", cwd=tmp_path, env={"DATABASE_URL": empty})


@pytest.fixture(scope="module")
def own_postgres(tmp_path_factory):
    with embedded_postgres(folder := tmp_path_factory.mktemp("postgres")) as url:
        yield folder, url


@pytest.mark.parametrize(
    "form", ["locked:hunter2%40@/postgres?host={}", "locked@/postgres?password=hunter2%40&host={}"]
)
async def test_a_password_gets_to_pg_dump_and_not_into_its_arguments(own_postgres, tmp_path, form):
    folder, url = own_postgres
    async with open_database(url):
        sql = await asyncpg.connect(url)
    await sql.execute("DROP ROLE IF EXISTS locked")
    await sql.execute("CREATE ROLE locked SUPERUSER LOGIN PASSWORD 'hunter2@'")
    rules = "local all locked scram-sha-256\nlocal all all trust\n"
    (folder / "data/pg_hba.conf").write_text(rules)
    await sql.execute("SELECT pg_reload_conf()")
    locked = "postgresql://" + form.format(*parse_qs(urlsplit(url).query)["host"])
    async with sql.transaction():
        await sql.execute("LOCK towline.jobs")
        dumping = asyncio.create_task(backup.dump(locked, tmp_path / "dump"))
        await until(lambda: sql.fetchval("SELECT true FROM pg_locks WHERE NOT granted"))
        (child,) = [one for one in psutil.Process().children() if one.name() == "pg_dump"]
        assert "hunter2" not in " ".join(child.cmdline())
    await dumping
    await sql.close()
    assert (tmp_path / "dump").stat().st_size
