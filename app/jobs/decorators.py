"""@job, @on_done and @on_failed, and the definitions that they leave for python_jobs.py to read."""

import functools
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class Definition:
    name: str
    function: Callable[..., Any]
    options: dict[str, Any]
    payload_type: Any
    importing: set[str]  # The modules that were being imported when it was defined.
    side: str = "worker"
    decides_on: str | None = None


type _Function = Callable[..., Any]
DEFINED: list[Definition] = []


class JobFunction[**P, R](Protocol):
    """The function itself, with a decorator for each of its decisions."""

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def on_done(self, function: _Function | None = None, /, **options: Any) -> Any: ...

    def on_failed(self, function: _Function | None = None, /, **options: Any) -> Any: ...


def job[**P, R](
    name: str, *, payload: Any = None, side: Literal["worker", "web"] = "worker", **options: Any
) -> Callable[[Callable[P, R]], JobFunction[P, R]]:
    """Makes `function(ctx, payload)` a job type, with the options that jobs.toml has.

    `payload` is a type that msgspec can decode, such as a dataclass. Posts are checked against it.
    """
    if not isinstance(name, str):
        raise TypeError('@job needs a name: write @job("invoice.read")')
    if side not in ("worker", "web"):
        raise TypeError('side must be "worker" or "web"')

    def define(function: Any) -> Any:
        DEFINED.append(Definition(name, function, options, payload, _importing(), side))
        function.on_done = functools.partial(_decision, name, "on_done")
        function.on_failed = functools.partial(_decision, name, "on_failed")
        return function

    return define


def on_done[F: _Function](job_type: str, **options: Any) -> Callable[[F], F]:
    """Has the web run `function(ctx, result)` after each job of any type, built in or not."""
    return _decorator(job_type, "on_done", options)


def on_failed[F: _Function](job_type: str, **options: Any) -> Callable[[F], F]:
    """Has the web run `function(ctx, error)` after each job that has failed for good."""
    return _decorator(job_type, "on_failed", options)


def _decorator[F: _Function](about: str, when: str, options: dict[str, Any]) -> Callable[[F], F]:
    if not isinstance(about, str):
        raise TypeError(f'@{when} needs the name of a job type: write @{when}("doc.index")')
    return functools.partial(_decision, about, when, **options)


def _decision(about: str, when: str, function: Any = None, /, **options: Any) -> Any:
    if function is None:
        return _decorator(about, when, options)
    name = f"{about}:{when}"
    DEFINED.append(Definition(name, function, options, None, _importing(), "web", about))
    return function


def _importing() -> set[str]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return {f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>"}
