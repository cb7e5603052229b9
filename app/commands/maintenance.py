"""`towline down` and `towline up`."""

import time
from typing import TYPE_CHECKING

import click

from app.commands.administering import administer, checked, via_option
from app.commands.base import Exit, Failure, json_option, print_json, printable, timeout_option

if TYPE_CHECKING:
    from app.client import Client
    from app.web.admin import Admin

_MAKE_ONE = "\0"  # No argument can be this.
_LOOK_EVERY_S = 0.25


@click.command()
@click.option(
    "--secret",
    is_flag=False,
    flag_value=_MAKE_ONE,
    metavar="[TEXT]",
    help="Let in producers that send this, and run their jobs. With no text, make one up.",
)
@click.option("--wait", is_flag=True, help="Return once no job is running.")
@timeout_option
@via_option
@json_option
def down(
    secret: str | None, wait: bool, timeout: float | None, via: str | None, as_json: bool
) -> None:
    """Begin maintenance: take, start and send nothing.

    Running jobs finish. Hooks and Laravel apps' jobs are still kept.
    """
    import asyncio
    import secrets

    from msgspec.structs import asdict

    from app.access import HOLDS_EVERYWHERE_S, SECRET_HEADER, GoDown

    made_up = secrets.token_hex(16) if secret == _MAKE_ONE else None
    secret = checked({"secret": made_up or secret}, GoDown).secret

    async def go_down(admin: Admin | Client, place: str) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        await admin.down(secret)
        if not as_json:
            click.echo(f"Towline is down at {printable(place)}.")
            if made_up:
                click.echo(f"To get in, set TOWLINE_SECRET or send {SECRET_HEADER}: {made_up}")
        await asyncio.sleep(HOLDS_EVERYWHERE_S)
        state = await admin.maintenance()
        while (wait or deadline) and state.down and state.running:
            if deadline and time.monotonic() > deadline:
                break
            await asyncio.sleep(_LOOK_EVERY_S)
            state = await admin.maintenance()
        if as_json:
            print_json(asdict(state) | {"secret": made_up})
        if not state.down:
            raise Failure("someone has brought Towline up meanwhile")
        if (wait or deadline) and state.running:
            raise Failure(f"it is down, and jobs still running: {state.running}", Exit.TIMEOUT)
        if not as_json:
            click.echo(f"Jobs still running: {state.running}")

    administer(via, go_down)


@click.command()
@via_option
@json_option
def up(via: str | None, as_json: bool) -> None:
    """End maintenance: take jobs, start them and send again."""

    async def come_up(admin: Admin | Client, place: str) -> None:
        state = await admin.up()
        if as_json:
            print_json(state)
        else:
            click.echo(f"Towline is up at {printable(place)}.")

    administer(via, come_up)
