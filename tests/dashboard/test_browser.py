"""The dashboard in headless Chromium."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect
from support import needs, run, working
from visitor import ADMIN_TOKEN, NASTY, fail

from app.client import NewJob
from app.web.dashboard.passes import sign_in_link

pytestmark = needs("chromium")
expect.set_options(timeout=15_000)
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture
async def stranger():
    """A page that must end with no script error and nothing blocked by the content policy."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        )
        page = await browser.new_page(timezone_id="Asia/Bangkok", locale="en-GB")
        complaints = []
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: complaints.append(message.text))
        yield page
        await browser.close()
    assert [one for one in complaints if "Failed to load resource" not in one] == []


@pytest.fixture
async def page(stranger, web):
    await stranger.request.post(f"{web.url}/sign-in", form={"token": ADMIN_TOKEN})
    return stranger


async def refresh(page):
    """As when its tab comes to the front."""
    async with page.expect_response(lambda got: "towline-refresh" in got.request.headers):
        await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_signing_in_by_token_and_by_link_and_out(stranger, web):
    page = stranger
    await page.goto(f"{web.url}/jobs?status=failed&queue=a%26b")
    for token in ("wrong", ADMIN_TOKEN):
        await page.get_by_label("ADMIN_TOKEN").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_have_count(int(token == "wrong"))
    await expect(page).to_have_url(f"{web.url}/jobs?status=failed&queue=a%26b")
    assert await page.evaluate("document.cookie") == ""
    await button(page, "Sign out").click()
    await page.goto(web.url)
    await expect(page).to_have_url(f"{web.url}/sign-in")

    link, asked = sign_in_link(web.url, ADMIN_TOKEN), []
    page.on("request", lambda request: asked.append(request.url))
    for _ in range(2):  # The second time, it is signed in already.
        await page.goto("about:blank")
        await page.goto(link)
        await expect(page).to_have_url(f"{web.url}/")
    assert ADMIN_TOKEN not in link and not any(link.partition("#")[2] in url for url in asked)


async def test_filters_live_in_the_url_and_bulk_actions_keep_to_them(page, web):
    mail = [await fail(web, queue="mail") for _ in range(4)]
    other = await fail(web)
    await page.goto(f"{web.url}/jobs")
    await page.get_by_role("link", name="Failed 5").click()
    await page.get_by_label("Queue").fill("mail")
    await page.keyboard.press("Enter")
    await expect(page).to_have_url(f"{web.url}/jobs?status=failed&queue=mail")
    await expect(button(page, "Retry ticked")).to_be_disabled()
    for job_id in mail[:2]:
        await page.get_by_label(f"Job {job_id}").check()
    await button(page, "Retry ticked").click()
    await expect(page.locator("#notice")).to_have_text("Retried 2 jobs.")

    page.once("dialog", lambda dialog: dialog.dismiss())
    await button(page, "Retry all 2").click()
    assert (await web.client.stats()).jobs["failed"] == 3
    page.once("dialog", lambda dialog: dialog.accept())
    await button(page, "Retry all 2").click()
    await expect(page.get_by_text("No job matches")).to_be_visible()
    assert [job.id for job in (await web.client.jobs(status="failed")).jobs] == [other]

    await page.get_by_role("link", name="Queued 4").click()
    await page.get_by_label("Tick all").check()
    await button(page, "Cancel ticked").click()
    await expect(page.locator("#notice")).to_have_text("Cancelled 4 jobs.")
    await page.reload()
    await expect(page.locator("#notice")).to_have_count(0)


async def test_a_refresh_keeps_scroll_focus_ticks_and_typing(page, web):
    ids = await web.client.enqueue_many([NewJob("echo")] * 60)
    await page.goto(f"{web.url}/jobs")
    await page.get_by_label("Group").fill("half typed")
    tick = page.get_by_label(f"Job {ids[20]}")
    await tick.check()
    place = await tick.bounding_box()
    assert await page.evaluate("scrollY") > 0

    await web.client.cancel(ids[21])
    new_id = await web.client.enqueue("echo")
    await expect(page.locator(f"#job-{ids[21]} .badge")).to_have_text("cancelled")
    await expect(page.get_by_role("link", name="All 61")).to_be_visible()
    await expect(tick).to_be_checked()
    await expect(tick).to_be_focused()
    await expect(page.get_by_label("Group")).to_have_value("half typed")
    await expect(page.locator("#tick-count")).to_have_text("1 ticked")
    assert await tick.bounding_box() == place
    await expect(page.locator(f"#job-{new_id}")).to_have_count(0)
    await page.get_by_role("link", name="Show new jobs").click()
    await expect(page.locator(f"#job-{new_id}")).to_be_visible()
    await page.get_by_role("link", name="Older").click()
    await expect(page.locator("td.id")).to_have_text([str(one) for one in ids[10::-1]])


async def test_the_refresh_can_be_paused_and_shows_trouble(page, web):
    await page.clock.install()
    await page.goto(f"{web.url}/jobs")
    await button(page, "Live").click()
    await page.reload()
    await expect(button(page, "Paused")).to_be_visible()
    job_id, asked = await web.client.enqueue("echo"), []
    page.on("request", lambda request: asked.append(request.url))
    await page.clock.run_for(60_000)
    assert not [url for url in asked if "/jobs" in url]
    await button(page, "Paused").click()
    await expect(page.locator(f"#job-{job_id}")).to_be_visible()

    await page.context.set_offline(True)
    await page.clock.run_for(3000)
    await expect(page.locator("#trouble")).to_contain_text("The connection is lost")
    await expect(button(page, "Offline")).to_be_visible()
    await expect(page.locator(f"#job-{job_id}")).to_be_visible()
    await page.context.set_offline(False)
    await expect(page.locator("#trouble")).to_be_hidden()
    await page.context.clear_cookies()
    await refresh(page)
    await expect(page.locator("#trouble")).to_contain_text("signed out")


