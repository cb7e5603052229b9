"""The chore that turns each tick of a schedule into one job, whichever web sees it first."""

import logging
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from app.errors import StartupError, did_you_mean
from app.jobs.registry import Registry
from app.jobs.sections import Schedule
from app.limits import Limits
from app.queue import schedules, upkeep
from app.queue.database import Database
from app.queue.schedules import Timing
from app.web.hints import Hints
from app.web.sections import jobs_of_schedules

log = logging.getLogger("towline.web")
LOOK_EVERY_S = 10
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def next_tick(cron: str, timezone: str, after: datetime) -> datetime:
    line = _NICKNAMES.get(cron.strip().lower(), cron)
    # From within the hour that repeats when clocks go back, its first answer can be in the past.
    ticks = (one.astimezone(UTC) for one in CronSim(line, after.astimezone(ZoneInfo(timezone))))
    if tick := next((one for one in ticks if one > after), None):
        return tick
    raise CronSimError("no date matches it")


class Schedules:
    def __init__(self, db: Database, registry: Registry, limits: Limits, hints: Hints) -> None:
        self._db, self._defined, self._hints = db, registry.schedules, hints
        self._jobs = jobs_of_schedules(registry, limits)

    async def publish(self, now: datetime | None = None, *, leads: bool) -> None:
        now = now or await upkeep.now(self._db)
        timings = {name: first_timing(name, one, now) for name, one in self._defined.items()}
        await schedules.publish(self._db, timings, leads=leads)

    async def tick(self, now: datetime | None = None) -> float:
        """However many ticks were missed, they make one job, and the next is counted from now."""
        if not self._defined:
            return 3600
        rows = await schedules.known(self._db)
        now, pause_s = now or await upkeep.now(self._db), float(LOOK_EVERY_S)
        for row in rows:
            name, due = row["name"], Timing(row["cron"], row["timezone"], row["next_at"])
            ours = self._defined.get(name)
            if not ours or (ours.cron, ours.timezone) != due[:2]:  # The leader has another.
                continue
            next_at = due.next_at
            if next_at <= now:
                next_at = next_tick(ours.cron, ours.timezone, now)
                skip = row["last_status"] in ("queued", "running") and not ours.overlap
                job = None if skip else self._jobs[name]
                if await schedules.tick(self._db, name, due, next_at, job):
                    if job:
                        self._hints.send("ready", [job.type])
                    else:
                        log.info("the schedule %s skips a tick: its last job has not ended", name)
            pause_s = min(pause_s, (next_at - now).total_seconds())
        return pause_s


def first_timing(name: str, schedule: Schedule, now: datetime) -> Timing:
    cron, zone, where = schedule.cron, schedule.timezone, f"[schedules.{name}]"
    try:
        ZoneInfo(zone)
    except KeyError, ValueError, OSError:
        fix = did_you_mean(zone, available_timezones())
        fix = fix if fix.endswith("?") else 'use a name such as "Asia/Bangkok"'
        raise StartupError(f'{where}: timezone "{zone}" is not known; {fix}') from None
    try:
        return Timing(cron, zone, next_tick(cron, zone, now))
    except CronSimError as error:
        raise StartupError(
            f'{where}: cron "{cron}": {str(error).lower()}; give the minute, hour, day, month and '
            'weekday, as in "30 1 * * *"'
        ) from None
