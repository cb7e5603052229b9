import os
import subprocess
import zipfile
from urllib.parse import unquote

import pytest
from hub_support import bare_app, body, post
from stores import Folder
from support import ROOT, becomes, needs, working
from visitor import ADMIN_TOKEN, Visitor, cookie_of, fail, words

from app.client import NewJob
from app.spans import duration
from app.web.dashboard import actions, charts
from app.web.dashboard.rendering import compact


def notice(answer):
    assert answer.status == 303, words(answer)
    return unquote(cookie_of(answer).partition("=")[2])


async def test_the_overview_says_what_is_wrong_until_it_is_mended(web, visitor):
    assert "No worker has connected yet" in await visitor.reads("/")
    job_id = await web.client.enqueue("flaky", {"works_on": 2}, max_attempts=1)
    assert "1 flaky job queued" in await visitor.reads("/")
    assert "Waiting: no online worker runs flaky" in await visitor.reads(f"/jobs/{job_id}")
    async with working(web.url):
        await visitor.waits_for("/", "1 job failed in the last 24 hours 1 flaky")
        for period in ("hour", "day", "week"):
            await visitor.waits_for(f"/?period={period}", "0 done 1 failed 0 cancelled")
        assert "0 done 0 failed" in await visitor.reads("/?type=echo")
        await visitor.post("/do/pause", scope="type", name="flaky")
        await visitor.post("/do/retry", id=job_id)
        text = await visitor.reads("/")
        assert "All is well" in text and "The type flaky is paused" in text


async def test_a_worker_shows_what_it_runs_and_where_it_differs(web, visitor, tmp_path):
    (own := tmp_path / "own.toml").write_text('[jobs.cat]\nrun = ["sleep", "60"]')
    async with working(web.url, app_jobs=own, worker_name="attic"):
        await becomes(web.client, job_id := await web.client.enqueue("cat"), "running")
        await visitor.waits_for("/workers", "Its definition of cat differs")
        text = await visitor.reads("/workers")
        assert "attic online" in text and "1 of 4 slots" in text and f"cat {job_id}" in text
        assert "attic defines 1 type unlike the web" in await visitor.reads("/")


async def test_files_download_and_never_open_as_pages(both, disk):
    content = b"<script>alert(1)</script>"
    async with both(admin_token=ADMIN_TOKEN, **disk.settings) as client:
        visitor, file = await Visitor.signed_in(client.url), await client.upload(content, "a.html")
        job_id = await client.enqueue("file.copy", files={"source": file.id})
        await client.wait(job_id)
        for path in (f"/jobs/{job_id}/inputs/source", f"/jobs/{job_id}/outputs/copy"):
            assert f'href="{path}"' in (await visitor.get(f"/jobs/{job_id}")).text
            answer = await visitor.get(path)
            assert answer.body == content
            assert answer.headers["Content-Type"] == "application/octet-stream"
            assert answer.headers["Content-Disposition"].startswith("attachment")
        assert (await visitor.get(f"/jobs/{job_id}/outputs/source")).status == 404


async def test_an_input_at_the_users_own_key_downloads(start_web, state_dir):
    (state_dir / "files/docs").mkdir(parents=True)
    (state_dir / "files/docs/7.pdf").write_bytes(b"seven")
    settings = {"storage_prefixes": "docs", **Folder(state_dir / "files").settings}
    async with start_web(admin_token=ADMIN_TOKEN, **settings) as web:
        job_id = await web.client.enqueue("file.copy", files={"source": {"key": "docs/7.pdf"}})
        visitor = await Visitor.signed_in(web.url)
        assert (await visitor.get(f"/jobs/{job_id}/inputs/source")).body == b"seven"


async def test_a_saved_output_downloads_after_a_move_of_the_store(start_web, state_dir):
    settings = {"storage_prefixes": "out", **Folder(state_dir / "files").settings}
    async with start_web(admin_token=ADMIN_TOKEN, **settings) as web, working(web.url):
        files = {"source": (await web.client.upload(b"seven")).id}
        job_id = await web.client.enqueue("file.copy", files=files, save_to={"copy": "out/7"})
        assert (await web.client.wait(job_id, timeout=20)).status == "done"
        visitor = await Visitor.signed_in(web.url)
        os.utime(state_dir / "files/out/7", (1, 1))
        assert (await visitor.get(f"/jobs/{job_id}/outputs/copy")).body == b"seven"
        (state_dir / "files/out/7").write_bytes(b"eight")
        assert (await visitor.get(f"/jobs/{job_id}/outputs/copy")).status == 409


async def test_a_wide_payload_is_cut_on_the_page_and_whole_in_its_download(web, visitor):
    payload = {"text": "ก" * 2_700_000, "big": 2**70}
    job_id = await web.client.enqueue("echo", payload)
    page = await visitor.get(f"/jobs/{job_id}")
    assert len(page.body) < 50_000 and "This is the start of 7.7 MiB" in words(page)
    assert (await visitor.get(f"/jobs/{job_id}/payload.json")).json == payload


