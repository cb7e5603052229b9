"""What a handler is given beside its payload."""

import asyncio
import errno
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from app.jobs.failures import JobError, ProgramFailed
from app.jobs.job_type import JobType
from app.jobs.process import Finished, run_program
from app.protocol import ClaimedJob

if TYPE_CHECKING:
    from app.jobs.runner import Runner

Argument = str | os.PathLike[str]


class _JobFacts:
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


class Context(_JobFacts):
    """For an `async def` handler."""

    __slots__ = ("_callers", "_job_type", "_runner")

    def __init__(self, job: ClaimedJob, job_type: JobType, runner: "Runner") -> None:
        self._job = job
        self._job_type = job_type
        self._runner = runner
        # The tasks that are in `run` now; None once the attempt has ended.
        self._callers: list[asyncio.Task[Any]] | None = []

    async def run(
        self, program: Argument, *arguments: Argument, stdin: str | bytes = b"", check: bool = True
    ) -> Finished:
        """Runs a program, never through a shell. With `check`, a code other than 0 raises."""
        job_type, callers, caller = self._job_type, self._callers, asyncio.current_task()
        if callers is None or caller is None:
            raise RuntimeError("this job has ended, so it can start no more programs")
        path = job_type.find_program(os.fspath(program))
        if path is None:
            raise FileNotFoundError(f"{program} is not installed; list it in the job's `requires`")
        argv = [*job_type.launcher, path, *(os.fspath(part) for part in arguments)]
        if "\0" in "".join(argv):
            raise JobError("a program's argument cannot hold NUL; pass it on stdin", fatal=True)
        callers.append(caller)
        try:
            done = await run_program(
                argv,
                stdin=stdin.encode() if isinstance(stdin, str) else stdin,
                env={**job_type.environment, "TOWLINE_JOB_ID": str(self.job_id)},
                cwd=job_type.cwd,
                max_stdout_bytes=self._runner.limits.payload_bytes,
                watchdog=self._runner.watchdog,
            )
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOEXEC, errno.EACCES):
                raise
            raise JobError(
                f"{os.path.basename(path)} could not start ({os.strerror(error.errno)}); if it "
                "is a script, it needs a #! line that names an installed program, and Unix line "
                "endings"
            ) from None
        finally:
            callers.remove(caller)
        if check and done.code != 0:
            fatal = done.code in job_type.options.fatal_exit_codes
            raise ProgramFailed(done.code, done.output, fatal)
        return done


class BlockingContext(_JobFacts):
    """For a plain `def` handler: the same as Context, without `await`."""

    __slots__ = ("_ask_worker",)

    def __init__(self, job: ClaimedJob, ask_worker: Callable[..., Finished]) -> None:
        self._job = job
        self._ask_worker = ask_worker

    def run(
        self, program: Argument, *arguments: Argument, stdin: str | bytes = b"", check: bool = True
    ) -> Finished:
        argv = [os.fspath(part) for part in (program, *arguments)]
        return self._ask_worker(*argv, stdin=stdin, check=check)
