import asyncio
import hashlib
import json
import subprocess
import uuid
import zipfile

import asyncpg
import pytest
from stores import Folder
from support import ROOT, needs, outcomes

from app.errors import StartupError
from app.keys import our_key
from app.queue.database import open_database
from app.queue.migrate import MIGRATIONS

DESCRIBE = """
    SELECT format('%s %s %s', relname, relkind, reloptions) FROM pg_class
    WHERE relnamespace = 'towline'::regnamespace
    UNION ALL SELECT format('%s.%s #%s %s %s %s %s %s', relname, attname, attnum, attcompression,
        format_type(atttypid, atttypmod), attnotnull, attcollation, pg_get_expr(adbin, adrelid))
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE relnamespace = 'towline'::regnamespace AND attnum > 0
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'towline'
    UNION ALL SELECT definition FROM pg_views WHERE schemaname = 'towline'
    UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'towline'::regnamespace
    UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc
    WHERE pronamespace = 'towline'::regnamespace
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT format('%s %s %s', enumtypid::regtype, enumlabel, enumsortorder) FROM pg_enum
    UNION ALL SELECT 'version ' || max(version) FROM towline.migrations
"""


async def open_and_close(url):
    async with open_database(url):
        pass


async def test_migrations_and_schema_sql_build_the_same_database(db, sql, new_database):
    other = await asyncpg.connect(await new_database())
    await other.execute((ROOT / "schema.sql").read_text())
    from_file = {row[0] for row in await other.fetch(DESCRIBE)}
    await other.close()
    assert {row[0] for row in await sql.fetch(DESCRIBE)} == from_file
    assert any("FUNCTION towline.claim" in line for line in from_file)


async def test_nothing_is_made_outside_our_schema(db, sql):
    for catalog, column in (("pg_class", "rel"), ("pg_proc", "pro"), ("pg_type", "typ")):
        query = f"SELECT count(*) FROM {catalog} WHERE {column}namespace = 'public'::regnamespace"
        assert await sql.fetchval(query) == 0


async def test_web_processes_may_start_together(database_url, sql):
    await asyncio.gather(*(open_and_close(database_url) for _ in range(4)))
    versions = await sql.fetchval("SELECT array_agg(version ORDER BY 1) FROM towline.migrations")
    assert versions == sorted(int(file.name[:4]) for file in MIGRATIONS.glob("*.sql"))


async def test_a_database_from_a_later_towline_is_refused(db, sql, database_url):
    await sql.execute("INSERT INTO towline.migrations VALUES (9999)")
    with pytest.raises(StartupError, match=r"version 9999.*upgrade Towline"):
        await open_and_close(database_url)


async def test_a_database_that_cannot_hold_every_script_is_refused(new_database):
    with pytest.raises(StartupError, match="UTF8"):
        await open_and_close(await new_database("ENCODING 'LATIN1' TEMPLATE template0"))


async def test_a_database_that_is_not_there_is_named(postgres_url):
    with pytest.raises(StartupError, match=r'DATABASE_URL.*"nowhere" does not exist'):
        await open_and_close(postgres_url.replace("/postgres?", "/nowhere?"))


