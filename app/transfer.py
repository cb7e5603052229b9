"""Files to and from the store, for the worker and the producers' client, on either back end.

A transfer goes on from where it was cut. Each try asks the web again, so a signed URL is fresh.
"""

import asyncio
import hashlib
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import IO

import aiohttp
import msgspec

from app.streams import PIECE_BYTES, HashingWriter, in_thread, part_spans, read_span, settled
from app.tasks import reconnect_delays, task_group
from app.transport import Refused, Transport, refusal
from app.wire import SHA256_HEADER, File, NewUpload, SignedRequest, Upload

STALL_S = 30.0
_LONGEST_STALL_S = 600
_PARTS_AT_ONCE = 3
_SLICE_BYTES = 256 * 1024
_DAMAGED_TRIES = 3
_DENIED_TRIES = 5
CUTS = (aiohttp.ClientError, TimeoutError, ConnectionError, msgspec.DecodeError)


class TransferError(Exception):
    """The bytes cannot be had, or are not the right ones. Trying again would not help."""


class _Damaged(Exception):
    pass


@dataclass
class Transfer:
    """One upload or download. Gives up after `patience_s` of tries that got no further."""

    transport: Transport
    patience_s: float
    on_trouble: Callable[[Exception], None] = lambda _: None
    on_bytes: Callable[[int], None] = lambda _: None  # Those of a resend count again.

    def __post_init__(self) -> None:
        self._stall_s = STALL_S
        self._advances = self._denials = 0
        self._was_cut = False
        self.moved_at = time.monotonic()  # When an upload last got somewhere.

    async def download(
        self, path: str, file: IO[bytes], size: int | None = None, sha256: str | None = None
    ) -> None:
        writer = HashingWriter(file)
        etag, total = "", -1

        async def go_on() -> None:
            nonlocal etag, total, sha256
            before = writer.size
            if before != total:
                headers = {"Range": f"bytes={before}-"} if before else {}
                async with await self._get(path, headers) as response:
                    if response.status == 200:
                        writer.start_over()
                        etag, total = response.headers.get("ETag", ""), _length(response)
                        sha256 = sha256 or response.headers.get(SHA256_HEADER)
                    elif response.status == 416 or response.headers.get("ETag", "") != etag:
                        writer.start_over()  # Its owner has replaced it.
                        raise _Damaged
                    try:
                        await writer.take(self._counted(response.content.iter_any()))
                    finally:
                        self._advances += writer.size > before
            if size not in (None, writer.size) or sha256 not in (None, writer.sha256):
                writer.start_over()
                total = -1
                raise _Damaged

        await self._keep_trying(go_on, "the stored file does not have its recorded SHA-256")

    async def upload(self, path: str, file: IO[bytes], name: str, *, direct: bool) -> File:
        """With `direct`, parts go straight to the store where the web allows it."""
        new = NewUpload(name, os.fstat(file.fileno()).st_size)
        hashes = _Hashes(file)

        async def go_on() -> File:
            upload = await self._ask(Upload, path, body=new)
            if upload.file:
                return upload.file
            stored, signed = set(upload.stored_parts), direct and upload.direct
            # A link that fails loses every part in flight, so after a cut there is only one.
            room = asyncio.Semaphore(1 if self._was_cut else _PARTS_AT_ONCE)

            async def send(number: int, span: range, sha256: str) -> None:
                await self._put_part(f"{path}/parts/{number}", file, span, sha256, signed)
                self._advances += 1
                room.release()

            async with task_group() as sending:
                for number, span in enumerate(part_spans(new.size, upload.part_bytes), 1):
                    sha256 = await settled(in_thread(hashes.of_part, span))
                    if number not in stored:
                        await room.acquire()
                        sending.create_task(send(number, span, sha256))
            return await self._ask(File, f"{path}/finish", sha256=hashes.whole.hexdigest())

        return await self._keep_trying(go_on, "the file changed while it was being sent")

    async def _counted(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            self.on_bytes(len(chunk))
            yield chunk

    async def _keep_trying[T](self, go_on: Callable[[], Awaitable[T]], if_damaged: str) -> T:
        damaged, advances = 0, -1
        while True:
            try:
                return await go_on()
            except (*CUTS, Refused, _Damaged) as error:
                if _is_damage(error):
                    if (damaged := damaged + 1) == _DAMAGED_TRIES:
                        raise TransferError(if_damaged) from None
                elif isinstance(error, Refused) and not _may_pass(error):
                    raise
                if advances != self._advances:
                    advances, stuck_since = self._advances, time.monotonic()
                    delays = reconnect_delays(10)
                elif isinstance(error, TimeoutError):  # It may be a very slow link, not a dead one.
                    self._stall_s = min(2 * self._stall_s, _LONGEST_STALL_S)
                if time.monotonic() - stuck_since >= self.patience_s:
                    raise
                self._was_cut = True
                self.on_trouble(error)
            await asyncio.sleep(next(delays))

    async def _ask[T](self, kind: type[T], path: str, body: object = None, **query: str) -> T:
        content = await self.transport.request(
            "POST", path, body, query=query, silence_s=self._stall_s
        )
        return msgspec.json.decode(content, type=kind)

    async def _get(self, path: str, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        response = await self.transport.open("GET", path, headers, silence_s=self._stall_s)
        if from_store := response.status == 307:
            response.release()
            url = response.headers.get("Location", "")
            response = await self.transport.open("GET", url, headers, silence_s=self._stall_s)
        if response.status in (200, 206, 416):
            self._denials = 0
            return response
        refused = await _refusal(response, from_store)
        if from_store and refused.status in (400, 403) and refused.code != "not_s3":
            self._denials += 1  # One may be a URL that expired on its way.
            if self._denials == _DENIED_TRIES:
                raise TransferError(f"the bucket keeps refusing the file: {refused.code}")
        raise refused

    async def _put_part(
        self, path: str, file: IO[bytes], span: range, sha256: str, signed: bool
    ) -> None:
        target = SignedRequest(f"{path}?sha256={sha256}", {})
        if signed:
            target = await self._ask(SignedRequest, path, sha256=sha256)
        loop = asyncio.get_running_loop()
        sending = True

        async def slices() -> AsyncIterator[memoryview]:
            async for piece in read_span(file, span):
                for start in range(0, len(piece), _SLICE_BYTES):
                    self.moved_at = time.monotonic()
                    if sending and not stall.expired():
                        stall.reschedule(loop.time() + self._stall_s)
                    yield memoryview(piece)[start : start + _SLICE_BYTES]
                    self.on_bytes(min(_SLICE_BYTES, len(piece) - start))

        headers = target.headers | {"Content-Length": str(len(span))}
        async with asyncio.timeout(self._stall_s) as stall:
            try:
                response = await self.transport.open("PUT", target.url, headers, data=slices())
                if response.status != 200:
                    raise await _refusal(response, signed)
                await response.read()
            finally:
                sending = False


class _Hashes:
    """Of each part and of the whole, from one reading of the file, however many tries there are."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        self._parts: dict[range, str] = {}
        self.whole = hashlib.sha256()

    def of_part(self, span: range) -> str:
        if span not in self._parts:
            hashes = [self.whole, hashlib.sha256()] if span.start else [self.whole]
            for start in range(span.start, span.stop, PIECE_BYTES):
                size = min(PIECE_BYTES, span.stop - start)
                if len(piece := os.pread(self._descriptor, size, start)) < size:
                    raise TransferError("the file shrank while it was being sent")
                for one in hashes:
                    one.update(piece)
            self._parts[span] = hashes[-1].hexdigest()
        return self._parts[span]


def _length(response: aiohttp.ClientResponse) -> int:
    return -1 if response.content_length is None else response.content_length


async def _refusal(response: aiohttp.ClientResponse, from_store: bool) -> Refused:
    async with response:
        content = await response.content.read(4096)
    if not from_store:
        return refusal(response, content)
    # Only its code: the rest may quote the signed URL.
    found = re.search(rb"<Code>(\w+)</Code>", content)
    code = found[1].decode() if found else "not_s3"
    return Refused(response.status, code, "this is the bucket's answer", from_store=True)


def _is_damage(error: Exception) -> bool:
    codes = ("damaged", "BadDigest", "XAmzContentChecksumMismatch")
    return isinstance(error, _Damaged) or (isinstance(error, Refused) and error.code in codes)


def is_final(error: Exception) -> bool:
    """Whether a transfer that ended with this error gave up for a reason other than patience."""
    return not (_may_pass(error) if isinstance(error, Refused) else isinstance(error, CUTS))


def _may_pass(error: Refused) -> bool:
    if error.status in (413, 426) or error.code == "NoSuchKey":
        return False
    # The bucket's 403 is most often a URL that has expired.
    passing = ("not_towline", "bad_body", "no_upload", "parts_missing")
    return error.from_store or error.status >= 500 or error.code in passing
