"""What the hub adds to each Laravel job, beside a shell loop that starts the same children."""

import asyncio
import base64
import tempfile
import time
from pathlib import Path

from rig.laravel import LaravelApp, hub_settings
from stack import new_stack
from workloads import Figures, expect

from app.wire import LARAVEL_JOB

LOOP = 'while read -r one; do php artisan queue-consumer:run --payload="$one" --queue=default; done'


async def beside_a_shell_loop(dsn: str, jobs: int = 100) -> Figures:
    figures = {}
    for slots in (1, 2):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
            settings = {name.upper(): value for name, value in hub_settings(Path(root)).items()}
            async with new_stack(dsn, **settings) as stack:
                stack.environment |= settings
                app = LaravelApp(Path(root, "app"), stack.client.url)
                async with stack.worker(slots):
                    await stack.client.wait(await stack.client.enqueue("noop"))
                    await stack.client.hold_env(app.slug)
                    await app.dispatch(*({"label": str(number)} for number in range(jobs)))
                    started = await stack.db.fetchval("SELECT clock_timestamp()")
                    await stack.client.resume_env(app.slug)
                    await asyncio.sleep(jobs * 0.03 / slots)
                    await stack.client.wait_for_env(app.slug, timeout=120)
                ended = await stack.db.fetchval("SELECT max(finished_at) FROM towline.finished")
                query = "SELECT payload::json ->> 'payload' FROM towline.jobs WHERE type = $1"
                payloads = [row[0] for row in await stack.db.fetch(query, LARAVEL_JOB)]
            expect("runs by the hub", len(app.journal()), jobs)
            ours_s, shell_s = (ended - started).total_seconds(), await _loops(app, payloads, slots)
            expect("runs by the hub and the shell", len(app.journal()), 2 * jobs)
        figures[f"{slots} at a time: shell, ms a job"] = 1000 * shell_s * slots / jobs
        figures[f"{slots} at a time: the hub adds, %"] = 100 * (ours_s / shell_s - 1)
    return figures


async def _loops(app: LaravelApp, payloads: list[str], slots: int) -> float:
    async def loop(share: list[str]) -> None:
        shell = await asyncio.create_subprocess_shell(
            LOOP, cwd=app.path, stdin=asyncio.subprocess.PIPE
        )
        await shell.communicate(b"".join(base64.b64encode(one.encode()) + b"\n" for one in share))

    started = time.monotonic()
    await asyncio.gather(*(loop(payloads[slot::slots]) for slot in range(slots)))
    return time.monotonic() - started
