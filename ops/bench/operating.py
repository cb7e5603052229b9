"""The command line, and a scrape of a full database."""

import asyncio
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from rig import TOWLINE
from scale import Sizes, fill
from stack import new_stack
from workloads import Figures, expect

from app.transport import Transport

FILES = 2000


async def metrics(dsn: str, sizes: Sizes) -> Figures:
    waiting = sizes.of(1_000_000)
    async with new_stack(dsn, ADMIN_TOKEN="admin") as stack:
        await fill(stack, sizes.of(5_000_000), waiting)
        transport, figures = Transport(stack.client.url, "admin"), {}
        for name in ("scrape, ms", "a second scrape at once, ms"):
            started = time.monotonic()
            text = await transport.request("GET", "/metrics", silence_s=60)
            figures[name] = 1000 * (time.monotonic() - started)
            shown = re.findall(rb'{queue="default"} (\S+)', text)
            expect("the backlog is shown", waiting in map(float, shown), True)
        await transport.close()
    return figures


async def commands(dsn: str) -> Figures:
    async with new_stack(dsn) as stack:
        env = os.environ | {"TOWLINE_URL": stack.client.url, "TOWLINE_TOKEN": stack.client.token}

        async def seconds_for(*arguments: str) -> float:
            started, quiet = time.monotonic(), asyncio.subprocess.DEVNULL
            process = await asyncio.create_subprocess_exec(
                TOWLINE, *arguments, env=env, stdout=quiet
            )
            expect("exit code", await process.wait(), 0)
            return time.monotonic() - started

        with tempfile.TemporaryDirectory() as folder:
            for number in range(FILES):
                Path(folder, f"{number}.txt").write_bytes(os.urandom(2000))
            submit_s = await seconds_for("submit", "noop", "--file", folder)
        expect("jobs", (await stack.client.stats()).jobs["queued"], FILES)
        help_s = statistics.median([await seconds_for("--help") for _ in range(9)])
    return {f"submit {FILES} files, ms": 1000 * submit_s, "--help, ms": 1000 * help_s}
