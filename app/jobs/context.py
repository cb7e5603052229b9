"""What a handler is given beside its payload."""

import asyncio
import errno
import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from msgspec.structs import astuple

from app.jobs import sandbox
from app.jobs.failures import JobError, ProgramFailed, Snooze
from app.jobs.job_type import JobType
from app.jobs.live_output import Transcript
from app.jobs.process import Finished, run_program
from app.jobs.scratch import Scratch
from app.jobs.watchdog_program import boot_clock
from app.limits import MAX_PROGRESS_CHARACTERS, excerpt
from app.protocol import ClaimedJob
from app.wire import TEN_YEARS_S, Progress

if TYPE_CHECKING:
    from app.jobs.runner import Runner

Argument = str | os.PathLike[str]
_ENDED = "this job has ended, so it can start no more programs"


class Started(NamedTuple):
    """What came of telling the web that an attempt begins."""

    kill_at: float | None  # For the watchdog, on its own clock.
    retried: bool


_UNANNOUNCED = Started(None, retried=False)


def _progress(fraction: float | None, message: str | None) -> Progress:
    """An estimate may overshoot, and that is no reason to fail a job."""
    if isinstance(fraction, str) or not isinstance(message, str | None):
        raise TypeError('write ctx.progress(0.5, "a message"), or ctx.progress(message="...")')
    known = None if fraction is None or math.isnan(fraction) else min(max(float(fraction), 0), 1)
    return Progress(known, message and excerpt(message, MAX_PROGRESS_CHARACTERS))


class JobFacts:
    __slots__ = ("_job",)
    _job: ClaimedJob

    @property
    def job_id(self) -> int:
        """The same on every attempt, so it can make a side effect safe to repeat."""
        return self._job.job_id

    @property
    def type(self) -> str:
        return self._job.type

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._job.attempt

    @property
    def queue(self) -> str:
        return self._job.queue

    @property
    def group(self) -> str | None:
        return self._job.group

    @property
    def input_names(self) -> dict[str, str]:
        """For each input, the name that its file was uploaded with. Treat that as untrusted."""
        inputs = self._job.files.inputs if self._job.files else {}
        return {role: given.name for role, given in inputs.items()}

    def snooze(self, seconds: float) -> NoReturn:
        """Ends the attempt unspent, and has the job run again after that long."""
        if not (isinstance(seconds, int | float) and 0 <= seconds <= TEN_YEARS_S):
            raise JobError("ctx.snooze takes a number of seconds, from 0 to ten years", fatal=True)
        raise Snooze(float(seconds))


