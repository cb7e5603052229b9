"""`towline token`: a token for each worker, producer or reader."""

import click

from app.commands.administering import administer, checked, via_option
from app.commands.base import json_option, print_json, print_table

_USE = {
    "producer": "Use it as TOWLINE_TOKEN, or as a bearer token.",
    "worker": "Use it as that worker's WORKER_TOKEN.",
    "reader": "Use it as a bearer token for /metrics and /v1/stats.",
}


@click.group()
def token() -> None:
    """Create, list and revoke named tokens."""


@token.command()
@click.argument("name")
@click.option("--kind", type=click.Choice(list(_USE)), required=True, help="Whom it is for.")
@click.option("--type", "types", multiple=True, metavar="TYPE", help="Only this type. Repeatable.")
@click.option(
    "--queue", "queues", multiple=True, metavar="QUEUE", help="Only this queue. Repeatable."
)
@via_option
@json_option
def create(
    name: str,
    kind: str,
    types: tuple[str, ...],
    queues: tuple[str, ...],
    via: str | None,
    as_json: bool,
) -> None:
    """Make a token, and print it this once.

    To rotate a worker's token, revoke it and create one of the same name.
    """
    from app.access import NewToken

    fields = {"name": name, "kind": kind, "types": _split(types), "queues": _split(queues)}
    new = checked(fields, NewToken)
    created = administer(via, lambda admin, _: admin.create_token(new))
    if as_json:
        print_json(created)
        return
    click.echo(created.token)
    click.echo(f"It cannot be shown again. {_USE[kind]}", err=True)


@token.command("list")
@via_option
@json_option
def list_all(via: str | None, as_json: bool) -> None:
    """Show the named tokens and their limits."""
    found = administer(via, lambda admin, _: admin.tokens())
    if as_json:
        print_json(found)
        return
    rows = (
        [
            one.name,
            one.kind,
            *(",".join(names or ["(all)"]) for names in (one.types, one.queues)),
            *(
                at and f"{at.astimezone():%Y-%m-%d %H:%M}"
                for at in (one.created_at, one.revoked_at)
            ),
        ]
        for one in found
    )
    print_table(["NAME", "KIND", "TYPES", "QUEUES", "CREATED", "REVOKED"], rows)


@token.command()
@click.argument("name")
@via_option
@json_option
def revoke(name: str, via: str | None, as_json: bool) -> None:
    """Shut a token out, and cut its open requests."""
    from app.access import NewToken

    checked({"name": name, "kind": "reader"}, NewToken)
    revoked = administer(via, lambda admin, _: admin.revoke_token(name))
    if as_json:
        print_json(revoked)
    else:
        click.echo(f"{name} is revoked")


def _split(given: tuple[str, ...]) -> list[str] | None:
    """Commas separate, as in WORKER_TYPES. An empty name stays, to be refused."""
    return [name.strip() for text in given for name in text.split(",")] or None
