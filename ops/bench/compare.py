"""Runs each workload on Towline and on the peers in turn, and prints medians and ratios."""

import argparse
import asyncio
import contextlib
import functools
import json
import platform
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import dashboard
import documents
import laravel_jobs
import matrix
import office
import operating
import psutil
import scale
import transfers
import uvloop
import workloads
from stack import Stack, new_stack
from workloads import Figures

from app.queue.embedded import embedded_postgres

PEERS = ("graphile-worker", "pgqueuer", "oban", "pg-boss", "procrastinate")
LOWER_IS_BETTER = ("p50_ms", "p99_ms", "rss_mb")
SHOWN = ("jobs_per_s", "seconds_per_request", *LOWER_IS_BETTER)
TIMEOUT_S = 300


@dataclass
class Workload:
    ours: dict[str, Callable[[Stack], Awaitable[Figures]]]
    theirs: tuple[str, ...] = ()  # The arguments for the peers' `run`.
    peers: tuple[str, ...] = PEERS
    ceilings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    runs: int | None = None


WORKLOADS = {
    "drain": Workload(
        {
            "towline": workloads.drain,
            "towline, 10,000 groups": functools.partial(workloads.drain, groups=10_000),
        },
        ("drain",),
    ),
    "drain-large": Workload(
        {"towline": functools.partial(workloads.drain, jobs=200_000)},
        ("drain", "jobs=200000"),
        peers=("graphile-worker",),
    ),
    "enqueue-single": Workload(
        {
            "towline, wrk": workloads.enqueue_from_wrk,
            "towline, Python client": workloads.enqueue_from_client,
        },
        ("enqueue-single",),
    ),
    "enqueue-batch": Workload({"towline": workloads.enqueue_batches}, ("enqueue-batch",)),
    "latency": Workload({"towline": workloads.pickup}, ("latency",)),
    "subprocess": Workload(
        {"towline": workloads.programs},
        ("subprocess",),
        ceilings={"bare spawn": ("bare", "subprocess", "call=posix_spawn")},
    ),
    "idle-rss": Workload({"towline": workloads.idle_memory}, ("idle-rss",)),
    "idle-requests": Workload({"towline": workloads.idle_requests}, peers=(), runs=1),
}

# These run only when named, and once: they take their turns inside.
LONG = {
    "full-database": scale.full_database,
    "dashboard": dashboard.pages,
    "metrics": operating.metrics,
    "parked-claims": scale.parked_claims,
    "steady-load": scale.steady_load,
}
WITH_BASELINES = {
    "kinds": matrix.kinds_of_job,
    "workers": matrix.many_workers,
    "sql": matrix.from_sql,
    "home-link": matrix.over_a_home_link,
    "hooks": office.hooks,
    "deliveries": office.deliveries,
    "commands": operating.commands,
    "files-folder": transfers.in_a_folder,
    "files-s3": transfers.in_a_bucket,
    "slow-link": transfers.over_a_slow_link,
    "laravel": laravel_jobs.beside_a_shell_loop,
    "documents": documents.beside_the_plain_script,
    **LONG,
}
ALL = [*WORKLOADS, *WITH_BASELINES]
DEFAULT = [name for name in ALL if name not in LONG]


async def run_ours(workload: Callable[[Stack], Awaitable[Figures]], dsn: str) -> Figures:
    async with asyncio.timeout(TIMEOUT_S), new_stack(dsn) as stack:
        return await workload(stack)


def run_peer(options: argparse.Namespace, dsn: str, peer: str, *arguments: str) -> Figures:
    command = [sys.executable, options.peers / "run", dsn, peer, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S * 2)
    if done.returncode:
        sys.exit(f"{peer} failed:\n{done.stderr[-2000:]}")
    figures: Figures = json.loads(done.stdout)
    return figures


def measure(name: str, options: argparse.Namespace, dsn: str) -> None:
    workload = WORKLOADS[name]
    peers = [peer for peer in workload.peers if options.peers and peer in options.only]
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def keep(who: str, figures: Figures) -> None:
        for figure in SHOWN:
            if figure in figures:
                runs[figure][who].append(figures[figure])

    for _ in range(workload.runs or options.runs):
        for who, ours in workload.ours.items():
            keep(who, uvloop.run(run_ours(ours, dsn)))
        for peer in peers:
            keep(peer, run_peer(options, dsn, peer, *workload.theirs))
        for who, arguments in workload.ceilings.items() if options.peers else ():
            keep(who, run_peer(options, dsn, *arguments))

    for figure, by_who in runs.items():
        print(f"\n{name}: {figure}")
        medians = {who: statistics.median(values) for who, values in by_who.items()}
        choose = min if figure in LOWER_IS_BETTER else max
        best = choose(peers, key=medians.__getitem__, default=None)
        for who, values in by_who.items():
            against = [best, *workload.ceilings] if best and who in workload.ours else []
            ratios = ", ".join(f"{medians[who] / medians[other]:.2f}x {other}" for other in against)
            each = " ".join(map(show, values))
            print(f"  {who:<24}{show(medians[who]):>9}  ({each})  {ratios}".rstrip(), flush=True)


def show(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def measure_alone(name: str, options: argparse.Namespace, dsn: str) -> None:
    """For work that no peer does. Each run times its own baseline beside it."""
    if name in LONG:
        sizes = scale.Sizes(options.scale, options.runs, options.seconds)
        runs = [uvloop.run(LONG[name](dsn, sizes))]
    else:
        runs = [uvloop.run(WITH_BASELINES[name](dsn)) for _ in range(options.runs)]
    print(f"\n{name}")
    for figure in runs[0]:
        values = [run[figure] for run in runs]
        each = " ".join(map(show, values))
        print(f"  {figure:<46}{show(statistics.median(values)):>9}  ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="ops/bench/run", description=__doc__)
    names = f"default: {' '.join(DEFAULT)}; when named: {' '.join(LONG)}"
    parser.add_argument("workloads", nargs="*", help=names)
    parser.add_argument("--peers", type=Path, help="the folder of the peers' benchmark")
    parser.add_argument("--only", type=lambda text: text.split(","), default=PEERS, metavar="PEER,")
    parser.add_argument("--dsn", help="a role that may create databases; default: an embedded one")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of the counts in those at scale")
    parser.add_argument("--seconds", type=float, default=600, help="the length of steady-load")
    options = parser.parse_args()
    if unknown := {*options.workloads, *options.only} - {*ALL, *PEERS}:
        parser.error(f"no such workload or peer: {', '.join(unknown)}")

    print(f"{psutil.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        dsn = options.dsn or stack.enter_context(embedded_postgres(folder / "postgres"))
        for name in options.workloads or DEFAULT:
            (measure if name in WORKLOADS else measure_alone)(name, options, dsn)


if __name__ == "__main__":
    main()
