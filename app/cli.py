"""The `towline` command."""

import importlib
from typing import Any

import click

from app.commands.base import Exit
from app.errors import did_you_mean

# Each command, and its module in app/commands. The function there has the command's name.
COMMANDS = {
    "dev": "roles",
    "run": "roles",
    "submit": "submit",
    "wait": "submit",
    "jobs": "jobs",
    "show": "jobs",
    "logs": "jobs",
    "retry": "jobs",
    "cancel": "jobs",
    "replay": "jobs",
    "status": "overview",
    "workers": "overview",
    "schedules": "overview",
    "pause": "overview",
    "resume": "overview",
    "migrate": "migrate",
    "env": "env",
    "down": "maintenance",
    "up": "maintenance",
    "token": "token",
    "init": "init",
    "doctor": "doctor",
    "backup": "backup",
    "restore": "backup",
    "compare": "compare",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"app.commands.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not (args[0].startswith("-") or ctx.resilient_parsing):
            ctx.fail(f"there is no command {args[0]!r}; {did_you_mean(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click's own code for it is 1, which here is a failed job's.
            raise SystemExit(Exit.INTERRUPTED) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="towline")
def main() -> None:
    """Towline keeps jobs on a web host and runs them on workers anywhere.

    Settings come from the environment, then from .env in this folder.
    """
