"""The chore that tells a destination when something has gone wrong, and when it has cleared."""

from datetime import datetime

import msgspec
from msgspec import Raw

from app.jobs.registry import Registry
from app.jobs.sections import Alerts
from app.queue import alerts, jobs, upkeep
from app.queue.database import Database
from app.queue.enqueue import JobRow
from app.spans import roughly
from app.web.hints import Hints
from app.web.messages import Message, delivery
from app.web.overview import Overview
from app.web.sections import check_alerts
from app.wire import delivery_type

LOOK_EVERY_S = 30
_OFFLINE = "worker_offline:"
# Chat services read these as links and mentions, and a worker or a queue can have any name.
_AS_PLAIN_TEXT = str.maketrans(
    {"<": "\N{FULLWIDTH LESS-THAN SIGN}", "@": "\N{FULLWIDTH COMMERCIAL AT}"}
)


class Alerter:
    def __init__(self, db: Database, registry: Registry, overview: Overview, hints: Hints) -> None:
        self._db, self._registry, self._overview, self._hints = db, registry, overview, hints
        check_alerts(registry)

    async def check(self, *, could_hear_workers: bool) -> float:
        """Each alert is a name with a text: in `wrong` if it should be open, else in `well`."""
        is_open = {alert.name for alert in await alerts.open_alerts(self._db)}
        if not (rules := self._registry.alerts):
            for name in is_open:
                await alerts.clear(self._db, name, None)
            return 3600
        now = await upkeep.now(self._db)
        wrong: dict[str, str] = {}
        well: dict[str, str] = {}
        # After the web's own outage every worker looks silent, until it has had time to return.
        if could_hear_workers:
            await self._look_at_workers(rules, now, is_open, wrong, well)
            await self._look_at_oldest(rules, "oldest_job" in is_open, wrong, well)
        await self._look_at_failures(rules, "failures" in is_open, wrong, well)
        for name in wrong.keys() - is_open:
            message = self._message(rules, "alert.started", name, wrong[name], now)
            await alerts.start(self._db, name, wrong[name], message)
        for name in well.keys() & is_open:
            message = self._message(rules, "alert.cleared", name, well[name], now)
            await alerts.clear(self._db, name, message)
        if wrong.keys() - is_open or well.keys() & is_open:
            self._hints.send("ready", [delivery_type(rules.to)])
        return min(rules.shortest_s / 4, LOOK_EVERY_S)

    async def _look_at_workers(
        self,
        rules: Alerts,
        now: datetime,
        is_open: set[str],
        wrong: dict[str, str],
        well: dict[str, str],
    ) -> None:
        for name in is_open:
            if name.startswith(_OFFLINE):
                well[name] = f"The worker {name.removeprefix(_OFFLINE)} is no longer watched."
        if not rules.worker_offline:
            return
        known = await self._overview.workers()
        for worker in known:
            name, silent_s = _OFFLINE + worker.name, (now - worker.seen_at).total_seconds()
            if any(one.online for one in known if one.name == worker.name):
                well[name] = f"The worker {worker.name} is back."
            else:
                well.pop(name, None)
                if silent_s > rules.worker_offline:
                    ago = roughly(silent_s)
                    wrong[name] = f"The worker {worker.name} is offline; last seen {ago} ago."

    async def _look_at_oldest(
        self, rules: Alerts, is_open: bool, wrong: dict[str, str], well: dict[str, str]
    ) -> None:
        oldest = await alerts.oldest_ready(self._db) if rules.oldest_job else None
        if not (oldest and oldest.waited_s > _bar(rules.oldest_job, is_open)):
            well["oldest_job"] = "Jobs are no longer waiting too long."
        elif not is_open and (job := await jobs.get(self._db, oldest.job_id)):
            await self._overview.say_why_waiting([job])
            if job.waiting_for:
                wrong["oldest_job"] = (
                    f"Job {job.id} ({job.type}) has waited {roughly(oldest.waited_s)}: "
                    f"{job.waiting_for}."
                )

    async def _look_at_failures(
        self, rules: Alerts, is_open: bool, wrong: dict[str, str], well: dict[str, str]
    ) -> None:
        window = roughly(rules.failures_window)
        counts = await alerts.recent_failures(self._db, rules.failures_window)
        failed = sum(counts.values())
        if rules.failures and failed >= _bar(rules.failures, is_open):
            worst = ", ".join(f"{name} ({count})" for name, count in list(counts.items())[:3])
            wrong["failures"] = f"Failures are rising: {failed} in the last {window}, of {worst}."
        else:
            well["failures"] = f"Failures are down again: {failed} in the last {window}."

    def _message(self, rules: Alerts, kind: str, name: str, text: str, now: datetime) -> JobRow:
        body: dict[str, object] = {"text": f"Towline: {text.translate(_AS_PLAIN_TEXT)}"}
        if not rules.text_only:
            alert, _, worker = name.partition(":")
            data = {"alert": alert, "worker": worker} if worker else {"alert": alert}
            body |= {"type": kind, "timestamp": now, "data": data}
        message = Message(body=Raw(msgspec.json.encode(body)))
        return delivery(self._registry, rules.to, message, kind)


def _bar(threshold: float, is_open: bool) -> float:
    """An open alert clears only at half its threshold, so that it does not flap around it."""
    return threshold / 2 if is_open else threshold
