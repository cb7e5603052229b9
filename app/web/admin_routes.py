"""The routes for maintenance mode and named tokens, behind ADMIN_TOKEN."""

from aiohttp import web

from app.access import GoDown, NewToken, TokenList
from app.queue.database import Database
from app.web.admin import Admin
from app.web.gate import Route, TokenKind
from app.web.hints import Hints
from app.web.http import Shape, answer, read_text

_GO_DOWN, _NEW_TOKEN = Shape(GoDown), Shape(NewToken)


class AdminRoutes:
    def __init__(self, db: Database, hints: Hints) -> None:
        async def announce() -> None:
            hints.send("access")

        self._admin = Admin(db, announce)

    def routes(self) -> list[Route]:
        anyone: tuple[TokenKind, ...] = ("ADMIN_TOKEN", "API_TOKEN", "READ_TOKEN")
        return [
            Route("GET", "/v1/maintenance", self.maintenance, anyone, keeps_limits=True),
            Route("POST", "/v1/down", self.down, ("ADMIN_TOKEN",)),
            Route("POST", "/v1/up", self.up, ("ADMIN_TOKEN",)),
            Route("GET", "/v1/tokens", self.tokens, ("ADMIN_TOKEN",)),
            Route("POST", "/v1/tokens", self.create_token, ("ADMIN_TOKEN",)),
            Route("DELETE", "/v1/tokens/{name}", self.revoke_token, ("ADMIN_TOKEN",)),
        ]

    async def maintenance(self, request: web.Request) -> web.Response:
        return answer(await self._admin.maintenance())

    async def down(self, request: web.Request) -> web.Response:
        ask = _GO_DOWN.of_json(await read_text(request) or "{}")
        return answer(await self._admin.down(ask.secret))

    async def up(self, request: web.Request) -> web.Response:
        return answer(await self._admin.up())

    async def tokens(self, request: web.Request) -> web.Response:
        return answer(TokenList(await self._admin.tokens()))

    async def create_token(self, request: web.Request) -> web.Response:
        new = _NEW_TOKEN.of_json(await read_text(request))
        response = answer(await self._admin.create_token(new), 201)
        response.headers["Cache-Control"] = "no-store"
        return response

    async def revoke_token(self, request: web.Request) -> web.Response:
        return answer(await self._admin.revoke_token(request.match_info["name"]))
