"""`towline backup` and `towline restore`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import click

from app.commands.base import Failure, json_option, print_either, print_json, print_table, run


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Save the web's database to a new file. The web can keep running.

    It has your own tables too, if they are in that database, but not the store's files.
    """
    from app.commands.database import find_database
    from app.queue.backup import dump

    async def save() -> None:
        if os.path.lexists(file):
            raise Failure(f"{file} exists, and is left as it is; choose another name")
        if not os.path.isdir(file.parent):
            raise Failure(f"there is no folder {file.parent}; make it, or mount its disk")
        with _blaming(file):
            async with find_database() as url:
                await dump(url, file)

    run(save)
    saved = {"file": click.format_filename(file), "bytes": file.stat().st_size}
    print_either(as_json, saved, f"Saved the database to {file}. Copy the store's files too.")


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
    from app.commands.database import find_database
    from app.queue.backup import hold_back, is_dump, load

    async def bring_back() -> dict[str, int] | None:
        with _blaming(file), file.open("rb") as dump:
            if not is_dump(dump):
                raise Failure(f"{file} is not from `towline backup`, or from `pg_dump -Fc`")
            async with find_database(create=True) as url:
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


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"{file}: {error.strerror}") from None
