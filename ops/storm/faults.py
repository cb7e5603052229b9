"""The faults, and their schedule. A seed fixes what is done and when, but not who wins a race."""

import asyncio
import contextlib
import functools
import random
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from storm.cluster import LEASE_S, WEBS, WORKERS, Cluster
from storm.journal import Run

OUTAGE_S = 80  # Longer than the lease of a `rerun = false` job.
OVERTAKE_PATIENCE_S = 3 * LEASE_S


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str
    at_s: float
    seconds: float
    seed: float


async def _stop(number: signal.Signals, cluster: Cluster, fault: Fault) -> None:
    role = cluster.roles[fault.target]
    await role.stop(number)
    await asyncio.sleep(fault.seconds / 2)
    role.start()


async def _freeze(cluster: Cluster, fault: Fault) -> None:
    with cluster.roles[fault.target].frozen():
        await asyncio.sleep(fault.seconds)


async def _crash(cluster: Cluster, fault: Fault) -> None:
    await cluster.crash_postgres()


async def _cut(cluster: Cluster, fault: Fault) -> None:
    with cluster.links[fault.target].down():
        await asyncio.sleep(fault.seconds)


async def _stall(cluster: Cluster, fault: Fault) -> None:
    with cluster.links[fault.target].stalled():
        await asyncio.sleep(fault.seconds)


async def _halve(cluster: Cluster, fault: Fault) -> None:
    rng = random.Random(fault.seed)
    for direction in ("up", "down"):
        with cluster.links[fault.target].halving(direction, rng):
            await asyncio.sleep(fault.seconds / 2)


async def _overtake(cluster: Cluster, fault: Fault) -> None:
    """Holds back a worker's result until another worker is running that job, then lets it in.

    Only the fence stands in its way then, and chance alone would seldom arrange that.
    """
    journal, link = cluster.journal, cluster.links[fault.target]

    async def slow_run_begins(wanted: Callable[[Run], bool]) -> None:
        journal.catch_up()
        with contextlib.suppress(TimeoutError):  # Then this is just one more stall.
            async with asyncio.timeout(OVERTAKE_PATIENCE_S):
                while not any(
                    run.type == "chaos.slow" and wanted(run) for run in journal.catch_up()
                ):
                    await asyncio.sleep(0.02)

    def overtakes(run: Run) -> bool:
        return any(old.worker == fault.target and old.ended for old in journal.by_job[run.job_id])

    await slow_run_begins(lambda run: run.worker == fault.target)
    # A heartbeat's answer would tell the worker to drop that result, so they wait longer.
    with link.stalled(lambda data: data.startswith(b"POST /worker/heartbeat")):
        with link.stalled():
            await slow_run_begins(overtakes)
        await asyncio.sleep(1)


@dataclass(frozen=True)
class Kind:
    inflict: Callable[[Cluster, Fault], Awaitable[None]]
    targets: Sequence[str]
    on_link: bool = False


def _kinds() -> dict[str, Kind]:
    workers = list(WORKERS)
    kinds = {"crash Postgres": Kind(_crash, ["postgres"])}
    for role, names in {"worker": workers, "web": WEBS}.items():
        kinds[f"kill {role}"] = Kind(functools.partial(_stop, signal.SIGKILL), names)
        kinds[f"terminate {role}"] = Kind(functools.partial(_stop, signal.SIGTERM), names)
        kinds[f"freeze {role}"] = Kind(_freeze, names)
    links = {"worker-web": workers, "producer-web": ["producer"], "web-Postgres": WEBS}
    for link, names in links.items():
        for verb, inflict in {"cut": _cut, "stall": _stall, "halve": _halve}.items():
            kinds[f"{verb} {link}"] = Kind(inflict, names, on_link=True)
    return kinds | {"overtake worker": Kind(_overtake, workers, on_link=True)}


KINDS = _kinds()


def schedule(rng: random.Random, count: int, seconds: float, kinds: Sequence[str]) -> list[Fault]:
    """Every kind comes once before any comes again. Faults on different targets overlap."""
    faults: list[Fault] = []
    deck: list[str] = []
    free_at: dict[tuple[str, bool], float] = defaultdict(float)
    outage_due = seconds > 2 * OUTAGE_S
    for number in range(count):
        deck = deck or rng.sample(kinds, len(kinds))
        name, at_s = deck.pop(), (number + rng.random()) * seconds / (count + 1)
        lasts_s = rng.uniform(0.1, 2.5) * LEASE_S
        if outage_due and name == "cut worker-web":
            lasts_s, outage_due = OUTAGE_S, False
        kind = KINDS[name]
        targets = rng.sample(kind.targets, len(kind.targets))
        target = min(targets, key=lambda one: max(free_at[one, kind.on_link], at_s))
        free_at[target, kind.on_link] = max(free_at[target, kind.on_link], at_s) + lasts_s
        faults.append(Fault(name, target, at_s, lasts_s, rng.random()))
    return faults


async def inflict_all(cluster: Cluster, faults: list[Fault], note: Callable[[str], None]) -> None:
    """Returns once the last has healed."""
    turns: dict[tuple[str, bool], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def inflict(fault: Fault) -> None:
        kind = KINDS[fault.kind]
        await asyncio.sleep(fault.at_s)
        async with turns[fault.target, kind.on_link]:
            note(f"{fault.kind}: {fault.target}")
            await kind.inflict(cluster, fault)
            note(f"{fault.kind}: {fault.target} is over")

    async with asyncio.TaskGroup() as group:
        for fault in faults:
            group.create_task(inflict(fault))
