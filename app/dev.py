"""`towline dev`: both roles with no setting needed."""

import os
import secrets
import shlex
from collections.abc import Mapping
from pathlib import Path

import click
import msgspec

from app.both import Roles, running_both
from app.client import Client
from app.dev_file import announcing_dev
from app.errors import StartupError
from app.roles import on_stop_signal
from app.setting_values import EMBEDDED
from app.settings import Settings
from app.web.dashboard.passes import sign_in_link
from app.wire import NewJob

SAMPLE_JOBS = Path(__file__).parent / "jobs" / "sample.toml"
SAMPLE_PDF = SAMPLE_JOBS.with_suffix(".pdf")
SAMPLE_WAIT_S = 10


async def run_dev(given: Mapping[str, str], *, sample: bool) -> None:
    settings = Settings.read(given)
    files = [*settings.app_jobs, SAMPLE_JOBS] if sample else settings.app_jobs
    environment = {
        "DATABASE_URL": EMBEDDED,
        "API_TOKEN": _kept_token(settings.state_dir / "dev-api-token"),
        "ADMIN_TOKEN": _kept_token(settings.state_dir / "dev-admin-token"),
        "WORKER_TOKEN": _kept_token(settings.state_dir / "dev-worker-token"),
        "WORKER_GRACE_SECONDS": "5",  # Whoever presses Ctrl-C here is waiting.
        **{name: value for name, value in given.items() if value.strip()},
        "APP_JOBS": ",".join(map(str, files)),
    }
    async with running_both(environment) as roles:
        on_stop_signal(roles.worker.stop)
        token = environment["API_TOKEN"].strip()
        job = await _run_sample(roles, token) if sample else NewJob("noop")
        click.echo(_how_to_try(roles.url, token, job))
        link = sign_in_link(roles.url, environment["ADMIN_TOKEN"].strip())
        kept = "" if given.get("ADMIN_TOKEN", "").strip() else " in the state's dev-admin-token"
        click.echo(f"Open the dashboard (after an hour, use the ADMIN_TOKEN{kept}):\n\n  {link}\n")
        with announcing_dev(settings.state_dir, roles.url, environment):
            click.echo(f"Serving on {roles.url}, with state in {settings.state_dir}. Ctrl-C stops.")
            await roles.working


def _kept_token(file: Path) -> str:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(file, "a+", opener=lambda path, flags: os.open(path, flags, 0o600)) as kept:
            if not kept.tell():
                kept.write(secrets.token_hex(16))
            kept.seek(0)
            return kept.read().strip()
    except OSError as error:
        raise StartupError(f"STATE_DIR: {error}; set it to a folder that you can write") from None


async def _run_sample(roles: Roles, token: str) -> NewJob:
    async with Client(roles.url, token) as client:
        if "doc.index" in roles.worker.types:
            sample = NewJob("doc.index", files={"source": (await client.upload(SAMPLE_PDF)).id})
        else:
            sample = NewJob("sample.upper", {"text": "hello from towline"})
        job = await client.get((await client.submit(sample)).id, wait=SAMPLE_WAIT_S)
    detail = job.error or job.waiting_for or msgspec.json.encode(job.result).decode()
    click.echo(f"\nSample job {job.id} ({job.type}) is {job.status}: {detail}")
    return sample


def _how_to_try(url: str, token: str, job: NewJob) -> str:
    curl = f"curl -s -H {shlex.quote(f'Authorization: Bearer {token}')}"
    body = shlex.quote(msgspec.json.encode(job).decode())
    return (
        "\nPost a job, and wait for its result:\n\n"
        f'  {curl} "{url}/v1/jobs/$({curl} {url}/v1/jobs -d {body} | tr -dc 0-9)?wait=10"\n'
    )
