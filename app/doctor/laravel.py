"""Checks of a hub's PHP, and of each app under its root."""

import io
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dotenv import dotenv_values

from app.doctor.findings import Finding, failed, ok, warning
from app.jobs.laravel_apps import child_environment, choose_php, find_apps
from app.jobs.php import installed_php, php_version
from app.settings import WorkerSettings

BOOT_WITHIN_S = 30
_WRITTEN = (
    "storage",
    "storage/logs",
    "storage/logs/*.log",
    "storage/framework/*",
    "bootstrap/cache",
)
# Without spaces, since a narrow terminal wraps it.
_NO_COMMAND = re.compile(rb'inthe"queue-consumer"namespace|"queue-consumer:run"isnotdefined')
_CLIENT = "composer require jeffersongoncalves/laravel-queue-consumer:^1.2"


def check_apps(
    settings: WorkerSettings, hub_token: str | None, withheld: frozenset[str]
) -> Iterator[Finding]:
    binaries, root = dict(settings.queue_worker_php_binaries), settings.queue_worker_allowed_root
    has = ",".join(map("=".join, installed_php().items())) or "none"
    php_fix = f"install it, or mend QUEUE_WORKER_PHP_BINARIES; this machine has {has}"
    for version, program in binaries.items():
        if (found := php_version(program)) == version:
            yield ok("php", f"{version} is {program}")
        elif found:
            yield warning("php", f"{program} is {found}, not {version}", php_fix)
        else:
            yield failed("php", f"{version}: {program} does not run", php_fix)
    try:
        apps = sorted(find_apps(os.path.realpath(str(root))))
    except OSError as error:
        yield failed("apps", f"{root}: {error.strerror}", "let this user read it")
        return
    if not apps:
        yield warning("apps", f"{root} has no Laravel app", "check QUEUE_WORKER_ALLOWED_ROOT")

    def check(app: str) -> list[Finding]:
        faults = [
            *_client(app, binaries, withheld, php_fix),
            *_storage(app),
            *_token(app, hub_token),
        ]
        return faults or [ok("app", f"{app}: its PHP, client and storage are in order")]

    with ThreadPoolExecutor(settings.worker_cores) as threads:
        for findings in threads.map(check, apps):
            yield from findings


def _client(
    app: str, binaries: Mapping[str, str], withheld: frozenset[str], php_fix: str
) -> Iterator[Finding]:
    """Asks the app itself, which also shows that it boots. Its output may hold its secrets."""
    try:
        php = choose_php(app, binaries)
        done = subprocess.run(
            [php, "artisan", "help", "queue-consumer:run", "--no-ansi"],
            cwd=app,
            env=child_environment(app, withheld),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=BOOT_WITHIN_S,
        )
    except (LookupError, OSError) as error:
        yield failed("app", f"{app}: {error}", php_fix)
        return
    except subprocess.TimeoutExpired:
        yield failed("app", f"{app}: it takes over {BOOT_WITHIN_S} s to boot", "check its services")
        return
    if done.returncode == 0 and b"--payload" in done.stdout:
        if b"--queue" not in done.stdout:
            yield failed("app", f"{app}: its client is outdated", f"run there: {_CLIENT}")
    elif _NO_COMMAND.search(b"".join((done.stdout + done.stderr).split())):
        yield failed("app", f"{app}: it has no client", f"run there: {_CLIENT}")
    else:
        yield failed("app", f"{app}: it does not boot", f"to see why, run there: {php} artisan")


def _storage(app: str) -> Iterator[Finding]:
    for path in (one for pattern in _WRITTEN for one in Path(app).glob(pattern)):
        if not (path.name.startswith(".") or os.access(path, os.W_OK)):
            fix = "run the worker as the apps' user, or give both a group that can write there"
            yield failed("app", f"{path} cannot be written", fix)
            return


def _token(app: str, hub_token: str | None) -> Iterator[Finding]:
    try:
        text = Path(app, ".env").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return
    theirs = dotenv_values(stream=io.StringIO(text)).get("QUEUE_CONSUMER_TOKEN")
    if hub_token and theirs and theirs != hub_token:
        fix = "set it to the hub's QUEUE_WORKER_TOKEN, and run config:cache again if it uses that"
        yield failed("app", f"{app}: the hub would refuse its QUEUE_CONSUMER_TOKEN", fix)
