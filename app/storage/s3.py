"""A store in an S3 bucket. Every upload is a multipart one, which is unseen until it completes."""

import asyncio
import base64
import contextlib
import hashlib
import itertools
import logging
import mimetypes
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from typing import IO, TYPE_CHECKING, Any
from uuid import UUID

import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from app.errors import StartupError
from app.settings import WebSettings
from app.storage.store import (
    Digest,
    NotInStore,
    Part,
    Staged,
    Stat,
    StoreUnavailable,
    UnusableKey,
    checked_aside,
)
from app.streams import PIECE_BYTES, HashingWriter, part_bytes
from app.tasks import task_group
from app.wire import SignedRequest

if TYPE_CHECKING:
    from types_aiobotocore_s3 import S3Client
    from types_aiobotocore_s3.type_defs import CompletedPartTypeDef

log = logging.getLogger("towline.storage")
SIGNED_FOR_S = 300  # A request has to start within this; it may then take any time.
_PARTS_IN_FLIGHT = 3
_FILE_ID = "towline-file"
_ABSENT = {"404", "NoSuchKey", "NoSuchUpload", "PreconditionFailed"}
_UNUSABLE = {
    "KeyTooLongError",
    "XMinioInvalidObjectName",
    "XMinioObjectExistsAsDirectory",
    "XMinioParentIsObject",
}


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        if code in _ABSENT:
            raise NotInStore from None
        if code in _UNUSABLE:
            raise UnusableKey(f"the bucket answered {code}") from None
        raise StoreUnavailable(f"the bucket answered {code} to {error.operation_name}") from error
    except (BotoCoreError, aiohttp.ClientError, OSError) as error:
        raise StoreUnavailable(f"the bucket cannot be used ({type(error).__name__})") from error


@contextlib.asynccontextmanager
async def open_bucket(settings: WebSettings) -> AsyncIterator[S3Store]:
    session = get_session()

    def client(endpoint_url: str | None) -> contextlib.AbstractAsyncContextManager[S3Client]:
        config = AioConfig(
            signature_version="s3v4",
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            # Each part carries its own SHA-256. A second one would be computed on the event loop.
            s3={"payload_signing_enabled": False},
            retries={"mode": "standard", "total_max_attempts": 2},
            connect_timeout=5,
            max_pool_connections=1000,  # A slow download holds one for as long as it takes.
        )
        return session.create_client(
            "s3",
            endpoint_url=endpoint_url,
            region_name=settings.aws_region,
            aws_access_key_id=settings.aws_access_key_id,
            aws_secret_access_key=settings.aws_secret_access_key,
            aws_session_token=settings.aws_session_token,
            config=config,
        )

    assert settings.s3_bucket
    async with contextlib.AsyncExitStack() as stack:
        try:
            ours = signer = await stack.enter_async_context(client(settings.s3_endpoint_url))
            if settings.s3_worker_endpoint_url:
                signer = await stack.enter_async_context(client(settings.s3_worker_endpoint_url))
        except (BotoCoreError, ValueError) as error:
            raise StartupError(f"the AWS_* settings cannot be used: {error}") from None
        await _check(ours, settings.s3_bucket)
        yield S3Store(ours, signer, settings.s3_bucket)


async def _check(client: S3Client, bucket: str) -> None:
    """A wrong setting stops the start. A store that is down does not: other jobs can go on."""
    try:
        async with asyncio.timeout(10):
            found = await client.head_bucket(Bucket=bucket)
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if status == 404:
            raise StartupError(f"S3_BUCKET: there is no bucket {bucket}; create it") from None
        if status < 500:
            raise StartupError(
                f"S3_BUCKET: {bucket} answered {status}; check AWS_ACCESS_KEY_ID, "
                "AWS_SECRET_ACCESS_KEY and AWS_REGION, and that the key has s3:ListBucket"
            ) from None
        log.warning("the bucket answered %d; files get 503 until it is back", status)
    except NoCredentialsError:
        raise StartupError("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3") from None
    except (BotoCoreError, OSError) as error:
        log.warning("the bucket does not answer; files get 503 until it does: %r", error)
    else:
        # AWS redirects our own requests to the right region, but not signed URLs.
        ours = client.meta.region_name.replace("aws-global", "us-east-1")
        region = found.get("BucketRegion", ours)
        if region != ours and client.meta.endpoint_url.endswith(".amazonaws.com"):
            raise StartupError(f"the bucket is in {region}; set AWS_REGION={region}")


