"""A store in a folder. Several web processes can share it."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from pathlib import Path
from typing import IO
from uuid import UUID

from app.disk import make_folders, sync
from app.keys import OUR_FOLDER
from app.storage.store import (
    Digest,
    NotInStore,
    Part,
    Staged,
    Stat,
    StoreUnavailable,
    Unreadable,
    UnusableKey,
    checked_aside,
)
from app.streams import PIECE_BYTES, HashingWriter, in_thread, read_span, settled
from app.wire import SignedRequest

_ABSENT = (FileNotFoundError, NotADirectoryError)


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except _ABSENT:
        raise NotInStore from None
    except OSError as error:
        raise StoreUnavailable(f"STORAGE_DIR on the web: {error.strerror}") from error


class LocalStore:
    """An upload is a folder: the file `data`, and an empty file named for each part in it."""

    signs = False

    def __init__(self, root: Path) -> None:
        self._root = root
        self._uploads = root / OUR_FOLDER / "uploads"

    async def begin(self, file_id: UUID, key: str) -> Staged:
        staged = Staged(file_id, key, str(file_id))

        def make() -> None:
            make_folders(self._root / OUR_FOLDER, mode=0o700)
            self._folder(staged).mkdir(parents=True, exist_ok=True)
            self._data(staged).touch()

        try:
            await in_thread(make)
        except OSError as error:
            raise StoreUnavailable(f"STORAGE_DIR on the web: {error.strerror}") from error
        return staged

    async def write(self, staged: Staged, chunks: AsyncIterable[bytes], at_most: int) -> Digest:
        with _errors(), self._data(staged).open("r+b") as data:
            writer = HashingWriter(data)
            await writer.take(chunks)
            await settled(in_thread(os.fsync, data.fileno()))
        return Digest(writer.size, writer.sha256)

    async def write_part(self, staged: Staged, part: Part, chunks: AsyncIterable[bytes]) -> None:
        def keep(checked: IO[bytes]) -> None:
            with self._data(staged).open("r+b") as data:
                checked.seek(0)
                data.seek(part.span.start)
                shutil.copyfileobj(checked, data, PIECE_BYTES)
                data.flush()
                os.fsync(data.fileno())
            (self._folder(staged) / str(part.number)).touch()

        with _errors():
            async with checked_aside(part, chunks, self._folder(staged)) as aside:
                await settled(in_thread(keep, aside))

    async def sign_part(self, staged: Staged, part: Part) -> SignedRequest:
        raise TypeError("a folder signs nothing")

    async def parts(self, staged: Staged) -> list[int]:
        with _errors():
            names = await in_thread(os.listdir, self._folder(staged))
        if "data" not in names:
            raise NotInStore
        return sorted(int(name) for name in names if name.isdigit())

    async def check_target(self, staged: Staged) -> None:
        with _errors():
            await in_thread(_prepare, self._root / staged.key)

    async def publish(self, staged: Staged) -> None:
        with _errors():
            await settled(in_thread(self._publish, staged))

    def _publish(self, staged: Staged) -> None:
        data, target = self._data(staged), self._root / staged.key
        _prepare(target)
        try:
            if target.exists():
                shutil.copymode(target, data)
            _move(data, target)
        except FileNotFoundError:
            if not (data.parent.is_dir() and target.is_file()):  # Otherwise this is a repeat.
                raise
        sync(target.parent)

    async def tidy(self, staged: Staged) -> None:
        with contextlib.suppress(StoreUnavailable):
            await self.discard(staged)

    async def discard(self, staged: Staged) -> None:
        with contextlib.suppress(NotInStore), _errors():
            await in_thread(shutil.rmtree, self._folder(staged))

    async def stat(self, key: str) -> Stat:
        with _errors():
            return _stat(await in_thread(os.stat, self._root / key))

    async def read(self, key: str, span: range, etag: str) -> AsyncGenerator[bytes]:
        with _errors(), _opened(self._root / key) as file:
            async for piece in read_span(file, span):
                if _stat(os.fstat(file.fileno())).etag != etag:
                    raise NotInStore
                yield piece

    async def sign_read(self, key: str) -> str:
        raise TypeError("a folder signs nothing")

    async def delete(self, key: str) -> None:
        with contextlib.suppress(NotInStore), _errors():
            await in_thread(os.unlink, self._root / key)

    def _folder(self, staged: Staged) -> Path:
        return self._uploads / str(staged.file_id)

    def _data(self, staged: Staged) -> Path:
        return self._folder(staged) / "data"


def _opened(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except PermissionError:
        raise Unreadable from None


def _stat(found: os.stat_result) -> Stat:
    if not stat.S_ISREG(found.st_mode):
        raise NotInStore
    return Stat(found.st_size, f'"{found.st_mtime_ns:x}-{found.st_size:x}"')


def _prepare(target: Path) -> None:
    try:
        make_folders(target.parent)
    except FileExistsError, NotADirectoryError:
        raise UnusableKey("a file is in place of its folder") from None
    if target.is_dir():
        raise UnusableKey("it is a folder")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "the key's folder may not be written")


def _move(source: Path, target: Path) -> None:
    """Readers see the old content or the new, even where the user's folder is on another disk."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        beside = target.with_name(f".towline-{source.parent.name}")
        try:
            shutil.copyfile(source, beside)
            sync(beside)
            beside.replace(target)
        finally:
            beside.unlink(missing_ok=True)
