"""`towline run`: starts the role that APP_ROLE names. Each role imports only its own code."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import uvloop

from app.errors import StartupError
from app.jobs.registry import load_registry
from app.logs import log_to_stderr
from app.settings import Settings, WebSettings, WorkerSettings, load_dotenv

EXIT_WITHIN_S = 2


def start(command: Callable[[Mapping[str, str]], Coroutine[Any, Any, None]]) -> None:
    async def run_and_leave() -> None:
        environment = dict(os.environ)
        os.environ.pop("WORKER_TOKEN", None)  # A handler may start a program by its own means.
        await command(environment)
        # A thread that a stopped handler left running would hold up the exit, and go on working.
        timer = threading.Timer(EXIT_WITHIN_S, os._exit, [0])
        timer.daemon = True
        timer.start()

    # Until a role has its own handler, Ctrl-C ends it at once, even while a thread is fetching.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        load_dotenv()
        log_to_stderr(Settings.read(os.environ).log_format)
        uvloop.run(run_and_leave())
    except StartupError as error:
        raise SystemExit(f"Error: {error}") from None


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
