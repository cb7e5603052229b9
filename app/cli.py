"""The `towline` command. Imports are late, so that --help is quick."""

import logging
import os
import signal
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import click


@click.group()
@click.version_option(package_name="towline")
def main() -> None:
    """Towline keeps jobs on a web host and runs them on workers anywhere.

    Settings come from the environment, then from .env in this folder.
    """


@main.command()
def run() -> None:
    """Run the role that APP_ROLE names: web (the default) or worker."""
    from app.roles import run_role

    _start(run_role)


@main.command()
@click.option("--sample", is_flag=True, help="Also run one sample job, and print its result.")
def dev(sample: bool) -> None:
    """Run both roles on loopback, with no setting needed."""
    from app.dev import run_dev

    _start(lambda environment: run_dev(environment, sample=sample))


def _start(command: Callable[[Mapping[str, str]], Coroutine[Any, Any, None]]) -> None:
    import uvloop

    from app.errors import StartupError
    from app.settings import load_dotenv

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # Until a role has its own handler, Ctrl-C ends it at once, even while a thread is fetching.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        load_dotenv()
        uvloop.run(command(os.environ))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
