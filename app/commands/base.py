"""What every command needs: .env, a loop, the web, --json, and errors without tracebacks."""

import enum
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

from app.errors import StartupError

if TYPE_CHECKING:
    from app.client import Client, Refused

T = TypeVar("T")
# What a terminal would obey, and what would reorder the text around it.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_option = click.option(
    "--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Then give up, with exit code 3."
)


class Exit(enum.IntEnum):
    FAILED = 1  # A job or a check.
    USAGE = 2
    TIMEOUT = 3
    NO_ANSWER = 4  # The web or the database cannot be found or reached, or will not let us in.
    REFUSED = 5  # The web understood, and said no.
    INTERRUPTED = 130


class Failure(Exception):
    """Ends a command with a message and an exit code."""

    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.code = code


def run(work: Callable[[], Awaitable[T]]) -> T:
    """Loads .env into the environment, then runs `work`. An expected error ends the command."""
    import asyncio

    from app.settings import load_dotenv

    async def awaited() -> T:
        return await work()

    try:
        load_dotenv()
        return asyncio.run(awaited())
    except Failure as error:
        message, code = str(error), error.code
    except StartupError as error:
        message, code = str(error), Exit.NO_ANSWER
    except KeyboardInterrupt:
        raise SystemExit(Exit.INTERRUPTED) from None
    click.echo(f"Error: {printable(message, keep=chr(10))}", err=True)
    raise SystemExit(code)


def ask(call: Callable[["Client"], Awaitable[T]], *, admin: bool = False) -> T:
    """Like `run`, with a client for the web. `admin` is for routes that need the ADMIN_TOKEN."""
    import aiohttp

    from app.client import Refused, TransferError
    from app.commands.finding import find_web

    async def with_client() -> T:
        async with find_web(os.environ, admin=admin) as client:
            try:
                return await call(client)
            except Refused as refused:
                raise Failure(refused.message, exit_code_of(refused)) from None
            except (aiohttp.ClientError, TimeoutError, TransferError) as error:
                message = f"no answer from {client.url}: {str(error) or 'it is silent'}"
                raise Failure(message, Exit.NO_ANSWER) from None

    return run(with_client)


def exit_code_of(refused: "Refused") -> Exit:
    if refused.status in (401, 403, 426) or refused.status >= 500:
        return Exit.NO_ANSWER
    codes = {"jobs_failed": Exit.FAILED, "timeout": Exit.TIMEOUT, "not_towline": Exit.NO_ANSWER}
    return codes.get(refused.code, Exit.REFUSED)


def printable(text: str, *, keep: str = "") -> str:
    """Users' text, with each control character written out as JSON would escape it."""
    return _CONTROLS.sub(lambda c: c[0] if c[0] in keep else f"\\u{ord(c[0]):04x}", text)


def print_json(value: object) -> None:
    """One line, in UTF-8 whatever the locale."""
    import msgspec

    click.echo(printable(msgspec.json.encode(value).decode()).encode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right, and None is a dash."""
    cells = [header, *rows]
    texts = [["-" if cell is None else printable(str(cell)) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    numeric = [any(type(cell) is int for cell in column) for column in zip(*cells, strict=True)]
    for row in texts:
        padded = zip(row, widths, numeric, strict=True)
        click.echo("  ".join(t.rjust(w) if n else t.ljust(w) for t, w, n in padded).rstrip())
