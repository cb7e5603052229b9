"""What the hub decides: what the end of a child means, and when an app has vanished."""

import os
from collections.abc import Collection, Sequence

from app.protocol import AppList, Report
from app.queue import hub
from app.queue.attempts import Ending
from app.queue.database import Database
from app.settings import WebSettings
from app.streams import in_thread
from app.web.hints import Hints
from app.wire import LARAVEL_JOB, Environment

VANISHED_AFTER_S = 300
BATCH = 1000
_TRY_ANOTHER_HOST_S = 5
_VANISHED = ": the app no longer exists"


class Hub:
    def __init__(self, db: Database, settings: WebSettings, hints: Hints) -> None:
        self._db, self._settings, self._hints = db, settings, hints
        self.is_remote = settings.queue_worker_remote
        self.per_app = settings.queue_worker_per_app_concurrency

    async def endings(self, reports: Sequence[Report]) -> list[Ending]:
        runs = await hub.runs(self._db, [(report.job_id, report.token) for report in reports])
        return [await self._ending(one, runs.get((one.job_id, one.token))) for one in reports]

    async def _ending(self, report: Report, run: hub.Run | None) -> Ending:
        job_id, token, most = report.job_id, report.token, self._settings.queue_worker_max_runs
        if run is None:
            return job_id, token, "failed", None, "only a hub job can end this way", None
        if report.outcome == "absent":
            if self.is_remote:
                return job_id, token, "returned", None, None, _TRY_ANOTHER_HOST_S
            if not await in_thread(os.path.exists, run.path):
                return job_id, token, "cancelled", None, run.slug + _VANISHED, None
            error = (
                f"{run.slug}: the web has {run.path}, and this worker's QUEUE_WORKER_ALLOWED_ROOT "
                "does not; give both the same root, or set QUEUE_WORKER_REMOTE"
            )
            return job_id, token, "failed", None, error, None
        # A resend looks just like a release with no delay. Only the child knows which it was.
        if run.reposted_for_s is None or not (run.surely_released or report.outcome == "released"):
            return job_id, token, "done", None, None, None
        if run.runs >= most:
            error = f"{run.slug}: it was released again after {most} runs (QUEUE_WORKER_MAX_RUNS)"
            return job_id, token, "failed", None, error, None
        return job_id, token, "released", None, None, run.reposted_for_s

    async def retry_delays(self, spent: dict[int, int]) -> dict[int, float]:
        """Each job's own backoff, exactly, by how many tries it has spent."""
        backoffs = await hub.backoffs(self._db, list(spent))
        return {one: waits[min(spent[one], len(waits)) - 1] for one, waits in backoffs.items()}

    async def environments(self, slug: str | None = None) -> list[Environment]:
        """A job that is being passed from host to host is not delayed."""
        return await hub.environments(self._db, slug, _TRY_ANOTHER_HOST_S if self.is_remote else 0)

    async def record_apps(self, apps: AppList) -> None:
        await hub.record_apps(self._db, apps, self._settings.lease_seconds)
        self._hints.send("ready", [LARAVEL_JOB])

    async def why_waiting(self, job_ids: Collection[int]) -> dict[int, str]:
        if not (self.is_remote and job_ids):
            return {}
        found = await hub.without_a_host(self._db, job_ids, self._settings.lease_seconds)
        return {
            job_id: "no online host has its app" + (f" (the last was {last})" if last else "")
            for job_id, last in found.items()
        }

    async def cancel_for_vanished_apps(self) -> float:
        if self.is_remote:
            cancelled = await hub.cancel_for_vanished_apps(
                self._db, VANISHED_AFTER_S, _VANISHED, BATCH
            )
            if cancelled:
                self._hints.send("ended")
                return 0
        return self._settings.lease_seconds / 3

    async def forget_old_posts(self) -> float:
        window_s = self._settings.queue_worker_dedup_window_hours * 3600
        return 1 if await hub.forget_old(self._db, window_s, 10 * BATCH) == 10 * BATCH else 3600
