"""Checks of the web's doors and its store."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from functools import partial

from app.addresses import is_loopback
from app.doctor.findings import Finding, failed, ok, refused, warning
from app.errors import StartupError
from app.jobs.registry import Registry
from app.keys import OUR_FOLDER
from app.settings import WebSettings
from app.storage import open_store
from app.storage.audit import fault_of
from app.storage.store import NotInStore, Store, StoreUnavailable, UnusableKey
from app.web.hook_providers import provider_for
from app.web.jobs.deliveries import Sender
from app.web.listening import tls_context
from app.web.schedules import first_timing
from app.web.sections import check_alerts, job_of_hook, jobs_of_schedules

SHORTEST_TOKEN = 16
STORE_WITHIN_S = 30


def check_tokens(settings: WebSettings) -> Iterator[Finding]:
    fix = "set it to the output of: openssl rand -hex 32"
    tokens = {
        "API_TOKEN": (settings.api_token, "only named tokens can post jobs"),
        "WORKER_TOKEN": (settings.worker_token, "only named tokens can claim jobs"),
        "ADMIN_TOKEN": (settings.admin_token, "nobody can open the dashboard"),
    }
    if settings.queue_worker_allowed_root:
        tokens["QUEUE_WORKER_TOKEN"] = settings.queue_worker_token, "no app can post to the hub"
    doubts = [
        f"{name} is short enough to guess" if token else f"{name} is not set, so {without}"
        for name, (token, without) in tokens.items()
        if len(token or "") < SHORTEST_TOKEN
    ]
    yield from (warning("tokens", doubt, fix) for doubt in doubts)
    if not doubts:
        yield ok("tokens", "all are set")


def check_https(settings: WebSettings) -> Finding:
    try:
        if tls_context(settings):
            return ok("https", "the web ends TLS itself")
    except StartupError as error:
        return refused("https", error)
    if not settings.require_https:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        if is_loopback(f"//{host}"):
            return ok("https", "not required, and the web listens on loopback only")
        detail = f"tokens reach {settings.host} unencrypted"
        return warning("https", detail, "unless you trust that network, set REQUIRE_HTTPS=true")
    if not settings.trusted_proxies:
        fix = "put your proxy's address in TRUSTED_PROXIES, or set TLS_CERT and TLS_KEY"
        return failed("https", "it is required and cannot be had, so every request gets 426", fix)
    if any(network.prefixlen == 0 for network in settings.trusted_proxies):
        detail = "TRUSTED_PROXIES lets anyone pass plain HTTP off as HTTPS"
        return warning("https", detail, "list only your proxy's address")
    return ok("https", "a trusted proxy ends TLS")


def check_sections(settings: WebSettings, registry: Registry) -> None:
    """Raises for the mistakes in the job files that only a web's start would find."""
    for name in jobs_of_schedules(registry, settings.limits):
        first_timing(name, registry.schedules[name], datetime.now(UTC))
    for name, hook in registry.hooks.items():
        job_of_hook(name, hook, registry, settings.limits)
    check_alerts(registry)


def check_secrets(settings: WebSettings, registry: Registry) -> Iterator[Finding]:
    """Reads them as the web does at its start, and sends nothing."""
    sender = partial(Sender, hook_keys={}, require_https=settings.require_https)
    readers: list[Callable[[], object]] = [
        *(partial(sender, *one) for one in registry.destinations.items()),
        *(partial(provider_for, *one) for one in registry.hooks.items()),
    ]
    faults = []
    for read in readers:
        try:
            read()
        except StartupError as error:
            faults.append(refused("secrets", error))
    yield from faults
    if readers and not faults:
        yield ok("secrets", "each destination and hook has what it names")


async def check_store(settings: WebSettings) -> Finding:
    is_bucket = settings.filesystem_disk == "s3"
    fix = "give this user STORAGE_DIR"
    if is_bucket:
        fix = "check S3_ENDPOINT_URL, and that the key may put, get and delete objects"
    try:
        async with asyncio.timeout(STORE_WITHIN_S), open_store(settings) as store:
            fault = await _round_trip(store)
    except StartupError as error:
        return refused("store", error)
    except (StoreUnavailable, UnusableKey, NotInStore, TimeoutError) as error:
        return failed("store", str(error) or "it did not take a file", fix)
    if fault:
        return failed("store", f"a file that was just stored {fault}", fix)
    where = f"the bucket {settings.s3_bucket}" if is_bucket else "the folder"
    return ok("store", f"a file went to {where}, came back, and was deleted")


async def _round_trip(store: Store) -> str | None:
    async def content() -> AsyncIterator[bytes]:
        yield os.urandom(1024)

    file_id = uuid.uuid4()
    staged = await store.begin(file_id, f"{OUR_FOLDER}/check-{file_id}")
    try:
        digest = await store.write(staged, content(), 1024)
        await store.publish(staged)
        return await fault_of(store, staged.key, *digest)
    finally:
        with contextlib.suppress(StoreUnavailable):
            await store.discard(staged)
        await store.delete(staged.key)
