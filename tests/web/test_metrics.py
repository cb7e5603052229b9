import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families
from support import ROOT, http, needs, run

from app.client import NewJob
from app.queue import upkeep

ADMIN = "admin-secret"
RULES = ROOT / "ops/prometheus/alerts.yml"


async def scrape(url):
    got = await http(url, "GET", "/metrics", token=ADMIN)
    assert got.status == 200, got.text
    return got.text


def samples(text):
    return {
        (one.name, *one.labels.values()): one.value
        for family in text_string_to_metric_families(text)
        for one in family.samples
    }


async def test_it_needs_the_admins_token_or_a_readers(start_web):
    async with start_web(admin_token=ADMIN) as web:
        assert (await web.get("/metrics", token="")).status == 401
        assert (await web.get("/metrics")).status == 403
        made = await web.post("/v1/tokens", {"name": "prometheus", "kind": "reader"}, token=ADMIN)
        assert (await web.get("/metrics", token=made.json["token"])).status == 200
        await http(web.url, "DELETE", "/v1/tokens/prometheus", token=ADMIN)
        assert (await web.get("/metrics", token=made.json["token"])).status == 401


async def test_it_shows_maintenance(start_web):
    async with start_web(admin_token=ADMIN) as web:
        for path, value in (("/v1/down", 1), ("/v1/up", 0)):
            await web.post(path, token=ADMIN)
            assert samples(await scrape(web.url))["towline_maintenance",] == value


async def test_every_web_gives_the_same_true_figures(start_web, sql):
    async with start_web(admin_token=ADMIN) as one, start_web(admin_token=ADMIN) as other:
        await one.client.enqueue_many([NewJob("noop", queue='a"\\ก')] * 3 + [NewJob("echo")])
        await one.client.enqueue("noop", delay=600)
        await other.client.cancel(await other.client.enqueue("noop"))
        assert await other.claim(types=["echo"])
        await sql.execute("UPDATE towline.jobs SET created_at = now() - interval '1 hour'")
        for web in (one, other):
            found = samples(await scrape(web.url))
            assert 3600 <= found["towline_oldest_ready_job_seconds",] < 3700
            assert found.items() >= {
                (("towline_jobs_ready", "noop"), 3),
                (("towline_jobs_ready", "echo"), 0),
                (("towline_jobs_running", "echo"), 1),
                (("towline_queue_jobs_ready", 'a"\\ก'), 3),
                (("towline_jobs_scheduled",), 1),
                (("towline_jobs_ended_total", "cancelled"), 1),
            }


async def test_users_names_cannot_multiply_the_series(start_web, sql):
    async with start_web(admin_token=ADMIN) as web:
        await web.client.enqueue_many(NewJob("noop", queue=f"q{n}") for n in range(500))
        await sql.execute("INSERT INTO towline.workers SELECT n, n FROM generate_series(1, 500) n")
        found = samples(await scrape(web.url))
    queues = [jobs for key, jobs in found.items() if key[0] == "towline_queue_jobs_ready"]
    assert (len(queues), sum(queues)) == (51, 500)
    assert sum(key[0] == "towline_worker_up" for key in found) == 50
    assert found["towline_workers_online",] == 500


async def test_the_total_never_falls(both, db, sql):
    async with both(admin_token=ADMIN) as client:
        await run(client, "noop")
        await upkeep.prune(db, 0, 10, 0, 0)
        await sql.execute(
            "INSERT INTO towline.tallies SELECT 'done', 0 FROM generate_series(1, 200)"
        )
        await upkeep.fold_tallies(db)
        found = samples(await scrape(client.url))
    assert await sql.fetchval("SELECT count(*) FROM towline.tallies") == 2
    assert (found["towline_jobs_ended_total", "done"], found["towline_jobs_kept", "done"]) == (1, 0)


async def test_the_rules_and_the_docs_name_real_metrics(both):
    async with both(admin_token=ADMIN) as client:
        real = {name for name, *_ in samples(await scrape(client.url))}
    in_rules = set(re.findall(r"towline_\w+", RULES.read_text()))
    assert in_rules and in_rules <= real
    assert set(re.findall(r"towline_\w+", (ROOT / "docs/monitoring.md").read_text())) == real


@needs("promtool")
async def test_promtool_approves(both):
    async with both(admin_token=ADMIN) as client:
        text = await scrape(client.url)
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    subprocess.run(["promtool", "test", "rules", RULES.with_stem("alerts_test")], check=True)
