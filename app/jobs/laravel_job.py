"""laravel.job: runs one of a Laravel app's jobs inside that app."""

import base64
import itertools
import operator
import os
import re
import time
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from app.jobs import laravel_apps
from app.jobs.context import Context
from app.jobs.failures import EndsAs, JobError
from app.jobs.job_type import JobType, Options
from app.jobs.process import TERM_GRACE_S, Finished
from app.settings import WorkerSettings
from app.wire import LARAVEL_JOB

_CHILD = str(Path(__file__).with_name("laravel_child.php"))
_LEFT_OUT, _RECOGNISABLE = "[payload]", 200
_OUTDATED = 'The"--queue"optiondoesnotexist.'  # Without spaces, since a narrow terminal wraps it.


class LaravelJob(Struct):
    slug: str
    path: str
    queue: str  # As it was posted, whatever the hub's own queue is.
    tries: int
    retry_until: int | None
    fail_on_timeout: bool
    payload: str  # Laravel's own. Only the app reads it.


async def _run(ctx: Context, stored: Raw) -> None:
    job, settings = msgspec.json.decode(stored, type=LaravelJob), ctx.job_type.settings
    assert settings
    if not laravel_apps.is_under(root := settings.queue_worker_allowed_root, job.path):
        raise EndsAs("absent")
    try:
        app = laravel_apps.check_folder(root, job.path, job.slug)
        php = laravel_apps.choose_php(app, dict(settings.queue_worker_php_binaries))
    except laravel_apps.NoSuchApp:
        raise EndsAs("absent") from None
    except (laravel_apps.BadPath, LookupError) as error:
        raise JobError(f"{job.slug}: {error}") from None

    last, until = ctx.attempt >= job.tries, job.retry_until
    expired = until is not None and int(time.time()) > until
    if expired and ctx.retried_by_hand:  # Whoever did that wants it to run.
        last, expired = True, False
    mark = f"towline-{os.urandom(8).hex()}:"
    run: dict[str, object] = {
        "queue": job.queue,
        "last": last,
        "until": until,
        "expired": expired,
        "mark": mark,
    }
    run["timeout_at"] = time.time() + ctx.timeout_s - 0.05
    run["fail_on_timeout"] = last or job.fail_on_timeout
    done = await _start_child(ctx, job, app, php, msgspec.json.encode(run))

    told = re.search(rf"{mark}(\w+)\n", done.stderr)
    state = told[1] if told else None  # None if it never began, or could not be watched.
    if done.code == 0 and state != "failed" and not done.timed_out:
        raise EndsAs("ran" if state == "ran" else "released")
    output = _without_payload(re.sub(rf"\n?{mark}\w+", "", done.output), job.payload).strip()
    if expired:
        raise JobError(f"{job.slug}: its retryUntil had passed, so it was not run", fatal=True)
    if done.timed_out:
        problem = f"timed out after {ctx.timeout_s:g} s, and was killed"
    elif done.code == 0:
        problem = "exit code 0, but the job called fail()"
    elif state is None and _OUTDATED in "".join(output.split()) and ".php line" not in output:
        raise JobError(
            f"{job.slug}: the client in {app} is outdated; run there: "
            "composer require jeffersongoncalves/laravel-queue-consumer:^1.2",
            fatal=True,
        )
    else:
        problem = f"exit code {done.code}"
    fatal = last or state == "failed" or (done.timed_out and job.fail_on_timeout)
    raise JobError(f"{job.slug}: {problem}\n{output}".strip(), fatal=fatal)


async def _start_child(ctx: Context, job: LaravelJob, app: str, php: str, run: bytes) -> Finished:
    from app.jobs.laravel_cache import CACHES  # Not for an idle worker.

    env = laravel_apps.child_environment(app, ctx.job_type.withheld) | ctx.job_type.options.env
    stdin = b"%b\n%b" % (run, job.payload.encode())
    try:
        async with CACHES.flags(app, php, lambda: ctx.scratch) as flags:
            return await ctx.run_exactly(
                [php, *flags, _CHILD], stdin=stdin, env=env, cwd=app, timeout_s=ctx.timeout_s
            )
    except (FileNotFoundError, PermissionError) as error:
        problem = f"{php} could not start ({error.strerror}); check QUEUE_WORKER_PHP_BINARIES"
        raise JobError(f"{job.slug}: {problem}") from None


def _without_payload(output: str, payload: str) -> str:
    for form in (payload, base64.b64encode(payload.encode()).decode()) if len(payload) > 20 else ():
        output = output.replace(form, _LEFT_OUT)
        # Long output has lost its middle, so only the payload's ends may be there.
        output = _without_start(_without_start(output, form)[::-1], form[::-1], _LEFT_OUT[::-1])[
            ::-1
        ]
    return output


def _without_start(output: str, form: str, mark: str = _LEFT_OUT) -> str:
    before, start, after = output.partition(form[:_RECOGNISABLE])
    agreeing = map(operator.eq, start + after, form, strict=False)
    shared = sum(itertools.takewhile(bool, agreeing))
    return before + mark + (start + after)[shared:] if start else output


def _why_not_here(settings: WorkerSettings) -> str | None:
    if (root := settings.queue_worker_allowed_root) is None:
        return "QUEUE_WORKER_ALLOWED_ROOT is not set"
    return None if os.path.isdir(root) else f"QUEUE_WORKER_ALLOWED_ROOT, {root}, does not exist"


JOB_TYPE = JobType(
    LARAVEL_JOB,
    Options(timeout=60, max_attempts=1, backoff=0, rerun=False),
    _run,
    Path(__file__),
    internal=True,
    needs=_why_not_here,
    own_timeout_s=TERM_GRACE_S + 1,
)
