"""`towline run` and `towline dev`."""

from collections.abc import Mapping

import click


@click.command()
def run() -> None:
    """Run the role that APP_ROLE names: web (the default) or worker."""
    from app.roles import run_role, start

    start(run_role)


@click.command()
@click.option("--sample", is_flag=True, help="Also run one sample job, and print its result.")
def dev(sample: bool) -> None:
    """Run both roles on loopback, with no setting needed."""
    from app.roles import start

    async def run_both(environment: Mapping[str, str]) -> None:
        from app.dev import run_dev  # After .env, since aiohttp reads SSL_CERT_FILE on import.

        await run_dev(environment, sample=sample)

    start(run_both)
