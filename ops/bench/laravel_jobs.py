"""What the hub adds to each Laravel job, beside a shell loop that starts the same children."""

import asyncio
import base64
import tempfile
import time
from pathlib import Path

from rig.laravel import LaravelApp, hub_settings
from stack import Stack, new_stack
from workloads import Figures, expect

LOOP = 'while read -r one; do php artisan queue-consumer:run --payload="$one" --queue=default; done'


async def beside_a_shell_loop(dsn: str, turns: int = 5, jobs: int = 30) -> Figures:
    """The two take turns, so that a drift in the machine's speed favours neither."""
    figures = {}
    for slots in (1, 2):
        ours_s = shell_s = 0.0
        with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
            settings = {name.upper(): value for name, value in hub_settings(Path(root)).items()}
            async with new_stack(dsn, **settings) as stack:
                stack.environment |= settings
                app = LaravelApp(Path(root, "app"), stack.client.url)
                async with stack.worker(slots):
                    await _by_the_hub(stack, app, 5)
                    for _ in range(turns):
                        seconds, payloads = await _by_the_hub(stack, app, jobs)
                        ours_s += seconds
                        shell_s += await _loops(app, payloads, slots)
            expect("runs", len(app.journal()), 5 + 2 * turns * jobs)
        figures[f"{slots} at a time: shell, ms a job"] = 1000 * shell_s * slots / jobs / turns
        figures[f"{slots} at a time: the hub adds, %"] = 100 * (ours_s / shell_s - 1)
    return figures


async def _by_the_hub(stack: Stack, app: LaravelApp, jobs: int) -> tuple[float, list[str]]:
    """From the end of a hold until the last is recorded as done; and their payloads."""
    await stack.client.hold_env(app.slug)
    await app.dispatch(*({"label": str(number)} for number in range(jobs)))
    query = "SELECT payload::json ->> 'payload' FROM towline.job_status WHERE status = 'queued'"
    payloads = [row[0] for row in await stack.db.fetch(query)]
    started = await stack.db.fetchval("SELECT clock_timestamp()")
    await stack.client.resume_env(app.slug)
    while (await stack.client.stats()).jobs["queued"]:
        await asyncio.sleep(1)
    await stack.client.wait_for_env(app.slug, timeout=120)
    ended = await stack.db.fetchval("SELECT max(finished_at) FROM towline.finished")
    return (ended - started).total_seconds(), payloads


async def _loops(app: LaravelApp, payloads: list[str], slots: int) -> float:
    async def loop(share: list[str]) -> None:
        shell = await asyncio.create_subprocess_shell(
            LOOP, cwd=app.path, stdin=asyncio.subprocess.PIPE
        )
        await shell.communicate(b"".join(base64.b64encode(one.encode()) + b"\n" for one in share))

    started = time.monotonic()
    await asyncio.gather(*(loop(payloads[slot::slots]) for slot in range(slots)))
    return time.monotonic() - started
