"""The far end of `towline doctor`'s checks of the link. It records nothing."""

import asyncio
from dataclasses import dataclass

from aiohttp import web

from app import protocol
from app.jobs.registry import Registry
from app.keys import OUR_FOLDER
from app.protocol import CheckAnswer, CheckRequest
from app.storage.store import Store
from app.web.gate import Route
from app.web.http import ENVELOPE_BYTES, Shape, answer, read_text
from app.wire import MAX_WAIT_S

_CHECK = Shape(CheckRequest)


@dataclass
class CheckRoute:
    registry: Registry
    store: Store
    cluster: str

    def routes(self) -> list[Route]:
        return [Route("POST", "/worker/check", self.check, ("WORKER_TOKEN", "ADMIN_TOKEN"))]

    async def check(self, request: web.Request) -> web.Response:
        ask = _CHECK.of_json(await read_text(request, protocol.LARGE_BODY_BYTES + ENVELOPE_BYTES))
        await asyncio.sleep(min(ask.wait, MAX_WAIT_S))
        known = {name: self.registry[name] for name in ask.definitions if name in self.registry}
        absent = f"{OUR_FOLDER}/check"  # Its 404 shows that the bucket took the signature.
        return answer(
            CheckAnswer(
                protocols=(protocol.OLDEST_VERSION, protocol.VERSION),
                cluster=self.cluster,
                unknown=[name for name in ask.definitions if name not in known],
                differing=[n for n, one in known.items() if one.fingerprint != ask.definitions[n]],
                signed_url=await self.store.sign_read(absent) if self.store.signs else None,
            )
        )
