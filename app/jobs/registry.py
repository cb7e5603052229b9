"""All the job types that this machine's files define."""

import dataclasses
import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Raw

from app.errors import StartupError
from app.jobs import laravel_job
from app.jobs.context import Context
from app.jobs.job_type import JobType, Options
from app.jobs.python_jobs import read_python
from app.jobs.toml_jobs import read_table, read_tables

Registry = Mapping[str, JobType]
BUILT_IN = ["doc_index", "pdf_render", "media_convert", "audio_transcribe"]


async def _noop(ctx: Context, payload: Raw) -> None:
    """Does nothing: for checking that a worker is there."""


def _built_in() -> Iterator[JobType]:
    yield JobType("noop", Options(), _noop, Path(__file__))
    yield laravel_job.JOB_TYPE
    for name in BUILT_IN:
        module = importlib.import_module(f"app.jobs.{name}")
        yield from read_python(Path(str(module.__file__)))


def load_registry(files: Iterable[Path]) -> Registry:
    types = {one.name: dataclasses.replace(one, built_in=True) for one in _built_in()}
    files = list(dict.fromkeys(files))
    for file in files:
        if file.suffix not in (".toml", ".py"):
            raise StartupError(f"APP_JOBS: {file} must end in .toml or .py")
        if not (file.is_file() and os.access(file, os.R_OK)):
            raise StartupError(f"APP_JOBS: {file} is not a file that can be read; check the path")

    def add(new: JobType) -> None:
        old = types.get(new.name)
        if old and old.built_in and not old.internal and old.source != new.source:
            del types[new.name]  # The user's own takes its place.
        old = types.setdefault(new.name, new)
        same_function = old.source and (old.source, old.options) == (new.source, new.options)
        if old is not new and not (same_function and old.file != new.file):
            raise StartupError(
                f'{new.file}: "{new.name}" is already defined in {old.file}; rename one of them'
            )

    for file in files:
        if file.suffix == ".py":
            for job_type in read_python(file):
                add(job_type)
    overridable = set(types)
    for file in files:
        if file.suffix == ".toml":
            for name, table in read_tables(file).items():
                job_type = read_table(name, table, file)
                if name in overridable and job_type.handler is None:
                    overridable.remove(name)
                    types[name] = _override(types[name], job_type, table)
                else:
                    add(job_type)
    return types


def _override(original: JobType, new: JobType, keys: Iterable[str]) -> JobType:
    changes = {key: getattr(new.options, key) for key in keys}
    folder = new.file.parent if "cwd" in changes else original.folder
    options = msgspec.structs.replace(original.options, **changes)
    return dataclasses.replace(original, options=options, folder=folder, built_in=False)
