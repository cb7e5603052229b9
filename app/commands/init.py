"""`towline init`: the files that a new machine needs."""

import os
import secrets
import sys
from pathlib import Path

import click

from app.commands.base import Exit, Failure, json_option, print_either, run

_JOBS = """\
# The web and its workers each need this file. Restart them after a change.

[jobs."text.upper"]
run = ["tr", "a-z", "A-Z"]
stdin = "{payload.text}"

# A job with files, and with a value from its payload as an argument:
#
# [jobs."image.thumb"]
# run = ["convert", "{in.source}", "-resize", "{payload.size}", "{out.thumb}"]
# outputs = { thumb = "thumb.jpg" }
# params = { size = '\\d+x\\d+' }
"""
_NOTES = {
    "STATE_DIR": "Everything that Towline keeps on this machine.",
    "DATABASE_URL": '"embedded", or postgresql://user:password@host/database',
    "WEB_API_BASE": "The web's address, as workers reach it.",
    "TRUSTED_PROXIES": "The proxy that ends TLS. Without one, set TLS_CERT, TLS_KEY and HOST.",
    "REQUIRE_HTTPS": "It listens on loopback only. Take this out before you set HOST.",
    "API_TOKEN": "For whatever posts jobs.",
    "ADMIN_TOKEN": "For the dashboard.",
    "WORKER_TOKEN": "The same on the web and on its workers.",
    "QUEUE_WORKER_TOKEN": "Each app's QUEUE_CONSUMER_TOKEN. If they have one, put it here.",
    "QUEUE_WORKER_PHP_BINARIES": "An app gets the first that its composer.json names.",
}
_port_option = click.option(
    "--port", type=click.IntRange(1, 65535), default=8000, show_default=True, help="To listen on."
)
_database_option = click.option(
    "--database-url", default="embedded", show_default=True, help="Or a postgresql:// URL."
)


@click.group()
def init() -> None:
    """Write a .env and a jobs.toml here. Nothing is overwritten."""


@init.command()
@click.option("--url", help="Its public address, such as https://jobs.example.com.")
@_port_option
@_database_option
@json_option
def web(url: str | None, port: int, database_url: str, as_json: bool) -> None:
    """A web, behind a proxy on the same host."""
    values = {"APP_ROLE": "web", **_web_values(port, database_url)}
    values |= {"TRUSTED_PROXIES": "127.0.0.1,::1", "WEB_API_BASE": url or ""}
    steps = [
        "Start it: towline run",
        f"Point your HTTPS proxy at 127.0.0.1:{port}, and check it all: towline doctor",
        f"On each worker: towline init worker --url {url or 'https://...'}",
        "That asks for the WORKER_TOKEN, which is in .env here.",
    ]
    _set_up(values, steps, as_json)


@init.command()
@click.option("--url", prompt="The web's address", help="Such as https://jobs.example.com.")
@json_option
def worker(url: str, as_json: bool) -> None:
    """A worker. It asks for the web's WORKER_TOKEN, unless the environment has it."""
    token = os.environ.get("WORKER_TOKEN", "")
    if not token and not os.path.lexists(".env"):
        token = click.prompt("The web's WORKER_TOKEN", hide_input=sys.stdin.isatty(), err=True)
    values = {"APP_ROLE": "worker", "STATE_DIR": "state", "WEB_API_BASE": url}
    values["WORKER_TOKEN"] = token.strip().removeprefix("WORKER_TOKEN=")
    _set_up(values, ["Check it: towline doctor", "Start it: towline run"], as_json)


@init.command()
@click.option(
    "--root",
    prompt="The folder that has the apps",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="The folder that has the Laravel apps.",
)
@_port_option
@_database_option
@json_option
def hub(root: str, port: int, database_url: str, as_json: bool) -> None:
    """Both roles on this host, as a queue hub for Laravel apps."""
    from app.jobs.php import installed_php

    if not (php := installed_php()):
        raise click.ClickException("there is no php on PATH; install it (Debian's php-cli)")
    url = f"http://127.0.0.1:{port}"
    values = _web_values(port, database_url) | {
        "REQUIRE_HTTPS": "false",
        "WEB_API_BASE": url,
        "QUEUE_WORKER_TOKEN": secrets.token_hex(32),
        "QUEUE_WORKER_ALLOWED_ROOT": root,
        "QUEUE_WORKER_PHP_BINARIES": ",".join(map("=".join, php.items())),
    }
    steps = [
        "This folder's owner runs both roles, and must be able to write the apps' storage.",
        "Start the web: towline run",
        "Start the worker: APP_ROLE=worker towline run",
        f"In each app, set QUEUE_CONSUMER_HUB_URL={url},",
        "and QUEUE_CONSUMER_TOKEN to the QUEUE_WORKER_TOKEN in .env here.",
        "Check it all: towline doctor",
    ]
    _set_up(values, steps, as_json)


def _web_values(port: int, database_url: str) -> dict[str, str]:
    tokens = {f"{kind}_TOKEN": secrets.token_hex(32) for kind in ("API", "ADMIN", "WORKER")}
    return {"STATE_DIR": "state", "DATABASE_URL": database_url, "PORT": str(port), **tokens}


def _set_up(values: dict[str, str], steps: list[str], as_json: bool) -> None:
    async def write() -> list[str]:
        if os.path.lexists(".env"):
            raise Failure(".env exists, and is left as it is; move it aside to start afresh")
        _check(values)
        files = [(".env", _env_text(values), 0o600), ("jobs.toml", _JOBS, 0o666)]
        return [name for name, text, mode in files if _create(Path(name), text, mode)]

    written = run(write, dotenv=False)
    kept = "" if "jobs.toml" in written else ", and kept your jobs.toml"
    said = [f"Wrote {' and '.join(written)}{kept}.", "", *steps]
    print_either(as_json, {"written": written}, "\n".join(said))


def _check(values: dict[str, str]) -> None:
    from app.errors import StartupError
    from app.settings import WebSettings, WorkerSettings

    try:
        if "DATABASE_URL" in values:
            WebSettings.read(values)
        if values["WEB_API_BASE"] or "DATABASE_URL" not in values:
            WorkerSettings.read(values)
    except StartupError as error:
        raise Failure(str(error), Exit.USAGE) from None


def _env_text(values: dict[str, str]) -> str:
    """Bare values, with comments on lines of their own, are read alike by all readers of .env."""
    lines = ["# Towline's settings. It holds secrets: keep it out of version control."]
    for name, value in values.items():
        if name in _NOTES:
            lines.append(f"\n# {_NOTES[name]}")
        if set(value) & set(" #$'\"\\`"):
            value = "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
        lines.append(f"{name}={value}")
    return "\n".join(lines) + "\n"


def _create(path: Path, text: str, mode: int) -> bool:
    try:
        with open(
            path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            file.write(text)
    except FileExistsError:
        return False
    except OSError as error:
        raise Failure(
            f"{path}: {error.strerror}; run this in a folder that you can write"
        ) from None
    return True
