"""Job types written in Python: importing a file, and making a type of each of its definitions."""

import contextvars
import functools
import importlib.util
import inspect
import sys
import traceback
import types
from annotationlib import Format
from collections.abc import Awaitable, Callable, Generator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from app.errors import StartupError
from app.jobs import decorators
from app.jobs.context import Context
from app.jobs.decorators import DEFINED, Definition
from app.jobs.job_type import Handler, JobType, Options, read_options
from app.jobs.values import decode_payload


@functools.cache
def import_definitions(file: Path) -> list[Definition]:
    """The jobs that a file defines, or imports."""
    known = len(DEFINED)
    try:
        module = _import(file)
    except (Exception, SystemExit) as error:
        del DEFINED[known:]
        story = traceback.TracebackException.from_exception(error)
        story.stack[:] = [frame for frame in story.stack if not _is_our_frame(frame.filename)]
        text = "".join(story.format()).rstrip()
        raise StartupError(f"{file} could not be imported:\n{text}") from None
    # A module that was imported before does not run its decorators again.
    in_scope = {module.__name__} | {
        value.__name__ if inspect.ismodule(value) else value.__module__
        for value in vars(module).values()
        if inspect.ismodule(value) or inspect.isfunction(value)
    }
    earlier = [found for found in DEFINED[:known] if found.importing & in_scope]
    return earlier + DEFINED[known:]


def _import(file: Path) -> types.ModuleType:
    """As `import` would, so that tests can patch the module and multiprocessing can find it."""
    for module in list(sys.modules.values()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if path and path.endswith(file.name) and Path(path).resolve() == file.resolve():
            return module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # Last, so that a neighbour cannot shadow a library.
    sys.path_importer_cache.pop(str(file.parent), None)  # Its listing may be older than the file.
    name = file.stem
    found = None if "." in name or name in sys.modules else importlib.util.find_spec(name)
    if found and found.origin and Path(found.origin).resolve() == file.resolve():
        return importlib.import_module(name)
    name = f"towline_jobs_{len(sys.modules)}"  # Its own name is another module's.
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_our_frame(filename: str) -> bool:
    return filename in (__file__, decorators.__file__, importlib.__file__) or filename.startswith(
        "<frozen importlib"
    )


def read_python(file: Path) -> list[JobType]:
    definitions = import_definitions(file)
    if not definitions:
        raise StartupError(f'{file} defines no job; put @job("name") above a function in it')
    return [_job_type(definition, file) for definition in definitions]


def _job_type(definition: Definition, file: Path) -> JobType:
    function, where = definition.function, f'{file}: @job("{definition.name}")'
    try:
        # An annotation may name what is imported only for a type checker.
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind("ctx", "payload")
    except TypeError:
        raise StartupError(f"{where}: the function must take (ctx, payload)") from None
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise StartupError(f"{where}: the function must return its result, not yield it")
    options = read_options(definition.options, Options, where)
    if (kind := definition.payload_type) is not None:
        try:
            msgspec.json.Decoder(kind)
        except (TypeError, NameError) as error:
            raise StartupError(f"{where}: payload must be a type for JSON: {error}") from None
    source = _source(function, file)
    if definition.side == "worker":
        return JobType(
            definition.name, options, _handler(function), file, source, payload_type=kind
        )
    if not _is_async(function):
        raise StartupError(f"{where}: it runs on the web, which it must not block; use async def")
    return JobType(
        definition.name,
        options,
        None,
        file,
        source,
        payload_type=kind,
        internal=definition.decides_on is not None,
        on_web=True,
        web_handler=function,
        decides_on=definition.decides_on,
    )


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction))


def _handler(function: Callable[..., Any]) -> Handler:
    in_worker = _is_async(function)

    def call(ctx: Context, payload: Raw) -> Any:
        job_type = ctx.job_type
        if job_type.fields.has_checks:
            job_type.fields.read(payload)  # The web's checks may be older than ours.
        if in_worker:
            return _in_own_context(function(ctx, decode_payload(payload, job_type.payload_type)))
        return ctx._runner.children.call(ctx)

    return call


@types.coroutine
def _in_own_context(handler: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Keeps a job's context variables from the next. A task for each would be slower."""
    steps, run = handler.__await__(), contextvars.copy_context().run
    step: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            awaited = run(step, value)
        except StopIteration as done:
            return done.value
        try:
            step, value = steps.send, (yield awaited)
        except BaseException as error:
            step, value = steps.throw, error


def _source(function: Callable[..., Any], file: Path) -> str:
    """The whole file that holds the function, since its helpers are part of what it does."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    holder = Path(code.co_filename) if code else file
    return holder.read_text(encoding="utf-8-sig", errors="replace")
