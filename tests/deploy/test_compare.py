import asyncpg
import pytest
from deploy_support import free_port, towline, write_env

from app.comparison import Row, compare
from app.errors import StartupError

TABLES = """
CREATE SCHEMA shop;
CREATE TABLE shop."Order; items" (id serial);
CREATE TABLE events (day integer) PARTITION BY LIST (day);
CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1);
CREATE MATERIALIZED VIEW unfilled AS SELECT 1 WITH NO DATA;
INSERT INTO shop."Order; items" DEFAULT VALUES;
INSERT INTO events VALUES (1), (1);
"""


@pytest.fixture
async def twins(new_database, database_url, sql):
    """Two databases with the same rows. `sql` is on the second."""
    old = await new_database()
    async with asyncpg.create_pool(old, min_size=1, max_size=1) as pool:
        await pool.execute(TABLES)
    await sql.execute(TABLES)
    return old, database_url


@pytest.mark.parametrize(
    ("change", "row"),
    [
        ("INSERT INTO events VALUES (1)", Row("public.events_1", 2, 3)),
        ("DROP TABLE events_1", Row("public.events_1", 2, None)),
        ("CREATE TABLE extra ()", Row("public.extra", None, 0)),
        (
            'ALTER SEQUENCE shop."Order; items_id_seq" RESTART',
            Row('shop."Order; items_id_seq"', 1, 0),
        ),
    ],
)
async def test_each_kind_of_difference_is_found(twins, sql, change, row):
    assert (await compare(*twins, checksums=False)).same
    await sql.execute(change)
    found = await compare(*twins, checksums=False)
    assert not found.same and [one for one in found.tables if one.old != one.new] == [row]


async def test_the_exit_code_and_the_table(twins, sql, tmp_path):
    assert "Files: not checked" in (await towline("compare", *twins, cwd=tmp_path)).out
    await sql.execute("TRUNCATE events")
    lines = (await towline("compare", *twins, cwd=tmp_path, expect=1)).out.splitlines()
    assert ["public.events_1", "2", "0", "DIFFERS"] in map(str.split, lines)
    for bad in "postgresql://u:hunter2@127.0.0.1:{}/x", "mysql://u:hunter2@127.0.0.1:{}/x":
        done = await towline("compare", twins[0], bad.format(free_port()), cwd=tmp_path, expect=4)
        assert "NEW: " in done.err and "hunter2" not in done.err


async def test_what_could_only_pass_is_refused(twins, new_database, sql):
    old, new = twins
    with pytest.raises(StartupError, match="same database"):
        await compare(old, f"{old}&application_name=other", checksums=False)
    with pytest.raises(StartupError, match="no table"):
        await compare(await new_database(), await new_database(), checksums=False)
    role = await sql.fetchval("SELECT current_database() || '_reader'")
    await sql.execute(f"CREATE ROLE {role} LOGIN IN ROLE pg_read_all_data")
    await sql.execute("ALTER TABLE events_1 ENABLE ROW LEVEL SECURITY")
    with pytest.raises(StartupError, match="row-level security"):
        await compare(old, new.replace("postgres@", f"{role}@"), checksums=False)
    await sql.execute(f"DROP ROLE {role}")


async def test_the_store_must_have_every_file(start_web, disk, database_url, state_dir, tmp_path):
    disk.put("docs/input", b"the user's own")
    async with start_web(storage_prefixes="docs", **disk.settings) as web:
        ids = [(await web.client.upload(b"content", "name")).id for _ in range(4)]
        await web.client.enqueue("file.copy", files={"source": {"key": "docs/input"}})
    env = write_env(tmp_path, database_url=database_url, state_dir=state_dir, **disk.settings)

    async def faults(checksums):
        found = await compare(None, str(env / ".env"), checksums=checksums)
        assert found.files.checked == 5 and found.same != bool(found.files.faults)
        return found.files.faults

    assert await faults(checksums=True) == {}
    gone, short, changed, _ = (f"towline/files/{one[:2]}/{one}" for one in ids)
    disk.delete(gone), disk.delete("docs/input")
    disk.put(short, b"con"), disk.put(changed, b"CONTENT")
    by_size = {gone: "is missing", "docs/input": "is missing", short: "has 3 bytes, not 7"}
    assert await faults(checksums=False) == by_size
    assert await faults(checksums=True) == by_size | {changed: "has other content"}
