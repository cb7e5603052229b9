"""For tests of your own jobs, and of Towline."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import AsyncIterator

from app.both import running_both
from app.client import Client
from app.errors import did_you_mean
from app.setting_values import EMBEDDED
from app.settings import SETTING_NAMES


@contextlib.asynccontextmanager
async def both_roles(
    *job_files: str | os.PathLike[str], **settings: object
) -> AsyncIterator[Client]:
    """Runs a web and a worker in this process, and yields a client for them.

    Settings are keywords, such as `worker_concurrency=2`. The environment's are not read, so a
    test cannot reach a real database by accident: without `database_url` it gets a new one.
    """
    given = {name.upper(): str(value) for name, value in settings.items()}
    for name in given.keys() - SETTING_NAMES:
        known = (setting.lower() for setting in SETTING_NAMES)
        raise TypeError(f"{name.lower()} is not a setting; {did_you_mean(name, known)}")
    with tempfile.TemporaryDirectory(prefix="towline-test-") as folder:
        environment = {
            "APP_JOBS": ",".join(os.fspath(file) for file in job_files),
            "STATE_DIR": folder,
            "DATABASE_URL": EMBEDDED,
            "PORT": "0",
            "API_TOKEN": secrets.token_hex(16),
            "WORKER_TOKEN": secrets.token_hex(16),
            "WORKER_GRACE_SECONDS": "0",
            **given,
        }
        async with (
            running_both(environment) as roles,
            Client(roles.url, environment["API_TOKEN"]) as client,
        ):
            yield client