async def test_the_keyboard_alone_cancels_a_job_and_pauses_a_queue(page, web):
    first, second = await web.client.enqueue_many([NewJob("echo")] * 2)
    await page.goto(f"{web.url}/jobs?status=queued")
    await page.keyboard.press("Tab")
    await expect(page.get_by_text("Skip to the content")).to_be_focused()
    for key in ("Enter", "j", "j", "k", "x", "Shift+Tab", "Shift+Tab", "Shift+Tab", "Shift+Tab"):
        await page.keyboard.press(key)
    await expect(button(page, "Cancel ticked")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(page.locator("#notice")).to_have_text(f"Cancelled job {second}.")
    await page.wait_for_load_state()
    await page.keyboard.type(f"/{first}\n")
    await expect(page).to_have_url(f"{web.url}/jobs/{first}")

    await page.goto(f"{web.url}/queues")
    await button(page, "Pause default").press("Space")
    await expect(button(page, "Resume default")).to_be_visible()
    assert [pause.queue for pause in (await web.client.stats()).paused] == ["default"]
    await button(page, "Resume default").press("Enter")
    await expect(button(page, "Pause default")).to_be_visible()


async def test_a_job_is_followed_to_its_end_in_the_readers_time_zone(page, web, sql):
    job_id = await web.client.enqueue("flaky", {"works_on": 2})
    await sql.execute("UPDATE towline.jobs SET created_at = '2020-01-01 00:00Z'")
    await page.goto(f"{web.url}/jobs/{job_id}")
    await expect(page.locator("#why")).to_contain_text("no online worker")
    async with working(web.url):
        await expect(page.locator("#result pre")).to_have_text('"worked"')
    steps = ["Created", "Attempt 1 failed", "Attempt 2 succeeded", "Done"]
    await expect(page.locator(".timeline b")).to_have_text(steps)
    await expect(page.locator(".timeline time").first).to_have_text("1 Jan 2020, 07:00:00")
    await expect(page.locator("#why")).to_have_count(0)


async def test_output_is_followed_until_the_reader_scrolls_back(page, web, visitor, tmp_path):
    script = rf"""
        seq 200; printf '10%%\r\033[32m<b>99%%\033[0m\r\n'
        for step in one two; do
            until [ -e {tmp_path}/$step ]; do sleep 0.05; done; seq 5; echo step $step
        done
    """
    box = page.locator("#output pre")
    from_end = "box => box.scrollHeight - box.clientHeight - box.scrollTop"
    async with working(web.url):
        private = await run(web.client, "shell", {"script": "echo secret >&2"})
        assert "Output" not in await visitor.reads(f"/jobs/{private.id}")
        job_id = await web.client.enqueue("shell.loud", {"script": script})
        await page.goto(f"{web.url}/jobs/{job_id}")
        await expect(box).to_contain_text("200\n<b>99%\n")
        (tmp_path / "one").touch()
        await expect(box).to_contain_text("step one")
        assert await box.evaluate(from_end) < 2
        await box.evaluate("box => box.scrollTop = 50")
        (tmp_path / "two").touch()
        await expect(box).to_contain_text("step two")
        assert await box.evaluate("box => box.scrollTop") == 50
    assert "10%\r" in (await visitor.get(f"/jobs/{job_id}/output.txt")).text


async def test_users_text_stays_text_and_fits_a_phone_in_light_and_dark(page, web, visitor):
    text = NASTY + "W" * 140
    file = await web.client.upload(b"x", text)
    named = dict.fromkeys(["queue", "group", "name", "key", "meta"], text)
    job_id = await fail(web, text, payload={text: text}, files={"source": file.id}, **named)
    await web.client.enqueue("external", queue=text)
    await web.claim(worker=text, types=["external"])
    await visitor.post("/do/pause", scope="environment", name=text)
    backgrounds = set()
    for scheme, width in (("light", 320), ("dark", 1000)):
        await page.emulate_media(color_scheme=scheme)
        await page.set_viewport_size({"width": width, "height": 700})
        for path in ("", "jobs", f"jobs/{job_id}", "queues", "workers", "environments"):
            answer = await page.goto(f"{web.url}/{path}")
            assert "default-src 'none'" in answer.headers["content-security-policy"]
            await refresh(page)
            await expect(page.locator("main")).to_contain_text(NASTY)
            await expect(page.locator("main img")).to_have_count(0)
            assert await page.evaluate("document.documentElement.scrollWidth") <= width, path
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    await page.goto(f"{web.url}/jobs/{job_id}")
    await page.locator("#facts").get_by_role("link", name=text).first.click()
    await expect(page.get_by_label("Queue", exact=True)).to_have_value(text)
    await expect(page.locator("td.id")).to_have_count(2)
    await page.goto(f"{web.url}/queues")
    await page.locator("#by-queue").get_by_role("button").click()
    await expect(page.locator("#notice")).to_contain_text(f"Paused the queue {text}.")
