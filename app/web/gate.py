"""What every request passes through: HTTPS, then its token, and errors turned into answers."""

import functools
import ipaddress
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from app.limits import OverLimit, TooLarge
from app.queue.attempts import MustDeclare
from app.queue.database import UNAVAILABLE
from app.setting_values import Network
from app.settings import WebSettings
from app.storage.store import StoreUnavailable, UnusableKey
from app.tasks import until
from app.web.bearers import BEARER, Bearer, Bearers
from app.web.bearers import TokenKind as TokenKind
from app.web.http import ApiError
from app.web.maintenance import Maintenance

log = logging.getLogger("towline.web")


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    admits: tuple[TokenKind, ...] | None  # None if it is open, or makes its own checks.
    keeps_limits: bool = False  # Only then is a producer with a limited token let in.


class Traffic:
    """The requests under way. aiohttp's own shutdown stops reading, so it cuts bodies short."""

    def __init__(self) -> None:
        self.requests = 0
        self.closing = False

    async def finish(self, within_s: float) -> None:
        self.closing = True
        await until(lambda: not self.requests, within_s)


def build_application(
    gate: Gate,
    routes: list[Route],
    traffic: Traffic,
    bearers: Bearers,
    maintenance: Maintenance,
) -> web.Application:
    table: dict[object, Route] = {}
    guard = _middleware(gate, table, traffic, bearers, maintenance)
    application = web.Application(middlewares=[guard])
    for route in routes:
        for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
            table[application.router.add_route(method, route.path, route.handler)] = route
    return application


class Gate:
    def __init__(self, settings: WebSettings) -> None:
        self._require_https = settings.require_https
        self._proxies = settings.trusted_proxies
        self._is_proxy = functools.lru_cache(256)(self._is_trusted_proxy)

    def check_https(self, request: web.Request) -> None:
        if self._require_https:
            self.insist_on_https(request)

    def outsider(self, request: web.Request, allowed: Sequence[Network]) -> str | None:
        """An address that the request came through and that is not allowed, if there is one.

        A forwarded address can only count against a request, so it needs no trusting.
        """
        headers = ",".join(
            [
                *request.headers.getall("X-Real-IP", ()),
                *request.headers.getall("X-Forwarded-For", ()),
            ]
        )
        chain = [*filter(None, map(str.strip, headers.split(","))), request.remote or ""]
        while len(chain) > 1 and self._is_proxy(chain[-1]):
            chain.pop()
        return next((ascii(one[:45]) for one in chain if not _is_within(one, allowed)), None)

    def insist_on_https(self, request: web.Request) -> None:
        if request.secure:
            return
        # Only the last value is the nearest proxy's own; a client can send the others.
        forwarded = ",".join(request.headers.getall("X-Forwarded-Proto", ())).rpartition(",")[2]
        if forwarded.strip().lower() != "https" or not self._is_proxy(request.remote):
            raise ApiError(
                426,
                "https_required",
                "use https://. If a proxy ends TLS, have it send X-Forwarded-Proto, and put its "
                f"address ({request.remote}) in TRUSTED_PROXIES",
                {"Upgrade": "TLS/1.2, HTTP/1.1"},
            )

    def _is_trusted_proxy(self, remote: str | None) -> bool:
        return _is_within(remote or "", self._proxies)


def _is_within(text: str, networks: Sequence[Network]) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in networks)


def _middleware(
    gate: Gate,
    routes: Mapping[object, Route],
    traffic: Traffic,
    bearers: Bearers,
    maintenance: Maintenance,
) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        traffic.requests += 1
        watched = None
        try:
            match = request.match_info
            if match.http_exception:
                gate.check_https(request)
                raise _no_route(match.http_exception)
            if (route := routes[match.route]).admits is not None:
                gate.check_https(request)
                token = _token_of(request)
                bearer = bearers.of_settings(token) or await bearers.named(token)
                request[BEARER] = bearer = _admitted(bearer, route)
                if bearer.name and (watched := request.transport):
                    bearer.connections.append(watched)
                is_change = bearer.kind == "API_TOKEN" and route.method != "GET"
                if is_change and not maintenance.is_surely_up:
                    await maintenance.check_producer(request)
            response = await handler(request)
        except Exception as error:
            response = as_api_error(request, error).response()
        finally:
            traffic.requests -= 1
            if watched:
                request[BEARER].connections.remove(watched)
        if traffic.closing:
            response.force_close()
        return response

    return guard


def _token_of(request: web.Request) -> str:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" and given.isascii() else ""


def _admitted(bearer: Bearer | None, route: Route) -> Bearer:
    assert route.admits
    wanted = route.admits[0]
    if bearer is None:
        raise ApiError(
            401,
            "unauthorized",
            "the token is missing, wrong or revoked; "
            f'send "Authorization: Bearer <the web\'s {wanted}>"',
            {"WWW-Authenticate": "Bearer"},
        )
    if bearer.kind not in route.admits:
        raise ApiError(403, "forbidden", f"this is {bearer}; use the {wanted}")
    if bearer.is_limited and bearer.kind == "API_TOKEN" and not route.keeps_limits:
        raise bearer.out_of_limits("this route is about every job")
    return bearer


def _no_route(error: web.HTTPException) -> ApiError:
    if allowed := error.headers.get("Allow"):
        return ApiError(405, "wrong_method", f"this path takes {allowed}", {"Allow": allowed})
    return ApiError(
        404, "not_found", "there is no such route; check the path, which ends in no slash"
    )


def as_api_error(request: web.Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TooLarge):
        return ApiError(413, "too_large", str(error))
    if isinstance(error, OverLimit):
        return ApiError(422, "too_deep", str(error))
    if isinstance(error, MustDeclare):
        return ApiError(409, "lease_lapsed", "send a heartbeat with what you hold, then claim")
    if isinstance(error, UnusableKey):
        return ApiError(422, "invalid", f"the key cannot be used: {error}")
    if isinstance(error, StoreUnavailable):
        log.warning("the store is unavailable: %s (%r)", error, error.__cause__)
        return ApiError(503, "store_unavailable", f"{error}; try again", {"Retry-After": "1"})
    if isinstance(error, UNAVAILABLE):
        log.debug("%s %s: %r", request.method, request.rel_url.raw_path, error)
        message = "the database is unavailable; try again, with a `key` to be safe from doubles"
        return ApiError(503, "unavailable", message, {"Retry-After": "1"})
    log.error("%s %s failed", request.method, request.rel_url.raw_path, exc_info=error)
    return ApiError(500, "internal", "Towline has a bug; the web's log has the details")