@needs("uv")
def test_the_wheel_ships_the_sql(tmp_path):
    subprocess.run(["uv", "build", "--quiet", "--wheel", "-o", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wheel.read("app/queue/schema.sql") == (ROOT / "schema.sql").read_bytes()
        migrations = {f"app/queue/migrations/{file.name}" for file in MIGRATIONS.iterdir()}
        assert {
            *migrations,
            "app/jobs/sample.toml",
            "app/jobs/laravel_child.php",
            "app/py.typed",
        } <= set(wheel.namelist())


async def test_what_the_first_release_stored_opens_whole(both, sql):
    await sql.execute((MIGRATIONS / "0001_queue.sql").read_text())
    await sql.execute(
        """
        INSERT INTO towline.migrations VALUES (1);
        SELECT towline.enqueue('{echo}', '{default}', '{5}', '{3}', '{600}', NULL, '{a,b,c,d,e}',
                               NULL, '{0,0,0,0,9999}', NULL, '{1,2,3,4,5}');
        SELECT towline.claim('{echo}', '{1}', NULL, 3, 3, 1000, '{}', 7, 1, 0, 'old', NULL);
        SELECT towline.end_attempts('{1,2}', '{7,7}', '{done,failed}', '{11,NULL}', '{NULL,oops}',
                                    NULL);
        UPDATE towline.finished SET finished_at = now() - interval '1 year';
        """
    )
    async with both(lease_seconds=0.5) as client:
        jobs = [await client.wait(job_id, timeout=10) for job_id in (1, 2, 3, 4)]
        assert [(job.status, job.payload, job.result, job.error) for job in jobs] == [
            ("done", 1, 11, None),
            ("failed", 2, None, "oops"),
            ("done", 3, 3, None),
            ("done", 4, 4, None),
        ]
        assert (await client.get(5)).run_at and await client.enqueue("echo", key="a") == 1


async def test_what_the_second_release_stored_opens_whole(both, sql, state_dir):
    for file in sorted(MIGRATIONS.glob("000[12]_*.sql")):
        await sql.execute(file.read_text())
    file_id, sha256 = uuid.uuid4(), hashlib.sha256(b"kept").hexdigest()
    Folder(state_dir / "files").put(our_key(file_id), b"kept")
    given = {"inputs": {"source": {"name": "a", "id": str(file_id), "size": 4, "sha256": sha256}}}
    await sql.execute(
        f"""
        INSERT INTO towline.migrations VALUES (1), (2);
        INSERT INTO towline.files (id, size, ours, key, name, role, sha256)
        VALUES ('{file_id}', 4, true, '{our_key(file_id)}', 'a', 'upload', '{sha256}');
        SELECT towline.enqueue('{{echo}}', '{{default}}', '{{5}}', '{{3}}', '{{600}}', NULL, NULL,
                               NULL, NULL, NULL, NULL, '{{a,b,c,d}}', '{{1,2,3,4}}');
        SELECT towline.claim('{{echo}}', '{{1}}', NULL, 4, 4, 99, '{{}}', 7, 1, 0, 'old', NULL);
        SELECT towline.end_attempts('{{1,2}}', '{{7,7}}', '{{done,failed}}', '{{11,NULL}}',
                                    '{{NULL,oops}}', NULL);
        SELECT towline.release('{{3}}', '{{7}}', 'lost', '{{silent}}', 0);
        SELECT towline.enqueue('{{file.copy}}', '{{default}}', '{{5}}', '{{3}}', '{{600}}', NULL,
                               NULL, NULL, NULL, NULL, ARRAY['{json.dumps(given)}'], NULL,
                               ARRAY['{{}}']);
        SELECT towline.hub_accept('k', 'app', '/app', 'default', 'Mail', 1, 60, '{{0}}', 0, '6', 9)
        """
    )
    async with both(lease_seconds=0.5) as client:
        jobs = [await client.wait(job_id, timeout=10) for job_id in (1, 2, 3, 4, 5)]
        assert [(job.name, outcomes(job), job.result) for job in jobs[:4]] == [
            ("a", ["done"], 11),
            ("b", ["failed"], None),
            ("c", ["lost", "done"], 3),
            ("d", ["lost", "done"], 4),
        ]
        assert [one.size for one in jobs[4].files.values()] == [4]
        assert [(one.slug, one.due) for one in await client.envs()] == [("app", 1)]
        assert [job.id for job in (await client.jobs(status="done")).jobs] == [5, 4, 3, 1]
        counts = (await client.stats()).jobs
        assert (counts["done"], counts["failed"], counts["queued"]) == (4, 1, 1)
