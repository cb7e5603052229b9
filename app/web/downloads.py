"""Answering with a file from the store: ranges, and headers that a file's name cannot bend."""

import contextlib
import logging
import re
from urllib.parse import quote

from aiohttp import web

from app.queue import files
from app.queue.database import Database
from app.storage.audit import fault_of
from app.storage.store import NotInStore, Stat, Store, StoreUnavailable, Unreadable
from app.web.http import ApiError
from app.wire import SHA256_HEADER

log = logging.getLogger("towline.web")
_NAME_BYTES = 255  # What disks allow. A header has its limits too.
# Whatever a file holds, a browser must not run it as a page of ours.
_INERT = {
    "Content-Type": "application/octet-stream",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox",
    "Cache-Control": "private, no-transform",
    "Accept-Ranges": "bytes",
}


async def send_published(
    request: web.Request, db: Database, store: Store, file: files.FileRow
) -> web.StreamResponse:
    etag = file.etag  # Of an output that was saved to a key, which its owner may write over.
    with contextlib.suppress(NotInStore):
        changed = etag and (now := (await store.stat(file.key)).etag) != etag
        # A copy of the store has new tags for the same content, which is not a replacement.
        if changed and not await fault_of(store, file.key, file.size, file.sha256):
            await files.mark_published(db, {file.id: (etag := now)})
    return await send_file(request, store, file.key, file.name, file.sha256, etag)


async def send_file(
    request: web.Request,
    store: Store,
    key: str,
    name: str,
    sha256: str | None,
    etag: str | None = None,
) -> web.StreamResponse:
    try:
        stat = await store.stat(key)
    except NotInStore:
        message = "the store no longer has this file; it was moved or deleted from outside Towline"
        raise ApiError(404, "not_in_store", message) from None
    if etag not in (None, stat.etag):
        raise ApiError(
            409, "replaced", "this output was saved to a key that now holds another file"
        )
    span = _range(request, stat)
    response = web.StreamResponse(headers=_INERT)
    response.headers.update({"ETag": stat.etag, "Content-Disposition": _attachment(name)})
    if sha256:
        response.headers[SHA256_HEADER] = sha256
    if span is None:
        span = range(stat.size)
    else:
        response.set_status(206)
        response.headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{stat.size}"
    response.content_length = len(span)
    wanted = range(0) if request.method == "HEAD" else span
    async with contextlib.aclosing(store.read(key, wanted, stat.etag)) as pieces:
        try:
            first = await anext(pieces, b"")  # While an error can still have its status.
        except NotInStore:
            raise StoreUnavailable("the file is being replaced") from None
        except Unreadable:
            message = "the web's user may not read this file in STORAGE_DIR; change its permissions"
            raise ApiError(403, "unreadable", message) from None
        try:
            await response.prepare(request)
            await response.write(first)
            async for piece in pieces:
                await response.write(piece)
        except (NotInStore, StoreUnavailable, ConnectionError) as error:
            log.debug("a download was cut short: %r", error)
            if request.transport:  # It is too late for a status. A short body says as much.
                request.transport.abort()
    return response


def _range(request: web.Request, stat: Stat) -> range | None:
    """None for the whole file, as also for a Range that is not one plain span."""
    if "Range" not in request.headers or request.headers.get("If-Range", stat.etag) != stat.etag:
        return None
    try:
        span = range(stat.size)[request.http_range]
    except ValueError:
        return None
    if not span:
        message = f"the range starts past the end of the file, which has {stat.size} bytes"
        raise ApiError(416, "bad_range", message, {"Content-Range": f"bytes */{stat.size}"})
    return span


def _attachment(name: str) -> str:
    last = re.split(r"[/\\]", name)[-1]
    if len(last.encode()) > _NAME_BYTES:  # Its end has the extension.
        last = last.encode()[: _NAME_BYTES - 64].decode(errors="ignore") + last[-16:]
    # Controls include those that reverse text, which can disguise an extension.
    safe = (
        re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "_", last).lstrip(". ") or "file"
    )
    plain = re.sub(r"[^\w .()+,-]", "_", safe, flags=re.ASCII)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(safe, safe='')}"
