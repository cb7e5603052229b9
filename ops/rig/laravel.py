"""A real Laravel app, on Debian's packages, that posts its jobs to a hub."""

import asyncio
import json
import os
import shutil
from pathlib import Path
from typing import Any

TEMPLATE = Path(__file__).with_name("laravel_app")
TOKEN = "hub-secret"
IS_INSTALLED = bool(shutil.which("php")) and os.path.isdir("/usr/share/php/Illuminate")


def hub_settings(root: Path) -> dict[str, str]:
    return {
        "queue_worker_token": TOKEN,
        "queue_worker_allowed_root": str(root),
        "queue_worker_php_binaries": f"8.2={shutil.which('php')}",
    }


class LaravelApp:
    def __init__(self, path: Path, hub_url: str) -> None:
        self.path, self.slug = path, path.name
        shutil.copytree(TEMPLATE, path)
        for folder in ("vendor", "bootstrap/cache", "storage/logs", "storage/runs"):
            (path / folder).mkdir(parents=True)
        (path / "autoload.php").rename(path / "vendor/autoload.php")
        (path / "storage/journal").touch()
        (path / "composer.json").write_text('{"require": {"php": "^8.2"}}')
        (path / ".env").write_text(
            f"QUEUE_CONSUMER_HUB_URL={hub_url}\nQUEUE_CONSUMER_TOKEN={TOKEN}\n"
            f"GREETING=from-{self.slug}\n"
        )

    async def artisan(self, command: str, stdin: bytes = b"") -> str:
        pipe = asyncio.subprocess.PIPE
        php = await asyncio.create_subprocess_exec(
            "php", "artisan", command, cwd=self.path, stdin=pipe, stdout=pipe
        )
        output = (await php.communicate(stdin))[0].decode()
        if php.returncode:
            raise RuntimeError(output)
        return output

    async def dispatch(self, *jobs: dict[str, Any]) -> list[str]:
        """Each job is the properties of an Errand, in laravel_app/app/jobs.php. Returns uuids."""
        return (await self.artisan("dispatch", json.dumps(jobs).encode())).split()

    def journal(self, event: str = "ran", label: str | None = None) -> list[dict[str, Any]]:
        *lines, _unfinished = (self.path / "storage/journal").read_text().split("\n")
        entries = map(json.loads, lines)
        return [one for one in entries if one["event"] == event and label in (None, one["label"])]
