"""Puts the web role together, starts it and stops it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web

from app.jobs.registry import Registry
from app.queue import upkeep
from app.queue.database import Database, open_database
from app.queue.embedded import embedded_postgres
from app.setting_values import EMBEDDED
from app.settings import WebSettings
from app.storage import open_store
from app.tasks import background
from app.web.admin_routes import AdminRoutes
from app.web.alerts import Alerter
from app.web.bearers import Bearers
from app.web.check_route import CheckRoute
from app.web.chores import Chores
from app.web.claims import Claims
from app.web.control import Control
from app.web.dashboard.door import Door
from app.web.dashboard.routes import dashboard_routes
from app.web.endings import Endings
from app.web.env_routes import EnvRoutes
from app.web.file_routes import FileRoutes
from app.web.gate import Gate, Route, Traffic, build_application
from app.web.heartbeats import Heartbeats
from app.web.hints import Hints
from app.web.hook_routes import HookRoutes
from app.web.http import answer
from app.web.hub import Hub
from app.web.hub_route import HubRoute
from app.web.intake import Intake
from app.web.job_files import FileChecks
from app.web.jobs.handlers import Handlers
from app.web.jobs.runner import WebJobs
from app.web.jobs.setup import pools_for, publish_types
from app.web.leadership import Leadership
from app.web.listening import listening, tls_context
from app.web.maintenance import Maintenance
from app.web.metrics import MetricsRoute
from app.web.openapi import openapi_route
from app.web.outcomes import Outcomes
from app.web.output_routes import OutputRoutes
from app.web.overview import Overview
from app.web.producer_routes import ProducerRoutes
from app.web.retention import Retention
from app.web.schedules import Schedules
from app.web.single_job_routes import SingleJobRoutes
from app.web.uploads import Uploads
from app.web.worker_routes import WorkerRoutes
from app.wire import LARAVEL_JOB

log = logging.getLogger("towline.web")
FINISH_REQUESTS_S = 10


@contextlib.asynccontextmanager
async def serving(settings: WebSettings, registry: Registry) -> AsyncIterator[str]:
    """Yields the URL. On the way out it finishes the requests that it has begun."""
    tls = tls_context(settings)
    _warn_of_closed_doors(settings)
    async with (
        database_url(settings) as url,
        open_database(url, pooled=settings.database_listen_url is not None) as db,
        open_store(settings) as store,
    ):
        limits, lease_s = settings.limits, settings.lease_seconds
        cluster = await upkeep.cluster_id(db)
        hints = Hints(db)
        bearers, maintenance = Bearers(db, settings, hints), Maintenance(db, hints)
        claims = Claims(db, registry, hints, maintenance, max_bytes=limits.payload_bytes)
        hub, traffic = Hub(db, settings, hints), Traffic()
        if hub.per_app:  # The end of one job makes room for another.
            hints.on("ended", lambda _: claims.wake(LARAVEL_JOB))
        outcomes = Outcomes(db, store, registry, hub, hints, lease_s)
        heartbeats = Heartbeats(db, registry, outcomes, hints, lease_s)
        endings = Endings(db, hints)
        intake = Intake(db, claims, hints)
        overview = Overview(db, registry, hub, maintenance, lease_s)
        control = Control(db, registry, hints)
        checks = FileChecks(db, store, settings.storage_prefixes, limits)
        uploads = Uploads(db, store, limits)
        gate = Gate(settings)
        door = Door(gate, settings.admin_token, maintenance)
        hooks = HookRoutes(registry, limits, intake, gate.check_https)
        schedules = Schedules(db, registry, limits, hints)
        retention, alerter = Retention(db, store, settings), Alerter(db, registry, overview, hints)

        async def publish(leads: bool) -> None:
            await schedules.publish(leads=leads)
            await publish_types(db, registry, settings, leads=leads)

        leadership = Leadership(db, lease_s, publish)
        chores = Chores(
            db,
            leadership,
            claims,
            outcomes,
            retention,
            hub,
            schedules,
            alerter,
            hints,
            maintenance,
            lease_s,
        )
        handlers = Handlers(db, registry, limits, store, uploads, checks, outcomes, hints)
        pools = pools_for(registry, settings, handlers, hooks.signing_keys)
        web_jobs = WebJobs(db, registry, claims, outcomes, heartbeats, lease_s, pools)
        for_workers = WorkerRoutes(
            db, registry, limits, lease_s, claims, outcomes, heartbeats, hints, hub, cluster
        )
        routes = [
            *ProducerRoutes(
                db, registry, limits, checks, intake, endings, overview, maintenance, control
            ).routes(),
            *for_workers.routes(),
            *SingleJobRoutes(db, registry, limits, outcomes, for_workers.take).routes(),
            *FileRoutes(db, store, uploads).routes(),
            *hooks.routes(),
            # Before the hub, whose path may be /jobs too.
            *dashboard_routes(door, db, store, registry, overview, control, hub),
            *HubRoute(db, settings, hints, gate).routes(),
            *EnvRoutes(db, hub, hints, traffic).routes(),
            *OutputRoutes(db, registry, traffic).routes(),
            *MetricsRoute(db, registry, overview).routes(),
            *AdminRoutes(db, hints).routes(),
            *CheckRoute(registry, store, cluster).routes(),
            *_health_routes(db),
        ]
        routes.append(openapi_route(routes))

        async def finish_requests() -> None:
            web_jobs.stop_claiming()
            claims.close()
            heartbeats.close()
            endings.close()
            await asyncio.gather(
                traffic.finish(FINISH_REQUESTS_S), web_jobs.finish(FINISH_REQUESTS_S)
            )

        application = build_application(gate, routes, traffic, bearers, maintenance)
        async with (
            leadership.taking_part(),
            background(
                listen=hints.listen_forever(settings.database_listen_url or url),
                notify=hints.notify_forever(),
                tokens=bearers.follow_forever(),
                maintenance=maintenance.follow_forever(),
                poll=claims.poll_forever(),
                endings=endings.watch_forever(),
                **chores.loops(),
                **web_jobs.loops(),
            ),
            listening(application, settings, tls, finish_requests) as address,
        ):
            yield address


@contextlib.asynccontextmanager
async def database_url(settings: WebSettings) -> AsyncIterator[str]:
    if settings.database_url != EMBEDDED:
        yield settings.database_url
        return
    with contextlib.ExitStack() as stack:
        server = embedded_postgres(settings.state_dir / "postgres")
        yield await asyncio.to_thread(stack.enter_context, server)


def _health_routes(db: Database) -> list[Route]:
    async def alive(request: web.Request) -> web.Response:
        return answer({"ok": True})

    async def ready(request: web.Request) -> web.Response:
        await upkeep.ping(db)
        return answer({"ok": True})

    return [Route("GET", "/healthz", alive, None), Route("GET", "/readyz", ready, None)]


def _warn_of_closed_doors(settings: WebSettings) -> None:
    if not settings.api_token:
        log.warning("API_TOKEN is not set, so only a named token can post a job")
    if not settings.worker_token:
        log.warning("WORKER_TOKEN is not set, so only a named token can claim a job")
    if settings.require_https and not (settings.tls_cert or settings.trusted_proxies):
        log.warning(
            "HTTPS is required, so every request will get 426; "
            "set TLS_CERT and TLS_KEY, or TRUSTED_PROXIES, or REQUIRE_HTTPS=false"
        )
