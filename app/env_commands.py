"""`towline env`: a Laravel app's jobs, for CI. Imports are late, so that --help is quick."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import click

if TYPE_CHECKING:
    from app.client import Client

T = TypeVar("T")
EXIT_JOBS_FAILED, EXIT_TIMEOUT, EXIT_NO_ANSWER = 1, 3, 4  # click has 2, for a mistake in usage.
_timeout = click.option(
    "--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Then give up, with exit code 3."
)


@click.group()
def env() -> None:
    """Control the jobs of one Laravel app, named by its slug.

    The web is found by TOWLINE_URL and TOWLINE_TOKEN. If it cannot be reached, or refuses, the
    exit code is 4.
    """


@env.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_all(as_json: bool) -> None:
    """Show each environment, and how many jobs it has."""
    import msgspec

    found = _ask(lambda client: client.envs())
    if as_json:
        click.echo(msgspec.json.encode(found))
        return
    width = max((len(one.slug) for one in found), default=4)
    click.echo(f"{'SLUG':<{width}}  HELD      DUE  DELAYED  RUNNING   FAILED")
    for one in found:
        counts = "".join(f"{n:>9}" for n in (one.due, one.delayed, one.running, one.failed))
        click.echo(f"{one.slug:<{width}}  {'yes' if one.held else 'no':<4}{counts}")


@env.command()
@click.argument("slug")
@_timeout
def hold(slug: str, timeout: float | None) -> None:
    """Start no more of its jobs, and return once the running ones have ended."""
    _ask(lambda client: client.hold_env(slug, timeout=timeout))
    click.echo(f"{slug} is held, and nothing of it is running")


@env.command()
@click.argument("slug")
def resume(slug: str) -> None:
    """Let its jobs run again. Failures before now no longer count for `wait`."""
    _ask(lambda client: client.resume_env(slug))
    click.echo(f"{slug} is resumed")


@env.command()
@click.argument("slug")
@_timeout
def wait(slug: str, timeout: float | None) -> None:
    """Return once nothing is due or running. Exit with 1 if a job failed since the last resume."""
    delayed = _ask(lambda client: client.wait_for_env(slug, timeout=timeout)).delayed
    click.echo(f"{slug} has nothing due or running, and {delayed} delayed")


@env.command()
@click.argument("slug")
def drop(slug: str) -> None:
    """Cancel all its jobs and clear its hold, so that the slug can be used afresh."""
    click.echo(f"{slug} is dropped; jobs cancelled: {_ask(lambda client: client.drop_env(slug))}")


def _ask(call: Callable[["Client"], Awaitable[T]]) -> T:
    import asyncio

    import aiohttp

    from app.client import Client, Refused
    from app.errors import StartupError
    from app.settings import load_dotenv

    async def with_client() -> T:
        async with Client() as client:
            return await call(client)

    try:
        load_dotenv()
        return asyncio.run(with_client())
    except Refused as refused:
        codes = {"jobs_failed": EXIT_JOBS_FAILED, "timeout": EXIT_TIMEOUT}
        message, code = refused.message, codes.get(refused.code, EXIT_NO_ANSWER)
    except (aiohttp.ClientError, OSError) as error:
        message, code = f"no answer from TOWLINE_URL: {error or 'it is silent'}", EXIT_NO_ANSWER
    except (StartupError, ValueError) as error:
        message, code = str(error), EXIT_NO_ANSWER
    click.echo(f"Error: {message}", err=True)
    raise SystemExit(code)
