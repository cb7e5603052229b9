"""The rate of Laravel jobs, beside shell loops: one as the original hub, one with our PHP flags."""

import asyncio
import base64
import resource
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
from rig.laravel import LaravelApp, hub_settings
from stack import Stack, new_stack
from workloads import Figures, expect

from app.jobs.laravel_cache import FEW_RUNS, SETTLE_S, php_flags

LOOP = """while read -r one; do
    php "$@" artisan queue-consumer:run --payload="$one" --queue=default
done"""
WARM_UP = FEW_RUNS + 5


async def beside_a_shell_loop(dsn: str, turns: int = 5, jobs: int = 30) -> Figures:
    """They take turns, so that a drift in the machine's speed favours none."""
    figures = {}
    for slots in (1, 2):
        wall_s, cpu_s = defaultdict[str, float](float), defaultdict[str, float](float)
        with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
            settings = {name.upper(): value for name, value in hub_settings(Path(root)).items()}
            (cache := Path(root, "opcache")).mkdir()
            loops = {"shell": [], "our flags": php_flags(cache, fill=True)}
            async with new_stack(dsn, **settings) as stack:
                stack.environment |= settings
                app = LaravelApp(Path(root, "app"), stack.client.url)
                async with stack.worker(slots):
                    await asyncio.sleep(SETTLE_S + 1)  # Newer files are not cached.
                    _, payloads = await _by_the_hub(stack, app, WARM_UP)
                    await _loops(app, payloads, slots, loops["our flags"])
                    for _ in range(turns):
                        before = _cpu_s_of_the_stack()
                        seconds, payloads = await _by_the_hub(stack, app, jobs)
                        wall_s["hub"] += seconds
                        cpu_s["hub"] += _cpu_s_of_the_stack() - before
                        for name, flags in loops.items():
                            before = _cpu_s_of_ended_children()
                            wall_s[name] += await _loops(app, payloads, slots, flags)
                            cpu_s[name] += _cpu_s_of_ended_children() - before
            expect("runs", len(app.journal()), 2 * WARM_UP + 3 * turns * jobs)
        for name, seconds in wall_s.items():
            figures[f"{slots} at a time: {name}, ms a job"] = 1000 * seconds * slots / jobs / turns
            figures[f"{slots} at a time: {name}, CPU ms a job"] = 1000 * cpu_s[name] / jobs / turns
        for name in loops:
            figures[f"{slots} at a time: hub's rate over {name}"] = wall_s[name] / wall_s["hub"]
    return figures


def _cpu_s_of_the_stack() -> float:
    """The web, which also takes the posts, and the worker with its PHP. Postgres is left out."""
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())


def _cpu_s_of_ended_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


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


async def _loops(app: LaravelApp, payloads: list[str], slots: int, flags: list[str]) -> float:
    async def loop(share: list[str]) -> None:
        shell = await asyncio.create_subprocess_exec(
            "sh", "-c", LOOP, "sh", *flags, cwd=app.path, stdin=asyncio.subprocess.PIPE
        )
        await shell.communicate(b"".join(base64.b64encode(one.encode()) + b"\n" for one in share))

    started = time.monotonic()
    await asyncio.gather(*(loop(payloads[slot::slots]) for slot in range(slots)))
    return time.monotonic() - started
