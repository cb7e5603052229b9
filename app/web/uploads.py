"""Getting files into the store, in one stream or in parts, for producers and workers alike."""

import contextlib
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator

from app.keys import our_key
from app.limits import Limits
from app.queue import files
from app.queue.database import Database
from app.queue.files import FileRow, Place
from app.storage.store import DamagedPart, NotInStore, Part, Staged, Store, StoreUnavailable
from app.streams import part_bytes, part_spans
from app.web.http import ApiError, invalid
from app.wire import File, NewUpload, SignedRequest, Upload


def staged(file: FileRow) -> Staged:
    assert file.upload
    return Staged(file.id, file.key, file.upload)


class Uploads:
    """`save_to` is the user's key for an output. It is published there only when its job is won."""

    def __init__(self, db: Database, store: Store, limits: Limits) -> None:
        self._db, self._store, self._limits = db, store, limits

    async def stream(
        self,
        place: Place,
        save_to: str | None,
        name: str,
        chunks: AsyncIterable[bytes],
        size: int | None,
        sha256: str | None,
    ) -> File:
        """`size` and `sha256` are what the sender announced, if anything."""
        chunks = _counted(chunks, self._limits.check_file)
        self._limits.check_file(size or 0)
        file = await self._replace(place, save_to, name, None)
        try:
            at_most = self._limits.file_bytes if size is None else size
            with _still_there():
                digest = await self._store.write(staged(file), chunks, at_most)
            if sha256 not in (None, digest.sha256):
                raise _damaged()
            return await self._seal(file, *digest)
        except Exception:
            await files.forget(self._db, file.id)
            raise

    async def begin(self, place: Place, save_to: str | None, new: NewUpload) -> Upload:
        """Starts an upload in parts, or says how far the one in this place has come."""
        self._limits.check_file(new.size)
        each, direct = part_bytes(new.size), self._store.signs
        file = await files.at(self._db, place)
        if file and (file.name, file.size) == (new.name, new.size):
            with contextlib.suppress(NotInStore):
                if file.sha256:
                    return Upload(each, [], direct, await self._publish_ours(file))
                return Upload(each, await self._store.parts(staged(file)), direct, None)
        await self._replace(place, save_to, new.name, new.size)
        return Upload(each, [], direct, None)

    async def write_part(
        self, place: Place, number: int, sha256: str, size: int | None, chunks: AsyncIterable[bytes]
    ) -> None:
        file, part = await self._part(place, number, sha256)
        wrong_size = invalid(f"part {number} must have {len(part.span)} bytes")
        if size not in (None, len(part.span)):  # A proxy may send it on without a length.
            raise wrong_size

        def check(seen: int) -> None:
            if seen > len(part.span):
                raise wrong_size

        chunks = _counted(chunks, check)
        try:
            with _still_there():
                await self._store.write_part(staged(file), part, chunks)
        except DamagedPart:
            raise _damaged() from None

    async def sign_part(self, place: Place, number: int, sha256: str) -> SignedRequest:
        if not self._store.signs:
            raise ApiError(409, "not_direct", "this store signs nothing; PUT the part to this path")
        file, part = await self._part(place, number, sha256)
        return await self._store.sign_part(staged(file), part)

    async def finish(self, place: Place, sha256: str) -> File:
        file, spans = await self._begun(place)
        if not file.sha256:
            with _still_there():
                stored = await self._store.parts(staged(file))
            if missing := set(range(1, len(spans) + 1)).difference(stored):
                raise ApiError(409, "parts_missing", f"part {min(missing)} has not arrived; PUT it")
        return await self._seal(file, spans[-1].stop, sha256)

    async def _replace(
        self, place: Place, save_to: str | None, name: str, size: int | None
    ) -> FileRow:
        file_id = uuid.uuid4()
        begun = await self._store.begin(file_id, save_to or our_key(file_id))
        file = FileRow(file_id, begun.key, save_to is None, name, size, None, begun.upload)
        try:
            if not await files.add(self._db, file, place):
                if old := await files.at(self._db, place):
                    await files.forget(self._db, old.id)
                if not await files.add(self._db, file, place):
                    message = "another file has been uploaded under this name; use a new one"
                    raise ApiError(409, "already_finished", message)
        except Exception:
            with contextlib.suppress(StoreUnavailable):
                await self._store.discard(begun)
            raise
        return file

    async def _begun(self, place: Place) -> tuple[FileRow, list[range]]:
        file = await files.at(self._db, place)
        if file is None or file.size is None:
            raise _no_upload()
        return file, part_spans(file.size, part_bytes(file.size))

    async def _part(self, place: Place, number: int, sha256: str) -> tuple[FileRow, Part]:
        file, spans = await self._begun(place)
        if file.sha256:
            raise ApiError(409, "already_finished", "this upload is finished; begin another")
        if not 1 <= number <= len(spans):
            raise invalid(f"this upload's parts are 1 to {len(spans)}")
        if place.attempt is None:
            await files.postpone(self._db, file.id)
        return file, Part(number, spans[number - 1], sha256)

    async def _seal(self, file: FileRow, size: int, sha256: str) -> File:
        sealed = await files.seal(self._db, file.id, size, sha256)
        if sealed is None:
            raise _no_upload()
        with _still_there():
            return await self._publish_ours(sealed)

    async def _publish_ours(self, file: FileRow) -> File:
        if file.ours and file.upload:
            await self._store.publish(staged(file))
            await files.mark_published(self._db, {file.id: None})
            await self._store.tidy(staged(file))
        return file.shown()


async def _counted(
    chunks: AsyncIterable[bytes], check: Callable[[int], None]
) -> AsyncIterator[bytes]:
    seen = 0
    async for chunk in chunks:
        check(seen := seen + len(chunk))
        yield chunk


@contextlib.contextmanager
def _still_there() -> Iterator[None]:
    try:
        yield
    except NotInStore:
        raise _no_upload() from None


def _no_upload() -> ApiError:
    return ApiError(404, "no_upload", "this upload was not begun, or was abandoned; begin it again")


def _damaged() -> ApiError:
    return ApiError(400, "damaged", "the bytes that arrived do not have the SHA-256 given; resend")
