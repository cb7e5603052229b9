"""What an administrator can do, by a route or straight on the database. Client has the same."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from app.access import CreatedToken, MaintenanceState, NewToken, TokenInfo
from app.errors import did_you_mean
from app.queue import job_types, maintenance, tokens
from app.queue.database import Database
from app.web.http import ApiError, invalid
from app.web.maintenance import digest

TOKEN_PREFIX = "towline_"  # So that people and secret scanners know one when they see it.


@dataclass
class Admin:
    db: Database
    announce: Callable[[], Awaitable[None]]  # Tells the web processes that something has changed.

    async def maintenance(self) -> MaintenanceState:
        down, running = await maintenance.read(self.db), await maintenance.running(self.db)
        if down is None:
            return MaintenanceState(False, None, False, running)
        return MaintenanceState(True, down.since, down.secret_sha256 is not None, running)

    async def down(self, secret: str | None = None) -> MaintenanceState:
        await maintenance.put_down(self.db, digest(secret) if secret else None)
        await self.announce()
        return await self.maintenance()

    async def up(self) -> MaintenanceState:
        await maintenance.bring_up(self.db)
        await self.announce()
        return await self.maintenance()

    async def tokens(self) -> list[TokenInfo]:
        return [one.info for one in await tokens.stored(self.db)]

    async def create_token(self, new: NewToken) -> CreatedToken:
        if new.kind == "reader" and (new.types or new.queues):
            raise invalid("a reader sees the figures of all jobs; give it no types or queues")
        known = await job_types.names(self.db)  # Empty until a web has started.
        if known and (unknown := set(new.types or ()) - known):
            fix = did_you_mean(name := min(unknown), known)
            message = f'the type "{name}" is not in the web\'s APP_JOBS; {fix}'
            raise ApiError(422, "unknown_type", message)
        token = TOKEN_PREFIX + secrets.token_hex(24)
        if not (info := await tokens.create(self.db, new, digest(token))):
            message = f'there is a token named "{new.name}"; revoke it first, or use another name'
            raise ApiError(409, "name_taken", message)
        await self.announce()
        return CreatedToken(
            info.name, info.kind, new.types, new.queues, info.created_at, None, token
        )

    async def revoke_token(self, name: str) -> TokenInfo:
        names = [one.name for one in await self.tokens()]
        if name not in names or not (info := await tokens.revoke(self.db, name)):
            raise ApiError(404, "not_found", f"no token has this name; {did_you_mean(name, names)}")
        await self.announce()
        return info
