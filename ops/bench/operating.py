"""What safe retries cost the client, a scrape of a full database, and the command line's speed.

Run: . ops/setup.sh && PYTHONPATH=ops python ops/bench/operating.py [keys] [metrics] [commands]
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop
from rig import TOWLINE
from scale import _fill
from stack import new_stack
from workloads import Figures, enqueue_batches, enqueue_from_client, expect

from app.queue.embedded import embedded_postgres
from app.transport import Transport

TURNS = 3
FILES = 2000


async def keys(dsn: str) -> Figures:
    taken = defaultdict(list)
    for turn in range(TURNS):
        for workload in (enqueue_from_client, enqueue_batches):
            for way in ("without keys", "with keys")[:: -1 if turn % 2 else 1]:
                async with new_stack(dsn) as stack:
                    if way == "without keys":
                        call = stack.client._call
                        stack.client._post_once = lambda kind, *post, call=call: call(
                            kind, "POST", *post
                        )
                    rate = (await workload(stack))["jobs_per_s"]
                taken[f"{workload.__name__}, {way}, jobs/s"].append(rate)
    return {name: statistics.median(rates) for name, rates in taken.items()}


async def metrics(dsn: str) -> Figures:
    """With 5,000,000 jobs finished and 1,000,000 waiting."""
    async with new_stack(dsn, ADMIN_TOKEN="admin") as stack:
        await _fill(stack, 5_000_000, 1_000_000)
        transport, figures = Transport(stack.client.url, "admin"), {}
        for name in ("scrape, ms", "a second scrape at once, ms"):
            started = time.monotonic()
            text = await transport.request("GET", "/metrics", silence_s=60)
            figures[name] = 1000 * (time.monotonic() - started)
            expect("the backlog is shown", b'{queue="default"} 1e+06' in text, True)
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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (keys, metrics, commands)}
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as data,
        embedded_postgres(Path(data)) as url,
    ):
        for chosen in sys.argv[1:] or parts:
            for figure, value in uvloop.run(parts[chosen](url)).items():
                print(f"{figure}: {value:,.0f}")
