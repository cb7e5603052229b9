"""Finishing a job whose outputs go to the user's own keys."""

import asyncio
from collections.abc import Awaitable, Callable
from uuid import UUID

from app.queue import attempts, files
from app.queue.attempts import Ended, Ending
from app.queue.database import Database
from app.storage.store import NotInStore, Staged, Store, StoreUnavailable, UnusableKey
from app.tasks import each
from app.web.uploads import staged

WITHIN_S = 20  # A cancel waits for the lock, and must get it before its own statement times out.
_AT_ONCE = 16


class Unpublishable(Exception):
    def __init__(self, message: str, *, fatal: bool) -> None:
        super().__init__(message)
        self.fatal = fatal


async def publish_and_end(db: Database, store: Store, ending: Ending) -> Ended:
    """The attempt's row stays locked throughout, so only the winner ever writes to a key.

    The bytes are in the store already, so the lock lasts for a rename, or its like in a bucket.
    """
    attempt = ending[:2]
    job, sent = await attempts.held(db, attempt), await files.outputs(db, attempt)
    if job is None:
        return Ended([ending], [])
    outputs = {}
    for role in job.files.save_to:
        if role not in sent or not sent[role].is_complete:
            raise Unpublishable(f'the output "{role}" was not stored', fatal=False)
        if not sent[role].upload:  # A repeat of this report has just finished the job.
            return Ended([ending], [])
        outputs[role] = staged(sent[role])
    etags: dict[UUID, str | None] = {}

    async def publish(one: Staged) -> None:
        await store.publish(one)
        etags[one.file_id] = (await store.stat(one.key)).etag

    await _with_each(outputs, store.check_target)
    async with db.transactions.acquire() as connection, connection.transaction():
        if not await attempts.lock(connection, attempt):
            return Ended([ending], [])
        await _with_each(outputs, publish)
        await files.mark_published(db, etags, connection)
        ended = await attempts.end_attempts(db, [ending], connection)
    await each(outputs.values(), store.tidy, _AT_ONCE)
    return ended


async def _with_each(outputs: dict[str, Staged], step: Callable[[Staged], Awaitable[None]]) -> None:
    async def one(role: str) -> None:
        try:
            await step(outputs[role])
        except NotInStore:
            raise Unpublishable(f'the store lost the output "{role}"', fatal=False) from None
        except UnusableKey as error:
            raise Unpublishable(f"save_to.{role} cannot be used: {error}", fatal=True) from None

    try:
        async with asyncio.timeout(WITHIN_S):
            await each(outputs, one, _AT_ONCE)
    except TimeoutError:
        raise StoreUnavailable(f"the store took over {WITHIN_S} s to save to the keys") from None