class S3Store:
    signs = True

    def __init__(self, client: S3Client, signer: S3Client, bucket: str) -> None:
        self._client, self._signer, self._bucket = client, signer, bucket

    async def begin(self, file_id: UUID, key: str) -> Staged:
        with _errors():
            made = await self._client.create_multipart_upload(
                Bucket=self._bucket,
                Key=key,
                ChecksumAlgorithm="SHA256",
                # The user's app may serve a saved output straight from the bucket.
                ContentType=mimetypes.guess_type(key)[0] or "application/octet-stream",
                Metadata={_FILE_ID: str(file_id)},
            )
        return Staged(file_id, key, made["UploadId"])

    async def write(self, staged: Staged, chunks: AsyncIterable[bytes], at_most: int) -> Digest:
        stream, whole, size = aiter(chunks), hashlib.sha256(), 0
        room = asyncio.Semaphore(_PARTS_IN_FLIGHT)
        left_over: bytes | None = b""

        async def one_part() -> AsyncIterator[bytes]:
            nonlocal left_over
            wanted = part_bytes(at_most)
            while left_over is not None and len(left_over) <= wanted:
                yield left_over
                wanted -= len(left_over)
                left_over = await anext(stream, None)
            if left_over is not None:  # Some stores want all parts but the last to be one size.
                yield left_over[:wanted]
                left_over = left_over[wanted:]

        async def send(part: Part, aside: IO[bytes]) -> None:
            with aside:
                await self._put(staged, part, aside)
            room.release()

        # Parts wait on disk, so that many slow uploads at once take little memory.
        with _errors():
            async with task_group() as sending:
                for number in itertools.count(1):
                    await room.acquire()
                    aside = tempfile.TemporaryFile()  # noqa: SIM115
                    writer = HashingWriter(aside, also=whole.update)
                    try:
                        await writer.take(one_part())
                    except BaseException:
                        aside.close()
                        raise
                    part = Part(number, range(size, size + writer.size), writer.sha256)
                    sending.create_task(send(part, aside))
                    size += writer.size
                    if left_over is None:
                        break
        return Digest(size, whole.hexdigest())

    async def write_part(self, staged: Staged, part: Part, chunks: AsyncIterable[bytes]) -> None:
        with _errors():
            async with checked_aside(part, chunks) as aside:
                await self._put(staged, part, aside)

    async def _put(self, staged: Staged, part: Part, content: IO[bytes]) -> None:
        content.seek(0)
        await self._client.upload_part(Body=content, **self._about_part(staged, part))

    async def sign_part(self, staged: Staged, part: Part) -> SignedRequest:
        about = self._about_part(staged, part)
        with _errors():
            url = await self._signer.generate_presigned_url("upload_part", about, SIGNED_FOR_S)
        return SignedRequest(url, {"x-amz-checksum-sha256": about["ChecksumSHA256"]})

    async def parts(self, staged: Staged) -> list[int]:
        return [part["PartNumber"] for part in await self._list_parts(staged)]

    async def check_target(self, staged: Staged) -> None:
        """The bucket judged the key, and our right to it, when the upload began."""

    async def publish(self, staged: Staged) -> None:
        try:
            parts = await self._list_parts(staged)
            with _errors():
                await self._client.complete_multipart_upload(
                    MultipartUpload={"Parts": parts}, **self._about(staged)
                )
        except NotInStore:
            with _errors():
                found = await self._client.head_object(Bucket=self._bucket, Key=staged.key)
            if found["Metadata"].get(_FILE_ID) != str(staged.file_id):  # Otherwise a repeat.
                raise

    async def tidy(self, staged: Staged) -> None:
        """A completed upload leaves nothing."""

    async def discard(self, staged: Staged) -> None:
        with contextlib.suppress(NotInStore), _errors():
            await self._client.abort_multipart_upload(**self._about(staged))

    async def stat(self, key: str) -> Stat:
        with _errors():
            found = await self._client.head_object(Bucket=self._bucket, Key=key)
        return Stat(found["ContentLength"], found["ETag"])

    async def read(self, key: str, span: range, etag: str) -> AsyncGenerator[bytes]:
        if not span:
            return
        with _errors():
            found = await self._client.get_object(
                Bucket=self._bucket, Key=key, Range=f"bytes={span[0]}-{span[-1]}", IfMatch=etag
            )
            async with found["Body"]:
                while piece := await found["Body"].read(PIECE_BYTES):
                    yield piece

    async def sign_read(self, key: str) -> str:
        about = {"Bucket": self._bucket, "Key": key}
        with _errors():
            return await self._signer.generate_presigned_url("get_object", about, SIGNED_FOR_S)

    async def delete(self, key: str) -> None:
        with contextlib.suppress(NotInStore), _errors():
            await self._client.delete_object(Bucket=self._bucket, Key=key)

    async def _list_parts(self, staged: Staged) -> list[CompletedPartTypeDef]:
        wanted = ("PartNumber", "ETag", "ChecksumSHA256")
        with _errors():
            pages = self._client.get_paginator("list_parts").paginate(**self._about(staged))
            listed = [part async for page in pages for part in page.get("Parts", ())]
        kept: list[Any] = [{k: v for k, v in part.items() if k in wanted} for part in listed]
        return kept

    def _about(self, staged: Staged) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": staged.key, "UploadId": staged.upload}

    def _about_part(self, staged: Staged, part: Part) -> dict[str, Any]:
        return self._about(staged) | {
            "PartNumber": part.number,
            "ContentLength": len(part.span),
            "ChecksumSHA256": base64.b64encode(bytes.fromhex(part.sha256)).decode(),
        }
