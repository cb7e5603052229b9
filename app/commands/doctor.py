"""`towline doctor`."""

from typing import TYPE_CHECKING

import click

from app.commands.base import Exit, json_option, print_json, printable, run

if TYPE_CHECKING:
    from app.doctor.findings import Finding

_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}


@click.command()
@click.option("--role", type=click.Choice(["web", "worker"]), help="By default, what .env is for.")
@click.option("--url", help="The web's public address, in place of WEB_API_BASE.")
@click.option("--language", multiple=True, help="One that OCR must have, such as tha. Repeatable.")
@click.option(
    "--poll-seconds",
    type=click.FloatRange(0, 25),
    default=25,
    show_default=True,
    help="How long a long poll must last. 0 skips it.",
)
@json_option
def doctor(
    role: str | None, url: str | None, language: tuple[str, ...], poll_seconds: float, as_json: bool
) -> None:
    """Check this machine for its role, and say how to mend it.

    Run it as the service's user, in its folder. It migrates nothing and claims no job. The exit
    code is 1 if a check fails; a warning leaves it 0.
    """
    import logging

    from app.doctor.examination import Examination

    async def examine() -> list[Finding]:
        findings = []
        async for finding in Examination(role, url, language, poll_seconds).run():
            findings.append(finding)
            if not as_json:
                _show(finding)
        return findings

    logging.disable()  # The findings say it better.
    findings = run(examine, dotenv=False)  # A .env that cannot be read is a finding too.
    failures, warnings = (sum(one.status == it for one in findings) for it in ("failed", "warning"))
    if as_json:
        print_json({"ok": not failures, "checks": findings})
    else:
        click.echo(
            f"\nFailed: {failures}. Warnings: {warnings}."
            if failures or warnings
            else "\nAll is well."
        )
    if failures:
        raise SystemExit(Exit.FAILED)


def _show(finding: Finding) -> None:
    status = click.style(f"{finding.status:8}", fg=_COLOURS[finding.status])
    click.echo(f"{status} {finding.check:12} {printable(finding.detail)}")
    if finding.fix:
        click.echo(f"{'':21} Fix: {printable(finding.fix)}")
