"""Finishing a job whose outputs go to the user's own keys."""

from app.queue import attempts, files
from app.queue.attempts import Ended, Ending
from app.queue.database import Database
from app.storage.store import NotInStore, Store, UnusableKey
from app.web.uploads import staged


class Unpublishable(Exception):
    def __init__(self, message: str, *, fatal: bool) -> None:
        super().__init__(message)
        self.fatal = fatal


async def publish_and_end(db: Database, store: Store, ending: Ending) -> Ended:
    """The attempt's row stays locked throughout, so only the winner ever writes to a key.

    The bytes are in the store already, so the lock lasts for a rename, or its like in a bucket.
    """
    attempt = ending[:2]
    job, outputs = await attempts.held(db, attempt), await files.outputs(db, attempt)
    async with db.transactions.acquire() as connection, connection.transaction():
        if job is None or not await attempts.lock(connection, attempt):
            return Ended([ending], [])
        for role in job.files.save_to:
            if role not in outputs or not outputs[role].is_complete:
                raise Unpublishable(f'the output "{role}" was not stored', fatal=False)
        for role in job.files.save_to:
            try:
                await store.publish(staged(outputs[role]))
            except NotInStore:
                raise Unpublishable(f'the store lost the output "{role}"', fatal=False) from None
            except UnusableKey as error:
                raise Unpublishable(f"save_to.{role} cannot be used: {error}", fatal=True) from None
        await files.mark_published(db, [outputs[r].id for r in job.files.save_to], connection)
        ended = await attempts.end_attempts(db, [ending], connection)
    for role in job.files.save_to:
        await store.tidy(staged(outputs[role]))
    return ended
