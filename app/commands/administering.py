"""Where an admin command acts: on a web's admin routes, or straight on its database."""

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from app.commands.base import Exit, Failure, ask, run

if TYPE_CHECKING:
    from app.client import Client
    from app.web.admin import Admin

via_option = click.option(
    "--via",
    type=click.Choice(["database", "web"]),
    help="Use DATABASE_URL (the default where it is set), or the web with its ADMIN_TOKEN.",
)


def administer[T](via: str | None, call: Callable[[Admin | Client, str], Awaitable[T]]) -> T:
    """`call` also gets the place in words, since during a move there are two."""
    exported = {name for name in ("DATABASE_URL", "TOWLINE_URL") if os.environ.get(name)}
    if via is None and len(exported) == 2:
        raise click.UsageError(
            "DATABASE_URL and TOWLINE_URL are both set; choose with --via database or --via web"
        )

    async def has_database() -> bool:  # By now .env is loaded.
        return bool(os.environ.get("DATABASE_URL")) and "TOWLINE_URL" not in exported

    if via == "database" or (via is None and run(has_database)):
        return run(lambda: _on_database(call))
    return ask(lambda client: call(client, client.url), admin=True)


def checked[T](fields: dict[str, Any], kind: type[T]) -> T:
    """Arguments, held to the same rules as a request's body."""
    import msgspec

    from app.validation import explain

    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise click.UsageError(explain(error, kind, whole="the command")) from None
    except UnicodeError:
        raise click.UsageError("an argument is not UTF-8; type it again") from None


async def _on_database[T](call: Callable[[Admin, str], Awaitable[T]]) -> T:
    from app.commands.database import find_database
    from app.queue import notify
    from app.queue.database import DATABASE_ERRORS, name_if_ours, open_database
    from app.web.admin import Admin
    from app.web.http import ApiError

    try:
        async with find_database() as url:
            # It may be an app's own database, or one that is still to be restored.
            if not (name := await name_if_ours(url)):
                raise Failure(
                    "DATABASE_URL: this database has no Towline tables; check the URL, or make "
                    "them with `towline migrate`",
                    Exit.NO_ANSWER,
                )
            async with open_database(url, pooled=True) as db:
                admin = Admin(db, lambda: notify.notify(db, '["command",[["access",null]]]'))
                return await call(admin, f'the database "{name}"')
    except ApiError as error:
        raise Failure(str(error), Exit.REFUSED) from None
    except DATABASE_ERRORS as error:
        raise Failure(f"DATABASE_URL: {error or 'no answer'}", Exit.NO_ANSWER) from None
