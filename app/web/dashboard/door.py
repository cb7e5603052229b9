"""What every dashboard request passes through: HTTPS, the sign-in, and a check of its form."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict

from app.web.dashboard import passes
from app.web.dashboard.rendering import HEADERS, render
from app.web.gate import Gate, as_api_error
from app.web.http import ApiError, read_text
from app.web.maintenance import Maintenance

_PASS, _NOTICE = "towline", "towline-notice"
_REFRESH = "Towline-Refresh"  # The script's header, when it fetches a page that is already shown.
_FORM_BYTES = 64 * 1024
_WRONG_TOKEN_PAUSE_S = 0.5
Form = MultiDict[str]


class Page(NamedTuple):
    template: str
    values: dict[str, Any]


class Done(NamedTuple):
    notice: str
    go_to: str | None = None  # If not back to the page that had the form.


View = Callable[[web.Request], Awaitable[Page | web.StreamResponse]]
Action = Callable[[Form], Awaitable[Done]]


class Door:
    def __init__(self, gate: Gate, token: str | None, maintenance: Maintenance) -> None:
        self._gate, self._token, self._maintenance = gate, token, maintenance

    def view(self, show: View) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if not self._form_key(request):
                wanted = quote(request.rel_url.raw_path_qs, safe="/", errors="replace")
                return _redirect("/sign-in" if wanted == "/" else f"/sign-in?next={wanted}")
            page = await show(request)
            if not isinstance(page, Page):
                return page
            noted = None if _REFRESH in request.headers else self._cookie(request, _NOTICE)
            response = self._page(
                request, page.template, notice=unquote(noted or ""), **page.values
            )
            if noted:
                self._set_cookie(request, response, _NOTICE, "", 0)
            return response

        return self.unlocked(handle)

    def action(self, act: Action) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            form = await self._checked_form(request)
            done = await act(form)
            response = _redirect(done.go_to or _local(form.get("back")))
            self._set_cookie(request, response, _NOTICE, quote(done.notice, safe=""), 60)
            return response

        return self.unlocked(handle)

    def sign_in_page(self) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            back = _local(request.query.get("next"))
            return _redirect(back) if self._form_key(request) else self._ask(request, back)

        return self.unlocked(handle)

    def sign_in(self) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            form = await _form(request)
            token, link, back = self._token, form.get("link"), _local(form.get("back"))
            if token and link and not passes.is_good(token, "link", link):
                return self._ask(request, back, "That link has expired. Use the token instead.")
            if not (token and (link or passes.same(_as_pasted(form.get("token", "")), token))):
                await asyncio.sleep(_WRONG_TOKEN_PAUSE_S)
                return self._ask(request, back, "That is not this web's ADMIN_TOKEN.")
            response, cookie = _redirect(back), passes.issue(token, "cookie")
            self._set_cookie(request, response, _PASS, cookie, passes.LIFETIME_S["cookie"])
            return response

        return self.unlocked(handle)

    def sign_out(self) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            await self._checked_form(request)
            self._set_cookie(request, response := _redirect("/sign-in"), _PASS, "", 0)
            return response

        return self.unlocked(handle)

    def unlocked(self, handle: Handler) -> Handler:
        """Asks only for HTTPS, and shows an error as a page."""

        async def dashboard_handler(request: web.Request) -> web.StreamResponse:
            self._gate.check_https(request)
            try:
                return await handle(request)
            except Exception as raised:
                error = as_api_error(request, raised)
                return self._page(request, "error", error.status, error=error)

        return dashboard_handler

    def _ask(self, request: web.Request, back: str, mistake: str = "") -> web.Response:
        status = 403 if mistake or not self._token else 200
        shut = not self._token
        return self._page(request, "sign_in", status, back=back, mistake=mistake, shut=shut)

    def _page(
        self, request: web.Request, template: str, status: int = 200, /, **values: Any
    ) -> web.Response:
        here = request.rel_url.without_query_params("shown")
        is_down = self._maintenance.value is not None
        frame = {"form_key": self._form_key(request), "here": here, "is_down": is_down}
        body = render(template, frame | values).encode(errors="replace")
        return web.Response(
            body=body, status=status, content_type="text/html", charset="utf-8", headers=HEADERS
        )

    def _form_key(self, request: web.Request) -> str | None:
        """None unless the request is signed in."""
        cookie = self._cookie(request, _PASS)
        if self._token and cookie and passes.is_good(self._token, "cookie", cookie):
            return passes.form_key(self._token, cookie)
        return None

    async def _checked_form(self, request: web.Request) -> Form:
        if not (key := self._form_key(request)):
            raise ApiError(403, "signed_out", "you are signed out; sign in, and try again")
        form = await _form(request)
        if not passes.same(form.get("key", ""), key):
            message = "that form is from another site or an earlier sign-in; reload the page"
            raise ApiError(403, "forbidden", message)
        return form

    def _prefix(self, request: web.Request) -> str:
        """Over HTTPS, the one that keeps a sibling domain from setting our cookies."""
        try:
            self._gate.insist_on_https(request)
        except ApiError:
            return ""
        return "__Host-"

    def _cookie(self, request: web.Request, name: str) -> str | None:
        return request.cookies.get(self._prefix(request) + name)

    def _set_cookie(
        self, request: web.Request, response: web.Response, name: str, value: str, for_s: int
    ) -> None:
        prefix = self._prefix(request)
        response.set_cookie(
            prefix + name, value, max_age=for_s, httponly=True, samesite="Lax", secure=bool(prefix)
        )


async def _form(request: web.Request) -> Form:
    return MultiDict(parse_qsl(await read_text(request, _FORM_BYTES)))


def _as_pasted(text: str) -> str:
    return text.strip().removeprefix("ADMIN_TOKEN=")


def _local(path: str | None) -> str:
    """A browser reads //host and /\\host as other sites."""
    return path if path and re.fullmatch(r"/(?![/\\])[!-~]*", path) else "/"


def _redirect(path: str) -> web.Response:
    return web.Response(status=303, headers={**HEADERS, "Location": path})
