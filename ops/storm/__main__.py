"""Under steady load, kills and freezes webs and workers, crashes Postgres, and breaks the links
between them. Then checks, from records kept outside the system, that nothing was lost."""

import argparse
import asyncio
import random
import shutil
import signal
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import uvloop

from storm.faults import KINDS
from storm.trial import FAULT_EVERY_S, JOBS_PER_S, Findings, Plan, run_trial


def read_options() -> tuple[Plan, bool]:
    parser = argparse.ArgumentParser(prog="ops/chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    add("--jobs", type=int, default=5000, help="default: %(default)s")
    add("--faults", type=int, default=2 * len(KINDS), help="default: %(default)s")
    pace = f"enough for {JOBS_PER_S} jobs a second, and {FAULT_EVERY_S} s a fault"
    add("--seconds", type=float, help=f"how long the load lasts; default: {pace}")
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="K", help="%(choices)s")
    add("--break-fence", action="store_true", help="remove the token check, to see the run fail")
    add("--keep", action="store_true", help="keep the logs of a run that passes, too")
    options = vars(parser.parse_args())
    keep = options.pop("keep")
    plan = Plan(**options)
    if plan.jobs < 1 or plan.faults < 0 or plan.load_s <= 0:
        parser.error("--jobs and --seconds must be above 0, and --faults 0 or more")
    return plan, keep


async def until_signalled(plan: Plan, folder: Path) -> Findings:
    trial = asyncio.create_task(run_trial(plan, folder))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Once only, or a second signal would cut the cleanup short.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: trial.cancelling() or trial.cancel()
        )
    return await trial


def show(findings: Findings, folder: Path) -> None:
    faults = {f"  {kind}": count for kind, count in sorted(findings.faults.items())}
    totals = {"violations": len(findings.violations), "faults": findings.faults.total()}
    for name, value in (findings.figures | totals | faults).items():
        print(f"{name:<26}{value:>9,}")
    by_rule = defaultdict(list)
    with (folder / "violations.log").open("w") as log:
        for rule, evidence in findings.violations:
            print(f"{rule}: {evidence}", file=log)
            by_rule[rule].append(evidence.partition("\n")[0])
    for rule, cases in by_rule.items():
        print(f"\nVIOLATED, {len(cases):,} times: {rule}", *cases[:3], sep="\n  ")


def main() -> None:
    plan, keep = read_options()
    folder = Path(tempfile.mkdtemp(prefix="towline-chaos-", dir="/var/tmp"))
    print(f"seed {plan.seed}: {plan.load_s:.0f} s of load, with logs in {folder}", flush=True)
    try:
        findings = uvloop.run(until_signalled(plan, folder))
    except asyncio.CancelledError:
        sys.exit(f"Interrupted. The logs are kept in {folder}")
    show(findings, folder)
    if findings.violations:
        sys.exit(f"\nThe evidence and the logs are kept in {folder}")
    if not keep:
        shutil.rmtree(folder)


main()
