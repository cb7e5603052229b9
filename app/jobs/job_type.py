"""A job type: its name, its options and how to run it."""

import hashlib
import importlib.util
import os
import random
import re
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from app.errors import StartupError
from app.jobs import sandbox
from app.jobs.payload_fields import PayloadFields
from app.settings import PRIVATE_NAMES, WorkerSettings
from app.validation import explain
from app.wire import Delay, FileName, FileRole, MaxAttempts, Name, Timeout

if TYPE_CHECKING:
    from app.jobs.context import Context

Handler = Callable[["Context", Raw], Awaitable[Any]]
MAX_DOUBLED_BACKOFF_S = 3600
_INHERITED = re.compile(r"PATH|HOME|USER|LOGNAME|LANG|LANGUAGE|LC_\w+|TZ|TMPDIR")

Text = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]
Flag = Annotated[bool, Meta(description="true or false, without quotes")]
Variable = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")]
Count = Annotated[int, Meta(ge=1, le=10**9, description="a whole number, 1 or more")]
Backoff = Annotated[
    Delay | Annotated[list[Delay], Meta(min_length=1)],
    Meta(description="the first wait in seconds, or a list of waits such as [10, 60]"),
]
_RATE = (
    r"\A([1-9][0-9]{0,8}) ?/ ?([1-9][0-9]{0,3})? ?"
    r"(s|sec|seconds?|m|min|minutes?|h|hours?|d|days?)\Z"
)
Rate = Annotated[
    str, Meta(pattern=_RATE, description='jobs in a time, such as "10/s", "100/min" or "5/2h"')
]


def jobs_and_window(rate: str) -> tuple[int, float]:
    ((jobs, units, unit),) = re.findall(_RATE, rate)
    return int(jobs), int(units or 1) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[unit[0]]


class Options(Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """What jobs.toml and @job can both set."""

    timeout: Timeout = 600
    max_attempts: MaxAttempts = 3
    backoff: Backoff = 5
    params: Annotated[
        dict[str, str],
        Meta(description="a table of patterns such as { size = '\\d+' }; quote a name with dots"),
    ] = {}
    requires: Annotated[list[Text], Meta(description='a list of programs such as ["ffmpeg"]')] = []
    imports: Annotated[
        list[Variable], Meta(description='a list of Python modules such as ["numpy"]')
    ] = []
    inputs: Annotated[list[FileRole], Meta(description='a list of names such as ["source"]')] = []
    outputs: Annotated[
        dict[FileRole, FileName],
        Meta(description='a table of file names such as { thumb = "thumb.jpg" }'),
    ] = {}
    concurrency: Count | None = None
    limit: Count | None = None
    rate: Rate | None = None
    rerun: Flag = True
    sandbox: Flag = False
    report_output: Flag = False
    cwd: Annotated[Text, Meta(description="a folder, in quotes")] = "."
    env: Annotated[
        dict[Variable, Text], Meta(description='a table of texts such as { THREADS = "1" }')
    ] = {}
    pass_env: Annotated[
        list[Variable], Meta(description='a list of variable names such as ["OPENAI_API_KEY"]')
    ] = []
    nice: Annotated[int, Meta(ge=0, le=19, description="a whole number from 0 to 19")] = 0
    memory: (
        Annotated[str, Meta(pattern=r"\A[1-9]\d{0,6}[MG]\Z", description='a size: "512M" or "2G"')]
        | None
    ) = None
    fatal_exit_codes: Annotated[
        list[Annotated[int, Meta(ge=1, le=255)]],
        Meta(description="a list of exit codes from 1 to 255"),
    ] = []

    def __post_init__(self) -> None:
        if ours := PRIVATE_NAMES.intersection(self.pass_env):
            raise ValueError(f"pass_env may not name Towline's own {min(ours)}; remove it")
        for key, pattern in self.params.items():
            if "\b" in pattern:  # What "\b" becomes in double quotes.
                raise ValueError(f"params.{key} has a backspace; use single quotes, or r'...'")
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"params.{key} must be a regular expression: {error}") from None


def read_options[S: Struct](given: object, kind: type[S], where: str) -> S:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{where}: {explain(error, kind, whole='its options')}") from None


