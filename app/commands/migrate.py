"""`towline migrate`."""

import os

import click

from app.commands.base import json_option, print_json, run


@click.command()
@json_option
def migrate(as_json: bool) -> None:
    """Bring the database up to date, as a web does when it starts."""
    version = run(_migrate)
    if as_json:
        print_json({"version": version})
    else:
        click.echo(f"the database is at version {version}")


async def _migrate() -> int:
    from app.logs import log_to_stderr
    from app.queue.database import open_database
    from app.queue.measures import schema_version
    from app.settings import WebSettings
    from app.web.server import database_url

    settings = WebSettings.read(os.environ)
    log_to_stderr(settings.log_format)
    async with database_url(settings) as url, open_database(url, pooled=True) as db:
        return await schema_version(db)
