import ssl

import pytest
import trustme
from support import API_TOKEN, WORKER_TOKEN, http

from app.errors import StartupError

PRODUCER_ROUTES = [
    *(("POST", f"/v1/{path}") for path in ("jobs", "jobs/batch", "jobs/1/cancel", "jobs/1/retry")),
    *(("POST", f"/v1/{path}") for path in ("pause", "resume")),
    *(("GET", f"/v1/{path}") for path in ("jobs", "jobs/1", "stats")),
]
WORKER_ROUTES = [
    ("POST", f"/worker/{path}")
    for path in ("claim", "claims", "reports", "heartbeat", "1/result", "1/fail")
]


async def status(web, method, path, **options):
    return (await (web.get if method == "GET" else web.post)(path, **options)).status


async def test_each_route_admits_its_own_kind_of_token_only(start_web):
    async with start_web() as web:
        for routes, other in ((PRODUCER_ROUTES, WORKER_TOKEN), (WORKER_ROUTES, API_TOKEN)):
            for route in routes:
                for wrong in ("", "wrong", API_TOKEN[:-1], "ก"):
                    assert await status(web, *route, token=wrong) == 401, route
                assert await status(web, *route, token=other) == 403, route


async def test_head_needs_a_token_as_get_does(start_web):
    async with start_web() as web:
        assert (await http(web.url, "HEAD", "/v1/stats", token="")).status == 401


async def test_the_admin_token_may_pause_but_not_read_jobs(start_web):
    async with start_web(admin_token="admin") as web:
        assert (await web.post("/v1/pause", {"queue": "q"}, token="admin")).status == 200
        assert (await web.get("/v1/jobs", token="admin")).status == 403


async def test_a_kind_of_token_that_is_not_set_admits_nobody(start_web):
    async with start_web(api_token="") as web:
        for header in ("", "Bearer", "Bearer ", "Bearer None"):
            answer = await web.get("/v1/stats", token="", headers={"Authorization": header})
            assert answer.status == 401


async def test_plain_http_gets_426_before_its_token_is_looked_at(start_web):
    async with start_web(require_https="") as web:
        for route in PRODUCER_ROUTES + WORKER_ROUTES:
            assert await status(web, *route) == await status(web, *route, token="wrong") == 426
        for path in ("/healthz", "/readyz"):
            for method in ("GET", "HEAD"):
                assert (await http(web.url, method, path, token="")).status == 200


@pytest.mark.parametrize(
    ("proxies", "forwarded", "expected"),
    [
        ("127.0.0.0/8", "https", 200),
        ("::1, 127.0.0.1", "http, HTTPS", 200),
        ("127.0.0.1", "https, http", 426),
        ("127.0.0.1", "", 426),
        ("127.0.0.2", "https", 426),
        ("", "https", 426),
    ],
)
async def test_only_a_trusted_proxy_can_vouch_for_https(start_web, proxies, forwarded, expected):
    async with start_web(require_https=True, trusted_proxies=proxies) as web:
        answer = await web.get("/v1/stats", headers={"X-Forwarded-Proto": forwarded})
    assert answer.status == expected


async def test_a_worker_runs_a_job_over_tls_and_checks_the_certificate(
    start_web, processes, tmp_path
):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    tls = {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    async with start_web(require_https=True, **tls) as web:
        assert web.url.startswith("https://")
        doubter = await processes.worker(web.url, says="CERTIFICATE_VERIFY_FAILED")
        await processes.worker(web.url, require_https=True, ssl_cert_file=tmp_path / "ca.pem")
        await web.post("/v1/jobs", {"type": "echo", "payload": 7}, ssl=context)
        assert (await web.get("/v1/jobs/1?wait=20", ssl=context)).json["result"] == 7
        assert "at a time" not in doubter.log


async def test_a_certificate_that_cannot_be_read_stops_the_start(start_web, tmp_path):
    with pytest.raises(StartupError, match="TLS_CERT"):
        async with start_web(tls_cert=tmp_path / "missing.pem"):
            pass


async def test_a_port_in_use_stops_the_start(start_web):
    async with start_web() as web:
        with pytest.raises(StartupError, match="set another PORT"):
            async with start_web(port=web.url.rpartition(":")[2]):
                pass
