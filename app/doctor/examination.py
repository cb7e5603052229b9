"""Which checks a machine gets, and in what order."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from app.dev_file import beside_dev
from app.doctor import laravel, machine, programs
from app.doctor.database import check_database
from app.doctor.findings import Finding, ok, refused, warning
from app.doctor.link import LinkChecks
from app.doctor.web import check_https, check_secrets, check_sections, check_store, check_tokens
from app.env_file import refuse_root_in_anothers_folder
from app.errors import StartupError
from app.jobs.registry import Registry, load_registry
from app.settings import Settings, WebSettings, WorkerSettings, load_dotenv
from app.transport import Transport
from app.wire import LARAVEL_JOB


@dataclass
class Examination:
    role: str | None
    url: str | None
    languages: Sequence[str]
    poll_s: float
    _cluster: str | None = None

    async def run(self) -> AsyncIterator[Finding]:
        try:
            refuse_root_in_anothers_folder()
            load_dotenv()
            given = {"WEB_API_BASE": self.url} if self.url else {}
            environment = beside_dev({**os.environ, **given})
            common, roles = Settings.read(environment), self._roles(environment)
            web = WebSettings.read(environment) if "web" in roles else None
            worker = WorkerSettings.read(environment) if "worker" in roles else None
            way_in = worker or (web and _way_in(web, environment))
        except StartupError as error:
            for line in str(error).splitlines():
                yield refused("settings", line)
            return
        yield ok("settings", f"for the {' and the '.join(roles)}")
        for finding in machine.check_dotenv(os.environ):
            yield finding
        yield machine.check_disk("STATE_DIR", common.state_dir)
        try:
            registry = load_registry(common.app_jobs)
            if web:
                check_sections(web, registry)
            yield ok("jobs", ", ".join(map(str, common.app_jobs)) or "only the built-in ones")
        except StartupError as error:
            registry = Registry()
            yield refused("jobs", error)

        if web:
            async for finding in self._web(web, registry):
                yield finding
        if worker and registry:
            registry, found = programs.check_programs(worker, registry, self.languages)
            if LARAVEL_JOB in registry:
                hub_token = web.queue_worker_token if web else None
                found += laravel.check_apps(worker, hub_token, registry[LARAVEL_JOB].withheld)
            for finding in found:
                yield finding
        if way_in:
            async for finding in self._link(way_in, registry):
                yield finding
        else:
            fix = "give its public address with --url, and set WORKER_TOKEN or ADMIN_TOKEN"
            yield warning("web", "the way to it was not checked", fix)

    def _roles(self, environment: Mapping[str, str]) -> list[str]:
        """A .env that has both roles' settings and names no role, as a hub's does, is for both."""
        if role := self.role or environment.get("APP_ROLE", "").strip().lower():
            return [role]
        has_url = (os.environ if self.url else environment).get("WEB_API_BASE", "").strip()
        return ["web", "worker"] if has_url else ["web"]  # --url alone makes no worker.

    async def _web(self, settings: WebSettings, registry: Registry) -> AsyncIterator[Finding]:
        for finding in check_tokens(settings):
            yield finding
        yield check_https(settings)
        for finding in check_secrets(settings, registry):
            yield finding
        found, self._cluster = await check_database(settings)
        for finding in found:
            yield finding
        if settings.filesystem_disk == "local" and settings.storage_dir:
            yield machine.check_disk("STORAGE_DIR", settings.storage_dir)
        yield await check_store(settings)

    async def _link(self, way_in: WorkerSettings, registry: Registry) -> AsyncIterator[Finding]:
        transport = Transport(
            way_in.web_api_base, way_in.worker_token, require_https=way_in.require_https
        )
        definitions = {name: job_type.fingerprint for name, job_type in registry.items()}
        try:
            async for one in LinkChecks(transport, self.poll_s, definitions, self._cluster).run():
                yield one
        finally:
            await transport.close()


def _way_in(web: WebSettings, environment: Mapping[str, str]) -> WorkerSettings | None:
    """A web's address is tried as a worker would try it."""
    token = web.worker_token or web.admin_token
    if not (token and environment.get("WEB_API_BASE", "").strip()):
        return None
    return WorkerSettings.read({**environment, "WORKER_TOKEN": token})
