"""The attempt that a worker's request names in its path."""

import re

from aiohttp import web

from app.protocol import AttemptId
from app.queue import attempts, losses
from app.queue.attempts import Held
from app.queue.database import Database
from app.web.bearers import BEARER
from app.web.http import ApiError

ATTEMPT_ID = re.compile(r"([0-9]{1,18})-([0-7][0-9a-f]{15})")


def attempt_id(request: web.Request) -> tuple[int, int]:
    if match := ATTEMPT_ID.fullmatch(request.match_info["id"]):
        if not request[BEARER].owns(token := int(match[2], 16)):
            raise ApiError(403, "forbidden", "this claim was not made with this token")
        return int(match[1]), token
    raise ApiError(404, "not_found", "this is not a claim's id; use the claim's `id`, not `job_id`")


async def held_again(db: Database, attempt: AttemptId) -> Held | None:
    """The attempt's job, which it gets back if it was lost and nobody has run it since."""
    if not (job := await attempts.held(db, attempt)) and await losses.give_back(db, [attempt]):
        return await attempts.held(db, attempt)
    return job


def superseded() -> ApiError:
    message = "this claim no longer holds its job, so nothing was done; claim the next"
    return ApiError(409, "superseded", message)
