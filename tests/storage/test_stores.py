"""One suite for both back ends."""

import hashlib
import os
import random
import tempfile
import uuid

import aiohttp
import pytest
from support import environment
from yarl import URL

from app.errors import StartupError
from app.limits import MIB
from app.settings import WebSettings
from app.storage import open_store
from app.storage.store import DamagedPart, NotInStore, Part, StoreUnavailable, UnusableKey
from app.streams import part_bytes, part_spans

LARGE = random.Random(1).randbytes(17 * MIB)


def opened(**settings):
    return open_store(WebSettings.read(environment(database_url="embedded", **settings)))


@pytest.fixture
async def store(disk):
    async with opened(**disk.settings) as store:
        yield store


async def chunks(content, size=300_001):
    for start in range(0, len(content), size):
        yield content[start : start + size]


def parts_of(content):
    for number, span in enumerate(part_spans(len(content), part_bytes(len(content))), 1):
        piece = content[span.start : span.stop]
        yield Part(number, span, hashlib.sha256(piece).hexdigest()), piece


async def read(store, key, span):
    stat = await store.stat(key)
    return b"".join([piece async for piece in store.read(key, span, stat.etag)])


@pytest.mark.parametrize("size", [0, 1, 8 * MIB, 8 * MIB + 1, 17 * MIB])
async def test_a_stream_comes_back_as_it_went_in(store, disk, size):
    content, key = LARGE[:size], "docs/ใบ เสร็จ+1%20?.bin"
    staged = await store.begin(uuid.uuid4(), key)
    digest = await store.write(staged, chunks(content), at_most=50 * MIB)
    assert digest == (size, hashlib.sha256(content).hexdigest())
    with pytest.raises(NotInStore):
        await store.stat(key)
    await store.publish(staged)
    await store.publish(staged)
    await store.tidy(staged)
    assert disk.get(key) == await read(store, key, range(size)) == content
    assert await read(store, key, range(size // 3, size // 2)) == content[size // 3 : size // 2]
    assert (disk.stored(), disk.unfinished()) == ({key}, 0)
    await store.delete(key)
    await store.delete(key)
    assert disk.stored() == set()


async def test_parts_come_in_any_order_and_a_damaged_repeat_spoils_nothing(store, disk):
    staged = await store.begin(uuid.uuid4(), "a")
    first, second, third = parts_of(LARGE)
    for part, piece in (third, first, first):
        await store.write_part(staged, part, chunks(piece))
    for wrong in (second[1], first[1][:-1]):
        with pytest.raises(DamagedPart):
            await store.write_part(staged, first[0], chunks(wrong))
    assert await store.parts(staged) == [1, 3]
    await store.write_part(staged, second[0], chunks(second[1]))
    await store.publish(staged)
    assert disk.get("a") == LARGE


async def test_a_discarded_upload_is_gone_and_does_not_pass_for_an_older_file(store, disk):
    disk.put("a", b"older")
    staged = await store.begin(uuid.uuid4(), "a")
    await store.write(staged, chunks(b"newer"), at_most=5)
    assert disk.unfinished() == 1
    await store.discard(staged)
    await store.discard(staged)
    for call in (store.parts, store.publish):
        with pytest.raises(NotInStore):
            await call(staged)
    assert (disk.get("a"), disk.unfinished()) == (b"older", 0)


async def test_a_replaced_file_is_not_read_under_its_old_tag(store, disk):
    disk.put("a", b"one")
    old = await store.stat("a")
    disk.put("a", b"other")
    with pytest.raises(NotInStore):
        await anext(store.read("a", range(3), old.etag))


async def test_a_folder_is_not_a_file(store, disk):
    disk.put("docs/a", b"one")
    for key in ("docs", "docs/a/b"):
        with pytest.raises(NotInStore):
            await store.stat(key)


def test_the_largest_file_fits_in_the_parts_that_s3_allows():
    for size in (80_000 * MIB, 80_000 * MIB + 1, 4096 * 2**30):
        spans = part_spans(size, part_bytes(size))
        assert len(spans) <= 10_000 and sum(map(len, spans)) == size


async def test_a_signed_part_is_good_for_exactly_its_bytes(bucket):
    async with opened(**bucket.settings) as store, aiohttp.ClientSession() as session:
        staged = await store.begin(uuid.uuid4(), "a")
        ((part, piece),) = parts_of(b"right")
        signed = await store.sign_part(staged, part)
        ((other, _),) = parts_of(b"wrong")
        other_headers = (await store.sign_part(staged, other)).headers

        async def put(content, headers):
            url = URL(signed.url, encoded=True)
            async with session.put(url, data=content, headers=headers) as got:
                return got.status

        assert await put(b"wrong", signed.headers) == 400
        assert await put(b"wrong", other_headers) == 403
        assert await put(b"right and more", signed.headers) == 403
        assert await store.parts(staged) == []
        assert await put(piece, signed.headers) == 200


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"s3_bucket": "not-there"}, "there is no bucket not-there"),
        ({"aws_secret_access_key": "mistyped-secret"}, "403; check AWS_ACCESS_KEY_ID"),
        ({"s3_bucket": ""}, "S3_BUCKET is not set"),
        ({"s3_bucket": "s3://files"}, "name alone"),
        ({"s3_worker_endpoint_url": "http://store.test", "require_https": True}, "plain http"),
    ],
)
async def test_a_wrong_bucket_setting_stops_the_start(bucket, wrong, said):
    with pytest.raises(StartupError, match=said):
        async with opened(**bucket.settings | wrong):
            pass


async def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    async with opened(storage_dir=tmp_path / "file") as store:
        with pytest.raises(StoreUnavailable, match="STORAGE_DIR"):
            await store.begin(uuid.uuid4(), "a")


async def test_a_key_under_a_file_is_unusable_in_a_folder(tmp_path):
    (tmp_path / "a").touch()
    async with opened(storage_dir=tmp_path) as store:
        with pytest.raises(UnusableKey):
            await store.publish(await store.begin(uuid.uuid4(), "a/b"))


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
async def test_a_prefix_may_be_on_another_disk(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (tmp_path / "docs").symlink_to(elsewhere)
        async with opened(storage_dir=tmp_path) as store:
            staged = await store.begin(uuid.uuid4(), "docs/a")
            await store.write(staged, chunks(b"content"), at_most=7)
            await store.publish(staged)
        assert os.listdir(elsewhere) == ["a"]
        assert (tmp_path / "docs/a").read_bytes() == b"content"
