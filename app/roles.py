"""`towline run`: starts the role that APP_ROLE names. Each role imports only its own code."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Callable, Mapping

from app.jobs.registry import load_registry
from app.settings import Settings, WebSettings, WorkerSettings


def on_stop_signal(callback: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, callback)


async def run_role(environment: Mapping[str, str]) -> None:
    if Settings.read(environment).app_role == "web":
        await _run_web(WebSettings.read(environment))
    else:
        await _run_worker(WorkerSettings.read(environment))


async def _run_web(settings: WebSettings) -> None:
    from app.web.server import serving

    _allow_many_connections()
    stop = asyncio.Event()
    async with serving(settings, load_registry(settings.app_jobs)) as url:
        on_stop_signal(stop.set)
        _tune_collector()
        logging.getLogger("towline.web").info("serving on %s", url)
        await stop.wait()


async def _run_worker(settings: WorkerSettings) -> None:
    from app.worker.worker import Worker

    worker = Worker(settings, load_registry(settings.app_jobs))
    on_stop_signal(worker.stop)
    _tune_collector()
    await worker.run()


def _allow_many_connections() -> None:
    """Each parked claim is one, and a service often starts with a limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower ceiling of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _tune_collector() -> None:
    """By default one batch of jobs sets off several collections, each of which finds nothing."""
    gc.freeze()
    gc.set_threshold(20_000)
