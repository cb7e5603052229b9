"""Whether a store has the files that it should."""

import asyncio
import hashlib
from collections.abc import AsyncIterable

from msgspec import Struct

from app.storage.store import NotInStore, Store, Unreadable
from app.tasks import task_group

_AT_ONCE = 16


class Audit(Struct):
    checked: int = 0
    faults: dict[str, str] = {}  # By key.


async def audit(
    store: Store, wanted: AsyncIterable[tuple[str, int | None, str | None]], *, checksums: bool
) -> Audit:
    """`wanted` has each key, with its size and SHA-256 if they are known."""
    found, room = Audit(), asyncio.Semaphore(_AT_ONCE)

    async def check(key: str, size: int | None, sha256: str | None) -> None:
        if fault := await fault_of(store, key, size, sha256 if checksums else None):
            found.faults[key] = fault
        found.checked += 1
        room.release()

    async with task_group() as checks:
        async for file in wanted:
            await room.acquire()
            checks.create_task(check(*file))
    return found


async def fault_of(store: Store, key: str, size: int | None, sha256: str | None) -> str | None:
    try:
        stat = await store.stat(key)
        if size not in (None, stat.size):
            return f"has {stat.size} bytes, not {size}"
        if sha256:
            digest = hashlib.sha256()
            async for piece in store.read(key, range(stat.size), stat.etag):
                await asyncio.to_thread(digest.update, piece)
            if digest.hexdigest() != sha256:
                return "has other content"
    except NotInStore:
        return "is missing"
    except Unreadable:
        return "may not be read"
    return None
