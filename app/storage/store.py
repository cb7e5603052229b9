"""The one interface to a store.

Bytes first go to an upload, which nobody can read. Publishing puts them under the key in one step.
"""

import contextlib
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol
from uuid import UUID

from app.streams import HashingWriter
from app.wire import SignedRequest


class StoreUnavailable(Exception):
    """It may pass, or an operator can mend it. Its text names no secret."""


class NotInStore(Exception):
    """There is no such key, or no such upload."""


class UnusableKey(Exception):
    """The store cannot hold a file under this key, and never will."""


class Unreadable(Exception):
    """The file is there, and the web may not read it."""


class DamagedPart(Exception):
    """What arrived is not the size or the SHA-256 that its sender gave."""


class Staged(NamedTuple):
    file_id: UUID
    key: str
    upload: str


class Part(NamedTuple):
    number: int
    span: range
    sha256: str


class Digest(NamedTuple):
    size: int
    sha256: str


class Stat(NamedTuple):
    size: int
    etag: str  # Quoted. It changes when the content does.


class Store(Protocol):
    signs: bool  # Whether others can reach it by signed URLs.

    async def begin(self, file_id: UUID, key: str) -> Staged: ...

    async def write(self, staged: Staged, chunks: AsyncIterable[bytes], at_most: int) -> Digest:
        """The whole content, in one stream."""

    async def write_part(self, staged: Staged, part: Part, chunks: AsyncIterable[bytes]) -> None:
        """In any order, and safe to repeat. A damaged part changes nothing."""

    async def sign_part(self, staged: Staged, part: Part) -> SignedRequest:
        """A short-lived PUT that is good for exactly these bytes."""

    async def parts(self, staged: Staged) -> list[int]: ...

    async def check_target(self, staged: Staged) -> None:
        """Raises what publishing would, as far as that can be told without doing it."""

    async def publish(self, staged: Staged) -> None:
        """Durable once it returns, and safe to repeat until `tidy`."""

    async def tidy(self, staged: Staged) -> None:
        """Clears what a published upload has left behind. It never fails."""

    async def discard(self, staged: Staged) -> None:
        """Clears an upload, published or not."""

    async def stat(self, key: str) -> Stat: ...

    def read(self, key: str, span: range, etag: str) -> AsyncGenerator[bytes]:
        """Raises NotInStore if the content is no longer the one with this tag."""

    async def sign_read(self, key: str) -> str: ...

    async def delete(self, key: str) -> None: ...


@contextlib.asynccontextmanager
async def checked_aside(
    part: Part, chunks: AsyncIterable[bytes], folder: Path | None = None
) -> AsyncIterator[IO[bytes]]:
    """The part in a file with no name, so that a bad repeat cannot spoil one that is stored."""
    with tempfile.TemporaryFile(dir=folder) as aside:
        writer = HashingWriter(aside)
        await writer.take(chunks)
        if (writer.size, writer.sha256) != (len(part.span), part.sha256):
            raise DamagedPart
        yield aside
