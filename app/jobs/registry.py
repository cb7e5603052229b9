"""All that this machine's job files define."""

import dataclasses
import importlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from app.errors import StartupError, did_you_mean
from app.jobs import laravel_job
from app.jobs.context import Context
from app.jobs.job_type import JobType, Options, read_options
from app.jobs.python_jobs import read_python
from app.jobs.sections import Alerts, Destination, Hook, Schedule
from app.jobs.toml_jobs import named_tables, read_document, read_table, read_tables
from app.wire import DECISION_ENDINGS, DELIVERY_PREFIX, LARAVEL_JOB, delivery_type, is_decision

BUILT_IN = ["doc_index", "pdf_render", "media_convert", "audio_transcribe"]
_WEB_OPTIONS = {
    *("timeout", "max_attempts", "backoff", "limit", "rate"),
    *("rerun", "report_output", "params", "inputs"),
}


class Registry(dict[str, JobType]):
    """The job types by name, and the sections that are the web's."""

    def __init__(self, types: Iterable[tuple[str, JobType]] = ()) -> None:
        super().__init__(types)
        self.destinations: dict[str, Destination] = {}
        self.hooks: dict[str, Hook] = {}
        self.schedules: dict[str, Schedule] = {}
        self.alerts: Alerts | None = None

    @property
    def secret_names(self) -> frozenset[str]:
        names = [hook.secret_env for hook in self.hooks.values()]
        for one in self.destinations.values():
            names += filter(None, [one.url_env, one.secret_env, *one.headers_env.values()])
        return frozenset(names)

    def is_watched(self, name: str) -> bool:
        """Whether SQL has more to do when one of its jobs starts or ends."""
        options = self[name].options
        decided = any(name + ending in self for ending in DECISION_ENDINGS)
        return bool(options.limit or options.rate or decided)

    def add(self, new: JobType) -> None:
        old = self.get(new.name)
        if old and old.built_in and not old.internal and old.source != new.source:
            del self[new.name]  # The user's own takes its place.
        old = self.setdefault(new.name, new)
        same_function = old.source and (old.source, old.options) == (new.source, new.options)
        if old is not new and not (same_function and old.file != new.file):
            raise StartupError(
                f'{new.file}: "{new.name}" is already defined in {old.file}; rename one of them'
            )


async def _noop(ctx: Context, payload: Raw) -> None:
    """Does nothing: for checking that a worker is there."""


def _built_in() -> Iterator[JobType]:
    yield JobType("noop", Options(), _noop, Path(__file__))
    yield laravel_job.JOB_TYPE
    for name in BUILT_IN:
        module = importlib.import_module(f"app.jobs.{name}")
        yield from read_python(Path(str(module.__file__)))


def load_registry(files: Iterable[Path]) -> Registry:
    registry = Registry((one.name, dataclasses.replace(one, built_in=True)) for one in _built_in())
    files = list(dict.fromkeys(files))
    for file in files:
        if file.suffix not in (".toml", ".py"):
            raise StartupError(f"APP_JOBS: {file} must end in .toml or .py")
        if not (file.is_file() and os.access(file, os.R_OK)):
            raise StartupError(f"APP_JOBS: {file} is not a file that can be read; check the path")
    for file in files:
        if file.suffix == ".py":
            for job_type in read_python(file):
                registry.add(job_type)
    overridable = set(registry)
    for file in files:
        if file.suffix == ".toml":
            document = read_document(file)
            for name, table in read_tables(document, file).items():
                job_type = read_table(name, table, file)
                if name in overridable and job_type.handler is None:
                    overridable.remove(name)
                    registry[name] = _override(registry[name], job_type, table)
                else:
                    registry.add(job_type)
            _add_sections(registry, document, file)
    _check_web_side(registry)
    hub = registry[LARAVEL_JOB]
    registry[LARAVEL_JOB] = dataclasses.replace(hub, withheld=registry.secret_names)
    return registry


def _override(original: JobType, new: JobType, keys: Iterable[str]) -> JobType:
    changes = {key: getattr(new.options, key) for key in keys}
    folder = new.file.parent if "cwd" in changes else original.folder
    options = msgspec.structs.replace(original.options, **changes)
    return dataclasses.replace(original, options=options, folder=folder, built_in=False)


def _add_sections(registry: Registry, document: dict[str, Any], file: Path) -> None:
    for section, kind in ("destinations", Destination), ("hooks", Hook), ("schedules", Schedule):
        known = getattr(registry, section)
        for name, table in named_tables(document, section, file).items():
            where = f"{file}: [{section}.{name}]"
            if name in known:
                raise StartupError(f"{where} is in another file too; rename one of them")
            known[name] = read_options(table, kind, where)
            if kind is Destination:
                options = known[name].options()
                registry.add(
                    JobType(delivery_type(name), options, None, file, internal=True, on_web=True)
                )
    if "alerts" in document:
        if registry.alerts:
            raise StartupError(f"{file}: [alerts] is in another file too; keep one")
        registry.alerts = read_options(document["alerts"], Alerts, f"{file}: [alerts]")


def _check_web_side(registry: Registry) -> None:
    for job_type in registry.values():
        where = f'{job_type.file}: "{job_type.name}"'
        name = job_type.name
        is_kept = name.startswith(DELIVERY_PREFIX) or is_decision(name)
        if is_kept and not job_type.internal:
            raise StartupError(f"{where} has the name of a delivery or a decision; rename it")
        if job_type.on_web:
            for option in msgspec.to_builtins(job_type.options).keys() - _WEB_OPTIONS:
                fix = "use limit" if option == "concurrency" else "remove it"
                raise StartupError(f"{where} runs on the web, where {option} does nothing; {fix}")
        if (about := job_type.decides_on) and about not in registry:
            fix = did_you_mean(about, [one.name for one in registry.values() if not one.internal])
            raise StartupError(f'{where} is a decision on "{about}", which is not defined; {fix}')
