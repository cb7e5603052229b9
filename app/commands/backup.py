"""`towline backup` and `towline restore`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from app.commands.base import Failure, json_option, print_json, print_table, printable, run

if TYPE_CHECKING:
    from app.settings import WebSettings


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Save the web's database to a new file. The web can keep running.

    It has your own tables too, if they are in that database, but not the store's files.
    """
    from app.queue.backup import dump
    from app.queue.visit import database_url

    async def save() -> None:
        if os.path.lexists(file):
            raise Failure(f"{file} exists, and is left as it is; choose another name")
        with _blaming(file):
            async with database_url(_settings()) as url:
                await dump(url, file)

    run(save)
    if as_json:
        print_json({"file": click.format_filename(file), "bytes": file.stat().st_size})
    else:
        click.echo(printable(f"Saved the database to {file}. Copy the store's files too."))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--exact", is_flag=True, help="For a move: nothing has run since the backup.")
@click.option(
    "--skip-ids",
    type=click.IntRange(0, 10**15),
    default=10_000_000,
    show_default=True,
    metavar="COUNT",
    help="More than the jobs that were posted after the backup.",
)
@json_option
def restore(file: Path, exact: bool, skip_ids: int, as_json: bool) -> None:
    """Load a backup into the web's database, which must be empty.

    Unless --exact, Towline is left down, so that nothing runs or is sent a second time before
    you have looked.
    """
    from app.queue.backup import hold_back, is_dump, load
    from app.queue.visit import database_url

    async def bring_back() -> dict[str, int] | None:
        with _blaming(file), file.open("rb") as dump:
            if not is_dump(dump):
                raise Failure(f"{file} is not from `towline backup`, or from `pg_dump -Fc`")
            async with database_url(_settings(), create=True) as url:
                await load(url, dump)
                return None if exact else await hold_back(url, skip_ids)

    unfinished = run(bring_back)
    if as_json:
        print_json({"unfinished": unfinished})
    elif unfinished is None:
        click.echo("Restored, exactly as it was.")
    else:
        click.echo("Restored. Towline is down: nothing starts or is sent until `towline up`.")
        if unfinished:
            click.echo("These were unfinished at the backup. Cancel those that have run since.\n")
            print_table(("TYPE", "JOBS"), unfinished.items())


def _settings() -> "WebSettings":
    from app.env_file import refuse_root_in_anothers_folder
    from app.settings import WebSettings

    refuse_root_in_anothers_folder()
    return WebSettings.read(os.environ)


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"{file}: {error.strerror}") from None