async def test_an_error_is_shown_without_its_terminal_codes(web, visitor):
    job_id = await fail(web, "\x1b[31mno \x1b]8;;file:///a\x1b\\such\x1b]8;;\a file\x1b[0m")
    for path in ("/", "/jobs", f"/jobs/{job_id}"):
        assert " no such file " in await visitor.reads(path) + " "


def test_a_point_with_no_neighbour_is_a_dot():
    one = charts.Spread(1, 2)
    lines = charts.Lines([(None, spread) for spread in (one, None, one, one, None, one)], one, 2)
    assert lines.dots("median_s") == "M0.5 50.0h0M5.5 50.0h0"


async def test_acting_on_all_keeps_to_the_filter_the_bound_and_what_was_seen(
    web, visitor, monkeypatch
):
    monkeypatch.setattr(actions, "MOST_AT_ONCE", 120)
    ids = await web.client.enqueue_many([NewJob("echo", queue=q) for q in "ab" * 150])
    await web.client.enqueue("echo", queue="a")
    chosen = {"all": 1, "status": "queued", "queue": "a"}
    answer = await visitor.post("/do/cancel", **chosen, before=ids[-1] + 1)
    assert notice(answer) == "Cancelled 120 jobs. The rest are below."
    assert answer.headers["Location"] == f"/jobs?status=queued&queue=a&before={ids[60]}"
    assert (
        notice(await visitor.post("/do/cancel", **chosen, before=ids[60])) == "Cancelled 30 jobs."
    )
    cancelled = await web.client.jobs(status="cancelled", limit=1000)
    assert [job.id for job in reversed(cancelled.jobs)] == ids[::2]
    assert (await visitor.post("/do/cancel", all=1, before=ids[-1])).status == 422


async def test_a_job_that_cannot_be_retried_does_not_stop_the_others(web, visitor):
    failed, queued = await fail(web), await web.client.enqueue("echo")
    said = notice(await visitor.post("/do/retry", id=[queued, failed]))
    assert said.startswith(f"Retried 1 job. Skipped 1: job {queued} is queued; only a failed")
    assert (await web.client.get(failed)).status == "queued"


async def test_an_environment_is_held_and_resumed(web, visitor):
    await visitor.post("/do/pause", scope="environment", name="pr-7")
    assert [(env.slug, env.held) for env in await web.client.envs()] == [("pr-7", True)]
    assert "pr-7 held" in await visitor.reads("/environments")
    await visitor.post("/do/resume", scope="environment", name="pr-7")
    assert not (await web.client.envs())[0].held


async def test_a_mistake_in_an_address_or_a_form_is_explained(visitor):
    for path, status, text in [
        ("/jobs?status=lost", 422, "status must be queued, running"),
        ("/jobs?type=%00", 422, "type must be"),
        (f"/jobs?before={2**64}", 422, "before must be"),
        ("/jobs?id=seven", 404, "no job"),
        ("/jobs/404", 404, "RETENTION_DAYS"),
        ("/?period=year", 422, "hour, day or week"),
        ("/static/..%2Fdoor.py", 404, "no such file"),
    ]:
        answer = await visitor.get(path)
        assert (answer.status, text in words(answer)) == (status, True), path
    assert (await visitor.get("/jobs?id=+%2312+")).headers["Location"] == "/jobs/12"
    assert "echo" in words(await visitor.post("/do/pause", scope="type", name="ecko"))
    assert (await visitor.post("/do/pause", scope="queue", name="\0")).status == 422


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0 ms"), (0.9996, "1 s"), (59.6, "1 min"), (125, "2 min 5 s"), (90000, "1 d 1 h")],
)
def test_durations_read_well(seconds, text):
    assert duration(seconds) == text


def test_large_numbers_read_well():
    assert [compact(n) for n in (0, 600, 1500, 999_999)] == ["0", "600", "1.5k", "1M"]


@needs("uv")
def test_the_wheel_ships_the_templates_and_static_files(tmp_path):
    subprocess.run(["uv", "build", "--quiet", "--wheel", "-o", tmp_path], cwd=ROOT, check=True)
    wanted = {str(file.relative_to(ROOT)) for file in ROOT.glob("app/web/dashboard/[st]*/*")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "app/web/dashboard/static/live.js" in wanted <= set(wheel.namelist())


async def test_a_hub_at_the_root_shares_the_path_of_the_jobs_page(start_web, tmp_path):
    hub = {"queue_worker_token": "hub", "queue_worker_allowed_root": tmp_path}
    async with start_web(admin_token=ADMIN_TOKEN, queue_worker_route_prefix="/", **hub) as web:
        assert "No jobs yet" in await (await Visitor.signed_in(web.url)).reads("/jobs")
        posted = await post(web.url, body(bare_app(tmp_path / "pr-1")), "hub", "/jobs")
        assert posted.status == 202
