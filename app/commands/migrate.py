"""`towline migrate`."""

import os

import click

from app.commands.base import json_option, print_either, run


@click.command()
@json_option
def migrate(as_json: bool) -> None:
    """Bring the database up to date, as a web does when it starts."""
    version = run(_migrate)
    print_either(as_json, {"version": version}, f"the database is at version {version}")


async def _migrate() -> int:
    from app.commands.database import find_database
    from app.logs import log_to_stderr
    from app.queue.database import open_database
    from app.queue.measures import schema_version
    from app.settings import Settings

    log_to_stderr(Settings.read(os.environ).log_format)
    async with find_database(create=True) as url, open_database(url, pooled=True) as db:
        return await schema_version(db)
