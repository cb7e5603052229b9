import re
import time

import pytest
from support import API_TOKEN, TOWLINE, WORKER_TOKEN
from visitor import ADMIN_TOKEN, Visitor, ask, cookie_of, words

from app.web.dashboard import passes

PAGES = [
    "/",
    "/jobs",
    "/jobs/1",
    "/queues",
    "/workers",
    "/environments",
    "/schedules",
    "/deliveries",
]
DOWNLOADS = ["/jobs/1/payload.json", "/jobs/1/output.txt", "/jobs/1/inputs/source"]
ACTIONS = ["/do/cancel", "/do/retry", "/do/replay", "/do/pause", "/do/resume", "/sign-out"]


async def test_nothing_is_shown_or_done_before_signing_in(web):
    job_id = await web.client.enqueue("echo")
    link = passes.issue(ADMIN_TOKEN, "link")
    for value in ("", ADMIN_TOKEN, "9999999999.a.b", "ก", link, passes.issue("other", "cookie")):
        cookie = f"towline={value}"
        for path in PAGES + DOWNLOADS:
            answer = await ask(web.url, "GET", path, Cookie=cookie)
            assert (answer.status, answer.headers["Location"][:8]) == (303, "/sign-in")
        for path in ACTIONS:
            assert (await ask(web.url, "POST", path, {"id": job_id}, Cookie=cookie)).status == 403
    assert (await web.client.get(job_id)).status == "queued"


async def test_only_the_admin_token_signs_in_and_the_cookie_does_not_hold_it(web):
    for wrong in (API_TOKEN, WORKER_TOKEN, "ก", ""):
        answer = await ask(web.url, "POST", "/sign-in", {"token": wrong})
        assert answer.status == 403 and "Set-Cookie" not in answer.headers
    answer = await ask(web.url, "POST", "/sign-in", {"token": f" ADMIN_TOKEN={ADMIN_TOKEN}\r\n"})
    cookie = answer.headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie and ADMIN_TOKEN not in cookie
    assert (await ask(web.url, "GET", "/v1/stats", Cookie=cookie_of(answer))).status == 401


async def test_a_cookie_holds_for_any_web_with_the_same_token(start_web, visitor):
    for token, status in ((ADMIN_TOKEN, 200), ("changed", 303), ("", 303)):
        async with start_web(admin_token=token) as other:
            assert (await Visitor(other.url, visitor.cookie).get("/")).status == status


async def test_with_no_admin_token_nobody_gets_in_and_the_page_says_why(start_web):
    async with start_web() as web:
        for form in ({"token": ""}, {"token": "None"}, {"link": passes.issue("", "link")}):
            answer = await ask(web.url, "POST", "/sign-in", form)
            assert answer.status == 403 and "ADMIN_TOKEN is not set" in words(answer)


async def test_links_and_cookies_expire(web, monkeypatch):
    with monkeypatch.context() as earlier:
        then = time.time() - 15 * 86400
        earlier.setattr(time, "time", lambda: then)
        link, cookie = (passes.issue(ADMIN_TOKEN, purpose) for purpose in ("link", "cookie"))
    assert "has expired" in words(await ask(web.url, "POST", "/sign-in", {"link": link}))
    assert (await Visitor(web.url, f"towline={cookie}").get("/")).status == 303


async def test_https_is_required_and_makes_the_cookie_secure(start_web):
    settings = {"require_https": True, "trusted_proxies": "127.0.0.1", "admin_token": ADMIN_TOKEN}
    async with start_web(**settings) as web:
        form, https = {"token": ADMIN_TOKEN}, {"X-Forwarded-Proto": "https"}
        assert (await ask(web.url, "POST", "/sign-in", form)).status == 426
        answer = await ask(web.url, "POST", "/sign-in", form, **https)
        assert re.match(r"__Host-.*; Secure", answer.headers["Set-Cookie"])
        cookie = cookie_of(answer)
        assert (await ask(web.url, "GET", "/", Cookie=cookie, **https)).status == 200
        for path in ("/", "/sign-in", "/static/live.js"):
            assert (await ask(web.url, "GET", path, Cookie=cookie)).status == 426


async def test_an_action_needs_the_key_of_its_own_sign_in(web, visitor):
    job_id = await web.client.enqueue("echo")
    for key in ("", "ก", await (await Visitor.signed_in(web.url)).key()):
        for path in ACTIONS:
            assert (await visitor.post(path, id=job_id, key=key)).status == 403
    assert (await visitor.get(f"/do/cancel?id={job_id}")).status == 405
    assert (await web.client.get(job_id)).status == "queued"
    assert (await visitor.post("/do/cancel", id=job_id)).status == 303
    assert (await web.client.get(job_id)).status == "cancelled"


@pytest.mark.parametrize(
    "back",
    ["//example.com", "/\\example.com", "/\t/example.com", "https://example.com", "/\r\nA: b"],
)
async def test_signing_in_never_leads_to_another_site(web, back):
    answer = await ask(web.url, "POST", "/sign-in", {"token": ADMIN_TOKEN, "back": back})
    assert answer.headers["Location"] == "/"


async def test_dev_keeps_an_admin_token_and_prints_a_link_without_it(
    processes, database_url, tmp_path
):
    env = {"STATE_DIR": str(tmp_path / "state"), "PORT": "0", "DATABASE_URL": database_url}
    dev = await processes.start(TOWLINE, "dev", env=env)
    url, link = (await dev.says(r"(http\S+)/sign-in#(\S+)\n")).groups()
    kept = tmp_path / "state/dev-admin-token"
    assert kept.stat().st_mode & 0o777 == 0o600 and kept.read_text() not in dev.log
    for form in ({"link": link}, {"token": kept.read_text()}):
        visitor = Visitor(url, cookie_of(await ask(url, "POST", "/sign-in", form)))
        assert "Workers online 1" in await visitor.reads("/")
