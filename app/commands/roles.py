"""`towline run` and `towline dev`."""

import os
import signal
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import click

EXIT_WITHIN_S = 2


@click.command()
def run() -> None:
    """Run the role that APP_ROLE names: web (the default) or worker."""
    from app.roles import run_role

    _start(run_role)


@click.command()
@click.option("--sample", is_flag=True, help="Also run one sample job, and print its result.")
def dev(sample: bool) -> None:
    """Run both roles on loopback, with no setting needed."""

    async def run_both(environment: Mapping[str, str]) -> None:
        from app.dev import run_dev  # After .env, since aiohttp reads SSL_CERT_FILE on import.

        await run_dev(environment, sample=sample)

    _start(run_both)


def _start(command: Callable[[Mapping[str, str]], Coroutine[Any, Any, None]]) -> None:
    import uvloop

    from app.errors import StartupError
    from app.logs import log_to_stderr
    from app.settings import Settings, load_dotenv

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
        raise click.ClickException(str(error)) from None
