"""One whole run: start, load and break, let it settle, stop, and check."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rig.receiver import receiving

from app.client import Client
from storm.checks import UNKNOWN, Violation, check_listing, check_order
from storm.cluster import WEBS, WORKERS, Cluster, running_cluster
from storm.faults import KINDS, inflict_all, schedule
from storm.journal import Journal
from storm.orders import Order, make_orders
from storm.producer import Producer
from storm.sequels import check_sequels, make_unsteady, settled_record

JOBS_PER_S = 320
FAULT_EVERY_S = 1.5


@dataclass(frozen=True)
class Plan:
    seed: int
    jobs: int
    faults: int
    seconds: float | None = None  # Of load.
    kinds: Sequence[str] = tuple(KINDS)
    break_fence: bool = False
    settle_s: float = 120  # For the last jobs to end: longer than a `rerun = false` job's lease.

    @property
    def load_s(self) -> float:
        return self.seconds or max(self.jobs / JOBS_PER_S, self.faults * FAULT_EVERY_S)

    @property
    def limit_s(self) -> float:
        return 2 * self.load_s + 2 * self.settle_s + 120


@dataclass
class Findings:
    figures: dict[str, int]
    faults: Counter[str]
    violations: list[Violation]


async def run_trial(plan: Plan, folder: Path) -> Findings:
    """Logs, the journal and the database stay in `folder`."""
    started = time.monotonic()
    orders = make_orders(random.Random(f"jobs {plan.seed}"), plan.jobs, plan.load_s)
    faults = schedule(random.Random(f"faults {plan.seed}"), plan.faults, plan.load_s, plan.kinds)

    def note(event: str) -> None:
        with (folder / "faults.log").open("a") as log:
            print(time.strftime("%T") + f"{time.time() % 1:.3f}"[1:], event, file=log)

    async with (
        asyncio.timeout(plan.limit_s),
        receiving() as receiver,
        running_cluster(folder, receiver.url) as cluster,
        Client(cluster.links["producer"].url, cluster.api_token) as client,
    ):
        make_unsteady(receiver, random.Random(f"receiver {plan.seed}"))
        if plan.break_fence:
            await cluster.break_fence()
        producer = Producer(client, orders, folder)
        with contextlib.suppress(TimeoutError):  # The checks will name what has not ended.
            async with asyncio.timeout(None) as patience, asyncio.TaskGroup() as group:
                group.create_task(producer.run(plan.load_s))
                await asyncio.gather(inflict_all(cluster, faults, note), asyncio.sleep(plan.load_s))
                note("all faults are over")
                patience.reschedule(asyncio.get_running_loop().time() + plan.settle_s)
        note("the producer has stopped waiting")
        await cluster.all_ready()
        record = await settled_record(cluster.database_url, plan.settle_s)
        # Workers first: whatever they still deliver must change no outcome.
        await cluster.stop(WORKERS)
        violations = list(check_listing(orders, await producer.look_again()))
        await cluster.stop(WEBS)
        violations += await _leftovers(cluster)
    violations += [Violation("no request is refused", one) for one in producer.complaints]
    for role in cluster.roles.values():
        violations += [Violation("roles exit only when told", one) for one in role.complaints]
    violations += check_sequels(orders, record, receiver.received)
    cluster.journal.catch_up()
    for order in orders:
        violations += check_order(order, cluster.journal.by_job[min(order.ids, default=0)])
    figures = _figures(orders, cluster.journal) | {"seconds": round(time.monotonic() - started)}
    figures |= {
        "later steps of chains": len(record.steps),
        "messages": len({one.id for one in receiver.received}),
        "tries at sending them": len(receiver.received),
    }
    return Findings(figures, Counter(fault.kind for fault in faults), violations)


async def _leftovers(cluster: Cluster) -> list[Violation]:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(3):  # A process takes a moment to die.
            while cluster.processes_left():
                await asyncio.sleep(0.1)
    return [
        *(Violation("no process remains", str(one)) for one in cluster.processes_left()),
        *(Violation("no file remains", str(one)) for one in cluster.files_left()),
    ]


def _figures(orders: list[Order], journal: Journal) -> dict[str, int]:
    jobs = [order.final for order in orders if order.final]
    statuses = Counter(job.status for job in jobs)
    errors = [end.error or "" for one in orders for end in (one.retried, one.seen) if end]
    history = [past for job in jobs for past in job.history]
    return {
        "jobs acknowledged": sum(bool(order.ids) for order in orders),
        **{f"jobs {status}": statuses[status] for status in ("done", "failed", "cancelled")},
        "retries by hand": sum(order.retries_sent > 0 for order in orders),
        "runs": len(journal.runs),
        "reruns of an attempt": sum(
            len(runs) - len({run.attempt for run in runs})
            for order in orders
            if not order.retries_sent and (runs := journal.by_job[min(order.ids, default=0)])
        ),
        "lost attempts": sum(past.outcome == "lost" for past in history),
        "interrupted attempts": sum(past.outcome == "interrupted" for past in history),
        "unknown outcomes": sum(error.startswith(UNKNOWN) for error in errors),
        "of those, done late": sum(
            one.seen.status == "failed" and one.final.status == "done"
            for one in orders
            if one.seen and one.final
        ),
        "failed as worker lost": sum(error.startswith("worker lost") for error in errors),
    }
