"""`towline compare`."""

from typing import TYPE_CHECKING

import click

from app.commands.base import Exit, json_option, print_json, print_table, printable, run

if TYPE_CHECKING:
    from app.comparison import Comparison

_FAULTS_SHOWN = 20


@click.command()
@click.argument("sides", nargs=-1, metavar="OLD NEW")
@click.option("--files-only", is_flag=True, help="Take one .env, and check only its store.")
@click.option("--checksums", is_flag=True, help="Read each file, rather than trust its size.")
@json_option
def compare(sides: tuple[str, ...], files_only: bool, checksums: bool, as_json: bool) -> None:
    """Check that a copy has every row and every file.

    OLD and NEW are each a postgresql:// URL, or the path of a web's .env. The rows of every table
    are counted, your own too, and sequences are compared. If NEW is a .env, its store must have
    every file that its database knows. The exit code is 1 if anything differs.
    """
    if len(sides) != (1 if files_only else 2):
        raise click.UsageError("give OLD and NEW, or --files-only and one .env")
    from app import comparison

    old = None if files_only else sides[0]
    found = run(lambda: comparison.compare(old, sides[-1], checksums=checksums), dotenv=False)
    if as_json:
        print_json(found)
    else:
        _show(found)
    if not found.same:
        raise SystemExit(Exit.FAILED)


def _show(found: Comparison) -> None:
    if found.tables:
        rows = [(t.name, t.old, t.new, "" if t.old == t.new else "DIFFERS") for t in found.tables]
        print_table(("TABLE OR SEQUENCE", "OLD", "NEW", ""), rows)
        differing = sum(row.old != row.new for row in found.tables)
        click.echo(f"\nTables and sequences: {len(rows)} compared, {differing} differ.")
    if found.files is None:
        click.echo("Files: not checked. For that, NEW is the .env of a web.")
        return
    click.echo(f"Files: {found.files.checked} checked, {len(found.files.faults)} wrong.")
    for key, fault in sorted(found.files.faults.items())[:_FAULTS_SHOWN]:
        click.echo(printable(f"  {key} {fault}"))
    if len(found.files.faults) > _FAULTS_SHOWN:
        click.echo("  --json lists them all.")
