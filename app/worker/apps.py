"""Tells a hub that is on another machine which Laravel apps this one has."""

import asyncio
import contextlib
import hashlib
import os
import socket
import time

from app.jobs.laravel_apps import find_apps
from app.protocol import VERSION, AppList
from app.settings import WorkerSettings
from app.streams import in_thread
from app.wire import LARAVEL_JOB
from app.worker.heartbeat import Heart
from app.worker.link import Link, LinkDown

LOOK_EVERY_S = 1.0
ANSWER_WITHIN_S = 10


async def announce_forever(settings: WorkerSettings, link: Link, heart: Heart) -> None:
    if LARAVEL_JOB not in heart.types:
        return
    root = str(settings.queue_worker_allowed_root)
    # The same after a restart, and different for another machine or root, whatever its name.
    host = hashlib.sha256(f"{socket.gethostname()}\0{settings.worker_name}\0{root}".encode())
    told: list[str] | None = None
    told_at = 0.0

    def look() -> list[str]:
        """The hub cannot be sent, and would refuse, a path that is not printable text."""
        return sorted(path for path in find_apps(os.path.realpath(root)) if path.isprintable())

    while True:
        started = time.monotonic()
        # A root that is not mounted says nothing about its apps, so nothing is said.
        with contextlib.suppress(OSError, LinkDown):
            paths = await in_thread(look) if heart.web_wants_apps else None
            if paths is not None and (paths != told or started - told_at > heart.every_s):
                apps = AppList(
                    VERSION, heart.instance, host.hexdigest()[:32], settings.worker_name, paths
                )
                await link.post("/worker/apps", apps, dict, ANSWER_WITHIN_S)
                told, told_at = paths, started
        await asyncio.sleep(min(LOOK_EVERY_S, heart.every_s))
