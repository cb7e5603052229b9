import asyncio
import os

import asyncpg
import pytest
from support import until


async def test_a_job_is_there_only_if_its_transaction_commits(both_in_office, sql, crm):
    call = "SELECT towline.enqueue('echo', $1, key => 'k', notify => 'crm', meta => '7')"
    async with both_in_office() as client:
        with pytest.raises(ZeroDivisionError):
            async with sql.transaction():
                await sql.fetchval(call, "1")
                raise ZeroDivisionError
        assert (await client.jobs()).jobs == [] and await sql.fetch("TABLE towline.links") == []
        async with sql.transaction():
            job_id = await sql.fetchval(call, '{"nul": "\\u0000", "big": 100000000000000000000}')
            assert await sql.fetchval("SHOW lock_timeout") == "0"
            assert await sql.fetchval(call, "2") == job_id
            assert (await client.jobs()).jobs == []
        job = await client.wait(job_id, timeout=15)
        assert (job.result, job.meta, job.max_attempts) == ({"nul": "\0", "big": 10**20}, 7, 3)
        assert await client.enqueue("echo", key="k") == job_id
        await until(lambda: crm.received)


async def test_a_repeat_waits_for_the_transaction_that_has_its_key(
    start_web, office, sql, database_url
):
    other, call = await asyncpg.connect(database_url), "SELECT towline.enqueue('noop', key => 'k')"
    async with start_web(**office()):
        async with sql.transaction():
            first_id = await sql.fetchval(call)
            repeat = asyncio.create_task(other.fetchval(call))
            await asyncio.sleep(0.2)
        assert await repeat == first_id
    await other.close()


async def test_it_needs_no_web_and_takes_the_apps_own_files(both_in_office, disk, sql):
    settings = disk.settings | {"storage_prefixes": "docs"}
    async with both_in_office(**settings):
        disk.put("docs/in.txt", b"small")
    job_id = await sql.fetchval(
        """SELECT towline.enqueue('file.upper', files => '{"source": "docs/in.txt"}',
                                  save_to => '{"upper": null, "upper": "docs/out.txt"}')"""
    )
    async with both_in_office(**settings) as client:
        assert (await client.wait(job_id, timeout=15)).status == "done"
    assert disk.get("docs/out.txt") == b"SMALL"


async def test_a_role_needs_the_grant_and_nothing_else(start_web, office, sql):
    role = f"app_{os.urandom(4).hex()}"
    async with start_web(**office()):
        await sql.execute(f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA towline TO {role}")
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await sql.execute(f"SET ROLE {role}; SELECT towline.enqueue('noop')")
        await sql.execute(f"GRANT EXECUTE ON FUNCTION towline.enqueue TO {role}; SET ROLE {role}")
        assert await sql.fetchval("SELECT towline.enqueue('noop')") == 1
        for query in ("TABLE towline.jobs", "SELECT towline.cancel(1, NULL)"):
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await sql.execute(query)


async def test_what_the_route_would_refuse_is_refused(start_web, office, sql):
    cases = {
        "'nop'": "type 'nop' is not in",
        "NULL": "type NULL is not in",
        "'send:crm'": "is not in the web's",
        "'laravel.job'": "is not in the web's",
        "'noop', priority => 256": "priority must be",
        "'noop', max_attempts => 0": "max_attempts must be",
        "'noop', delay => -1": "delay must be",
        "'noop', delay => 'NaN'": "delay must be",
        "'noop', timeout => 'NaN'": "timeout must be",
        "'noop', run_at => 'infinity'": "run_at must be",
        "'noop', delay => 1, run_at => now()": "cannot be given with",
        "'noop', queue => ''": "queue must be 1 to 200",
        "'noop', key => repeat('k', 201)": "key must be 1 to 200",
        "'noop', name => E'a\\nb'": "name must be 1 to 200",
        "'noop', notify => 'cmr'": "not a destination",
        "'noop', to_json(repeat('x', 2000))": "payload is over the limit of 2000",
        "'noop', meta => (repeat('[', 65) || repeat(']', 65))::json": "meta is nested more than 64",
        "'noop', '\"\\ud800\"'": "surrogate|Unicode|json",
        "'file.upper'": "files.source is missing",
        '\'noop\', save_to => \'{"a": "docs/x", "a": null}\'': "STORAGE_PREFIXES",
        "'noop', files => '[]'": "must be an object",
        "'noop', files => '{\"a\": \"secrets/x\"}'": "STORAGE_PREFIXES",
        "'noop', files => '{\"a\": null}'": "STORAGE_PREFIXES",
        "'noop', save_to => '{\"a\": \"docs/../x\"}'": "plain path",
        "'noop', files => json_build_object('a', 'docs/' || repeat('é', 128))": "255 bytes between",
        "'noop', save_to => json_build_object('a', 'docs/x', 'b', 'docs/x')": "of another output",
        "'noop', files => '{\"../a\": \"docs/x\"}'": "must be named",
    }
    async with start_web(**office(max_payload_bytes=2000, storage_prefixes="docs")) as web:
        for arguments, error in cases.items():
            with pytest.raises(asyncpg.DataError, match=error):
                await sql.fetchval(f"SELECT towline.enqueue({arguments})")
        assert (await web.client.jobs()).jobs == []
        await sql.fetchval(
            "SELECT towline.enqueue('noop', (repeat('[', 64) || repeat(']', 64))::json)"
        )
