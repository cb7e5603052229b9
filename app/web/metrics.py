"""GET /metrics, for Prometheus. No job pays for it: a scrape reads the database."""

import asyncio
import collections
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from app.jobs.registry import Registry
from app.queue import alerts, measures
from app.queue.database import Database
from app.web.gate import Route
from app.web.overview import Overview
from app.wire import DEFAULT_QUEUE, WorkerInfo

MAX_NAMES = 50  # Of queues, and of workers. Producers and workers can make up any number.
OTHER = "(other)"
_REST_FACTOR = 20  # However often it is scraped, measuring takes a twentieth of a connection.


@dataclass
class _Scrape:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class MetricsRoute:
    def __init__(self, db: Database, registry: Registry, overview: Overview) -> None:
        self._db, self._registry, self._overview = db, registry, overview
        self._one_at_a_time = asyncio.Lock()
        self._backlog: list[Metric] = []
        self._fresh_until = 0.0

    def routes(self) -> list[Route]:
        return [Route("GET", "/metrics", self.scrape, ("ADMIN_TOKEN", "READ_TOKEN"))]

    async def scrape(self, request: web.Request) -> web.Response:
        async with self._one_at_a_time:
            if (started := time.monotonic()) >= self._fresh_until:
                self._backlog = await self._measure_backlog()
                self._fresh_until = started + min(_REST_FACTOR * (time.monotonic() - started), 15)
        families = [*self._backlog, *await self._measure_rest()]
        body = generate_latest(_Scrape(families))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _measure_backlog(self) -> list[Metric]:
        """What takes longer as more jobs wait."""
        families: list[Metric] = []
        for state, what, lanes in (
            ("ready", "that are due, paused ones too", await measures.ready(self._db)),
            ("running", "that a worker holds", await measures.running(self._db)),
        ):
            types = collections.Counter(dict.fromkeys(self._registry, 0))
            queues = collections.Counter({DEFAULT_QUEUE: 0})
            for lane in lanes:
                types[lane.type if lane.type in self._registry else OTHER] += lane.jobs
                queues[lane.queue] += lane.jobs
            families += [
                _by(f"jobs_{state}", f"Jobs {what}.", "type", types),
                _by(f"queue_jobs_{state}", f"Jobs {what}.", "queue", _largest(queues)),
            ]
        oldest = await alerts.oldest_ready(self._db)
        return [
            *families,
            _one(
                "jobs_scheduled", "Jobs that wait for a time.", await measures.scheduled(self._db)
            ),
            _one(
                "oldest_ready_job_seconds",
                "How long the oldest due job has been due.",
                oldest.waited_s if oldest else 0,
            ),
        ]

    async def _measure_rest(self) -> list[Metric]:
        endings = await measures.endings(self._db)
        ended = CounterMetricFamily(
            "towline_jobs_ended", "Jobs that have ended.", labels=["status"]
        )
        for status, (ever, _) in endings.items():
            ended.add_metric([status], ever)
        kept = {status: count for status, (_, count) in endings.items()}
        is_down = await self._overview.down_since() is not None
        return [
            ended,
            _one("maintenance", "Whether it is down for maintenance.", is_down),
            _by("jobs_kept", "Ended jobs that are still kept.", "status", kept),
            *_of_workers(await self._overview.workers()),
            _one("pauses", "Paused types, queues and groups.", len(await self._overview.paused())),
            _one("alerts_open", "Towline's own open alerts.", len(await self._overview.alerts())),
            _one("database_bytes", "The size of its tables.", await measures.size_bytes(self._db)),
        ]


def _of_workers(known: list[WorkerInfo]) -> Iterable[Metric]:
    online = [worker for worker in known if worker.online]
    for name, what, value in (
        ("workers_online", "Workers that are online.", len(online)),
        (
            "worker_slots",
            "Jobs that they can run at once.",
            sum(w.concurrency or 1 for w in online),
        ),
        ("workers_drifted", "Those whose definitions differ.", sum(bool(w.drift) for w in online)),
        ("workers_blocked", "Those that take no jobs.", sum(bool(w.not_claiming) for w in online)),
    ):
        yield _one(name, what, value)
    latest = sorted(known, key=lambda worker: (worker.online, worker.seen_at), reverse=True)
    names = list(dict.fromkeys(worker.name for worker in latest))[:MAX_NAMES]
    up = {worker.name for worker in online}
    yield _by("worker_up", "Whether it is online.", "worker", {name: name in up for name in names})


def _largest(counts: collections.Counter[str]) -> Mapping[str, int]:
    named = collections.Counter(dict(counts.most_common(MAX_NAMES)))
    if len(named) < len(counts):
        named[OTHER] += counts.total() - named.total()
    return named


def _one(name: str, what: str, value: float) -> Metric:
    return GaugeMetricFamily(f"towline_{name}", what, value)


def _by(name: str, what: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"towline_{name}", what, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family