@dataclass(frozen=True)
class JobType:
    name: str
    options: Options
    handler: Handler | None  # None for a type that workers in other languages run.
    file: Path
    source: str = ""  # The Python behind the handler, if there is any.
    placeholders: Sequence[str] = ()
    folder: Path | None = None  # Where a relative `cwd` starts, if not beside `file`.
    payload_type: Any = None  # What the payload is checked against, and decoded as.
    settings: WorkerSettings | None = None  # Set by the worker that offers it.
    needs: Callable[[WorkerSettings], str | None] = lambda _: None  # Says what is lacking.
    own_timeout_s: float = 0  # Its handler keeps the timeout itself, and gets this long to do so.
    internal: bool = False  # Only Towline makes its jobs.
    built_in: bool = False
    on_web: bool = False
    web_handler: Callable[[Any, Any], Awaitable[Any]] | None = None
    decides_on: str | None = None  # For a decision: the type whose jobs it follows.
    withheld: frozenset[str] = frozenset()  # Variables that hold the web's secrets.
    _programs: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        try:
            msgspec.convert(self.name, Name)
        except msgspec.ValidationError as error:
            problem = explain(error, Name, whole=f"the job name {self.name!r}")
            raise StartupError(f"{self.file}: {problem}") from None

    @cached_property
    def fields(self) -> PayloadFields:
        return PayloadFields(self.placeholders, self.options.params, self.payload_type)

    @cached_property
    def fingerprint(self) -> str:
        """Equal on two machines only if they define this type alike."""
        definition = msgspec.json.encode([self.source, self.options], order="sorted")
        return hashlib.sha256(definition).hexdigest()[:16]

    @cached_property
    def cwd(self) -> str:
        return str((self.folder or self.file.parent) / os.path.expanduser(self.options.cwd))

    @cached_property
    def environment(self) -> Mapping[str, str]:
        ours = {}
        if settings := self.settings:  # They have defaults, so the environment may lack them.
            ours = {
                "WHISPER_MODEL": settings.whisper_model,
                "WORKER_CORES": str(settings.worker_cores),
            }
        inherited = {
            name: value
            for name, value in {**os.environ, **ours}.items()
            if _INHERITED.fullmatch(name) or name in self.options.pass_env
        }
        return inherited | self.options.env

    @cached_property
    def launcher(self) -> tuple[str, ...]:
        """What goes before a child's argv to limit it. A preexec_fn would force a slow fork."""
        argv: tuple[str, ...] = ()
        if size := self.options.memory:
            kib = int(size[:-1]) * {"M": 2**10, "G": 2**20}[size[-1]]
            argv += ("/bin/sh", "-c", f'ulimit -d {kib} && exec "$@"', "sh")
        if self.options.nice:
            argv += (shutil.which("nice") or "/usr/bin/nice", "-n", str(self.options.nice))
        return argv

    def find_program(self, name: str) -> str | None:
        """Looks where the child would: on its own PATH, or from its own folder."""
        if name not in self._programs:
            wanted = os.path.join(self.cwd, os.path.expanduser(name)) if "/" in name else name
            if path := shutil.which(wanted, path=self.environment.get("PATH")):
                self._programs[name] = os.path.abspath(path)
        return self._programs.get(name)

    def why_not_here(self) -> str | None:
        """What keeps this machine from running the type, if anything does."""
        if self.on_web:
            return "it runs on the web"
        if self.handler is None:
            return "it has no `run`, so it is for workers in other languages"
        if self.settings and (lacking := self.needs(self.settings)):
            return lacking
        if not os.path.isdir(self.cwd):
            return f"its folder {self.cwd} does not exist"
        for program in self.options.requires:
            if not self.find_program(program):
                where = f"an executable file in {self.cwd}" if "/" in program else "on PATH"
                return f"{program} is not {where}"
        for module in self.options.imports:
            if not importlib.util.find_spec(module):
                return f"the Python module {module} is not installed"
        return sandbox.why_unavailable() if self.options.sandbox else None


def least_retry_delay_s(backoff: float | list[float], attempt: int) -> float:
    if isinstance(backoff, list):
        return backoff[min(attempt, len(backoff)) - 1]
    return min(backoff * 2.0 ** min(attempt - 1, 40), max(backoff, MAX_DOUBLED_BACKOFF_S))


def retry_delay_s(options: Options, attempt: int) -> float:
    """The wait after a failed attempt. Jitter only adds, so a stated wait is always kept."""
    return least_retry_delay_s(options.backoff, attempt) * random.uniform(1, 1.25)
