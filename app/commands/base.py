"""What every command needs: .env, a loop, the web, --json, and errors without tracebacks."""

import enum
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import click

from app.errors import StartupError
from app.printable import printable as printable

if TYPE_CHECKING:
    from app.client import Client, Refused


FIRST_ANSWER_S = 1  # Someone is waiting, and would rather hear that the web is down.
RIDE_OUT_S = 300  # Once work is under way, an outage this long does not end a command.


def plain_text(given: str) -> str:
    if not given:  # As from a variable that was not set.
        raise click.BadParameter("it is empty")
    if printable(given) != given:
        raise click.BadParameter("it has control characters, or is not UTF-8")
    return given


def seconds(given: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", given):
        raise click.BadParameter("write a number of seconds, with no unit")
    return float(given)


def _job_id(given: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", given.strip()):
        raise click.BadParameter(f"{given!r} is not a job's id; `towline jobs` lists them")
    return int(given)


id_argument = click.argument("job_id", metavar="ID", type=_job_id)
ids_argument = click.argument("job_ids", metavar="ID...", type=_job_id, nargs=-1, required=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_option = click.option(
    "--timeout", type=seconds, metavar="SECONDS", help="Then give up, with exit code 3."
)


class Exit(enum.IntEnum):
    FAILED = 1  # A job or a check.
    USAGE = 2
    TIMEOUT = 3
    NO_ANSWER = 4  # The web or the database cannot be found or reached, or will not let us in.
    REFUSED = 5  # The web understood, and said no.
    INTERRUPTED = 130


class Failure(click.ClickException):
    """Ends a command with a message and an exit code."""

    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.code = code
        vars(self)["exit_code"] = int(code)

    def format_message(self) -> str:
        return printable(self.message, keep="\n\t")


def run[T](work: Callable[[], Awaitable[T]], *, dotenv: bool = True) -> T:
    """Loads .env into the environment, then runs `work`. An expected error ends the command."""
    import asyncio

    from app.settings import load_dotenv

    async def awaited() -> T:
        return await work()

    try:
        if dotenv:
            load_dotenv(prefix="TOWLINE_")  # It may be an app's own, with a DATABASE_URL.
        return asyncio.run(awaited())
    except StartupError as error:
        raise Failure(str(error), Exit.NO_ANSWER) from None


def ask[T](call: Callable[[Client], Awaitable[T]], *, admin: bool = False) -> T:
    """Like `run`, with a client for the web. `admin` is for routes that need the ADMIN_TOKEN."""
    from decimal import Decimal

    import aiohttp
    import msgspec

    from app.client import Refused, TransferError
    from app.commands.finding import find_web
    from app.link_errors import CERTIFICATE_FIX, cause_of

    async def with_client() -> T:
        async with find_web(os.environ, admin=admin) as client:
            client.retry_for, client.parse_float = FIRST_ANSWER_S, Decimal
            try:
                return await call(client)
            except Refused as refused:
                if refused.code == "unauthorized":  # The web's own words are about a header.
                    refused.message = (
                        f"{client.url} does not take this token; check TOWLINE_TOKEN, "
                        "or restart the web if its .env has changed"
                    )
                raise Failure(refused.message, exit_code_of(refused)) from None
            except BrokenPipeError:  # Whoever reads our output has had enough, which click knows.
                raise
            except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
                fix = "check that the web is running, and its address"
                if isinstance(error, aiohttp.ClientConnectorCertificateError):
                    fix = CERTIFICATE_FIX
                message = f"no answer from {client.url}: {cause_of(error)}; {fix}"
                raise Failure(message, Exit.NO_ANSWER) from None
            except msgspec.DecodeError as error:
                message = f"the answer from {client.url} cannot be read: {error}"
                raise Failure(message, Exit.NO_ANSWER) from None
            except TransferError as error:
                raise Failure(str(error)) from None
            except OSError as error:
                message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
                raise Failure(message, Exit.USAGE) from None

    return run(with_client)


def exit_code_of(refused: Refused) -> Exit:
    if refused.status in (401, 403, 426) or refused.status >= 500:
        return Exit.NO_ANSWER
    codes = {"jobs_failed": Exit.FAILED, "timeout": Exit.TIMEOUT, "not_towline": Exit.NO_ANSWER}
    return codes.get(refused.code, Exit.REFUSED)


def json_text(value: object) -> str:
    import msgspec

    return printable(msgspec.json.Encoder(decimal_format="number").encode(value).decode())


def print_json(value: object) -> None:
    """One line, in UTF-8 whatever the locale."""
    click.echo(json_text(value).encode())


def print_either(as_json: bool, value: object, words: str) -> None:
    if as_json:
        print_json(value)
    else:
        click.echo(printable(words, keep="\n"))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right, and None is a dash."""
    cells = [header, *rows]
    texts = [["-" if cell is None else printable(str(cell)) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    numeric = [any(type(cell) is int for cell in column) for column in zip(*cells, strict=True)]
    for row in texts:
        padded = zip(row, widths, numeric, strict=True)
        click.echo("  ".join(t.rjust(w) if n else t.ljust(w) for t, w, n in padded).rstrip())
