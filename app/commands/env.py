"""`towline env`: a Laravel app's jobs, for CI."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import click

from app.commands.base import (
    Exit,
    Failure,
    ask,
    exit_code_of,
    json_option,
    print_either,
    print_json,
    print_table,
    timeout_option,
)

if TYPE_CHECKING:
    from app.client import Client


@click.group()
def env() -> None:
    """Control the jobs of one Laravel app, named by its slug.

    If the web cannot be reached, or refuses, the exit code is 4.
    """


@env.command("list")
@json_option
def list_all(as_json: bool) -> None:
    """Show each environment, and how many jobs it has."""
    found = _ask(lambda client: client.envs())
    if as_json:
        print_json(found)
        return
    print_table(
        ["SLUG", "HELD", "DUE", "DELAYED", "RUNNING", "FAILED"],
        ([e.slug, "yes" if e.held else "no", e.due, e.delayed, e.running, e.failed] for e in found),
    )


@env.command()
@click.argument("slug")
@timeout_option
@json_option
def hold(slug: str, timeout: float | None, as_json: bool) -> None:
    """Start no more of its jobs, and return once the running ones have ended."""
    state = _ask(lambda client: client.hold_env(slug, timeout=timeout))
    print_either(as_json, state, f"{slug} is held, and nothing of it is running")


@env.command()
@click.argument("slug")
@json_option
def resume(slug: str, as_json: bool) -> None:
    """Let its jobs run again. Failures before now no longer count for `wait`."""
    state = _ask(lambda client: client.resume_env(slug))
    print_either(as_json, state, f"{slug} is resumed")


@env.command()
@click.argument("slug")
@timeout_option
@json_option
def wait(slug: str, timeout: float | None, as_json: bool) -> None:
    """Return once nothing is due or running. Exit with 1 if a job failed since the last resume."""
    state = _ask(lambda client: client.wait_for_env(slug, timeout=timeout))
    print_either(as_json, state, f"{slug} has nothing due or running, and {state.delayed} delayed")


@env.command()
@click.argument("slug")
@json_option
def drop(slug: str, as_json: bool) -> None:
    """Cancel all its jobs and clear its hold, so that the slug can be used afresh."""
    count = _ask(lambda client: client.drop_env(slug))
    print_either(as_json, {"cancelled": count}, f"{slug} is dropped; jobs cancelled: {count}")


def _ask[T](call: Callable[[Client], Awaitable[T]]) -> T:
    """Every refusal has the one exit code here."""
    from app.client import Refused

    async def asking(client: Client) -> T:
        try:
            return await call(client)
        except (Refused, ValueError) as error:
            if isinstance(error, Refused) and exit_code_of(error) != Exit.REFUSED:
                raise
            raise Failure(getattr(error, "message", str(error)), Exit.NO_ANSWER) from None

    return ask(asking)