class Context(JobFacts):
    """For an `async def` handler."""

    __slots__ = ("_callers", "_job_type", "_runner")

    def __init__(self, job: ClaimedJob, job_type: JobType, runner: Runner) -> None:
        self._job = job
        self._job_type = job_type
        self._runner = runner
        # The tasks that are in `run` now; None once the attempt has ended.
        self._callers: list[asyncio.Task[Any]] | None = []

    @property
    def scratch(self) -> Path:
        """A private folder, which is removed when the attempt ends."""
        return self._scratch().path

    @property
    def cores(self) -> int:
        """This job's share of the worker's cores, just now."""
        return self._runner.cores_each()

    @property
    def max_result_bytes(self) -> int:
        return self._runner.limits.payload_bytes

    async def input(self, role: str) -> Path:
        if path := self._scratch().inputs.get(role):
            return path
        raise JobError(f"files.{role} is missing; this job type needs it", fatal=True)

    def output(self, role: str, filename: str | None = None) -> Path:
        """Where to write an output. `filename` is what a download will call it."""
        scratch = self._scratch()
        if filename is None and role in scratch.outputs:
            return scratch.outputs[role].path
        return scratch.add_output(role, filename or self._job_type.options.outputs.get(role, role))

    def progress(self, fraction: float | None = None, message: str | None = None) -> None:
        """Shows on the job how far it has come, from 0 to 1. It is cheap to call often."""
        if self._callers is not None:
            self._runner.progress.say(
                (self._job.job_id, self._job.token), _progress(fraction, message)
            )

    @property
    def _start(self) -> Started:
        return self._runner.starts.get((self._job.job_id, self._job.token), _UNANNOUNCED)

    def _scratch(self) -> Scratch:
        if self._callers is None:
            raise RuntimeError("this job has ended, and its scratch folder is gone")
        return self._runner.scratch_for(self._job)

    async def run(
        self,
        program: Argument,
        *arguments: Argument,
        stdin: str | bytes = b"",
        check: bool = True,
        env: Mapping[str, str] | None = None,
        on_line: Callable[[str], object] | None = None,
    ) -> Finished:
        """Runs a program, never through a shell. With `check`, a code other than 0 raises.

        `on_line` is given each line of its stdout as it comes.
        """
        if self._callers is None:
            raise RuntimeError(_ENDED)
        job_type = self._job_type
        path = job_type.find_program(os.fspath(program))
        if path is None:
            raise FileNotFoundError(f"{program} is not installed; list it in the job's `requires`")
        argv = [path, *(os.fspath(part) for part in arguments)]
        if "\0" in "".join(argv):
            raise JobError("a program's argument cannot hold NUL; pass it on stdin", fatal=True)
        cwd, variables = job_type.cwd, {**job_type.environment}
        if job_type.options.sandbox:
            argv = sandbox.confined(argv, self.scratch)
            cwd = variables["HOME"] = variables["TMPDIR"] = str(self.scratch)
        elif self._job.files and "TMPDIR" not in job_type.options.env:
            variables["TMPDIR"] = str(self.scratch)  # Copies of its inputs go when they do.
        live = None
        if job_type.options.report_output:
            live = self._runner.output.of((self._job.job_id, self._job.token))
        try:
            done = await self.run_exactly(
                argv,
                stdin=stdin.encode() if isinstance(stdin, str) else stdin,
                env={**variables, **env} if env else variables,
                cwd=cwd,
                on_line=on_line,
                live=live,
            )
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOEXEC, errno.EACCES):
                raise
            raise JobError(
                f"{os.path.basename(path)} could not start ({os.strerror(error.errno)}); if it "
                "is a script, it needs a #! line that names an installed program, and Unix line "
                "endings"
            ) from None
        if done.code == -signal.SIGKILL and boot_clock() > (self._start.kill_at or math.inf):
            raise JobError(f"Timeout: still running after {self._job.timeout:g} s")
        if check and done.code != 0:
            fatal = done.code in job_type.options.fatal_exit_codes
            raise ProgramFailed(done.code, done.output, fatal)
        return done

    # The rest is for Towline's own job types.

    @property
    def job_type(self) -> JobType:
        return self._job_type

    @property
    def timeout_s(self) -> float:
        return self._job.timeout

    @property
    def retried_by_hand(self) -> bool:
        """Known only to a type with rerun = false."""
        return self._start.retried

    async def run_exactly(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes,
        env: Mapping[str, str],
        cwd: str,
        timeout_s: float | None = None,
        on_line: Callable[[str], object] | None = None,
        live: Transcript | None = None,
    ) -> Finished:
        """What `run` comes down to: it ties a program to this attempt, and judges nothing."""
        callers, caller = self._callers, asyncio.current_task()
        if callers is None or caller is None:
            raise RuntimeError(_ENDED)
        callers.append(caller)
        try:
            return await run_program(
                [*self._job_type.launcher, *argv],
                stdin=stdin,
                env={"TOWLINE_JOB_ID": str(self.job_id), **env},
                cwd=cwd,
                max_stdout_bytes=self._runner.limits.payload_bytes,
                watchdog=self._runner.watchdog,
                kill_at=self._start.kill_at,
                timeout_s=timeout_s,
                on_line=on_line,
                live=live,
            )
        finally:
            callers.remove(caller)


class BlockingContext(JobFacts):
    """For a plain `def` handler: the same as Context, without `await`."""

    __slots__ = ("_ask_worker",)

    def __init__(self, job: ClaimedJob, ask_worker: Callable[..., Any]) -> None:
        self._job = job
        self._ask_worker = ask_worker  # Takes the name of one of Context's members, and arguments.

    @property
    def scratch(self) -> Path:
        return Path(self._ask_worker("scratch"))

    @property
    def cores(self) -> int:
        return int(self._ask_worker("cores"))

    @property
    def max_result_bytes(self) -> int:
        return int(self._ask_worker("max_result_bytes"))

    def input(self, role: str) -> Path:
        return Path(self._ask_worker("input", role))

    def output(self, role: str, filename: str | None = None) -> Path:
        return Path(self._ask_worker("output", role, filename))

    def progress(self, fraction: float | None = None, message: str | None = None) -> None:
        self._ask_worker("progress", *astuple(_progress(fraction, message)))

    def run(
        self,
        program: Argument,
        *arguments: Argument,
        stdin: str | bytes = b"",
        check: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> Finished:
        argv = [os.fspath(part) for part in (program, *arguments)]
        done: Finished = self._ask_worker("run", *argv, stdin=stdin, check=check, env=env)
        return done
