"""What a web does at its start so that its own jobs, and SQL's part in all jobs, can run."""

from collections.abc import Mapping

from app.jobs.job_type import jobs_and_window
from app.jobs.registry import Registry
from app.queue import job_types
from app.queue.database import Database
from app.queue.job_types import TypeRow
from app.settings import WebSettings
from app.web.jobs.deliveries import Sender
from app.web.jobs.handlers import Handlers
from app.web.jobs.runner import Pool
from app.wire import delivery_type


async def publish_types(
    db: Database, registry: Registry, settings: WebSettings, *, leads: bool
) -> None:
    rows = []
    for name, job_type in registry.items():
        options = job_type.options
        rate_jobs, window_s = jobs_and_window(options.rate) if options.rate else (None, None)
        rows.append(
            TypeRow(
                name,
                options.timeout,
                options.max_attempts,
                options.inputs,
                job_type.internal,
                options.limit,
                rate_jobs,
                window_s,
                registry.is_watched(name),
            )
        )
    await job_types.publish(db, rows, settings.limits, settings.storage_prefixes, leads=leads)


def pools_for(
    registry: Registry,
    settings: WebSettings,
    handlers: Handlers,
    hook_keys: Mapping[str, list[bytes]],
) -> list[Pool]:
    """One for each destination, and one for all users' handlers."""
    pools = []
    for name, destination in registry.destinations.items():
        sender = Sender(name, destination, hook_keys, require_https=settings.require_https)
        pools.append(
            Pool([delivery_type(name)], destination.concurrency, sender.send, sender.close)
        )
    if types := [name for name, job_type in registry.items() if job_type.web_handler]:
        pools.append(Pool(types, settings.web_job_concurrency, handlers.run, users_code=True))
    return pools
