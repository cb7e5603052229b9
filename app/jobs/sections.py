"""The parts of jobs.toml that are the web's: destinations, hooks, schedules and alerts."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from app.jobs.job_type import Backoff, Count, Flag, Options, Rate, least_retry_delay_s
from app.wire import MOST_ATTEMPTS, Delay, Name, NewStep, Priority, Timeout

_Header = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9!#$%&'*+.^_`|~-]+\Z")]
_SecretName = Annotated[
    str,
    Meta(
        pattern=r"\A[A-Z_][A-Z0-9_]*\Z",
        description='the name of a variable, in capitals, such as "CRM_SECRET"; not its value',
    ),
]
_Threshold = Annotated[
    Annotated[float, Meta(gt=0, le=1e9)] | Literal[False],
    Meta(description="a number above 0, or false to turn it off"),
]


class Destination(Struct, forbid_unknown_fields=True, frozen=True):
    url: Annotated[str | None, Meta(description="an https:// address, in quotes")] = None
    url_env: _SecretName | None = None
    secret_env: _SecretName | None = None
    headers: Annotated[
        dict[_Header, str], Meta(description='a table such as { X-Source = "towline" }')
    ] = {}
    headers_env: Annotated[
        dict[_Header, _SecretName],
        Meta(description='a table of variable names, such as { Authorization = "CRM_AUTH" }'),
    ] = {}
    timeout: Timeout = 30
    backoff: Backoff = 5
    retry_for: Delay = 3 * 86400
    concurrency: Count = 16
    limit: Count | None = None
    rate: Rate | None = None
    rerun: Flag = True
    report_output: Flag = False

    def __post_init__(self) -> None:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("give it a url, or a url_env that names a variable; one of them")
        self.options()

    def options(self) -> Options:
        """Those of its deliveries, which get enough attempts to last for `retry_for`."""
        attempts, waited_s = 1, 0.0
        while waited_s < self.retry_for:
            if attempts == MOST_ATTEMPTS:
                raise ValueError(
                    f"with this backoff, retry_for would take over {MOST_ATTEMPTS:,} tries; "
                    "give it longer waits, or a shorter retry_for"
                )
            waited_s += least_retry_delay_s(self.backoff, attempts)
            attempts += 1
        return Options(
            self.timeout,
            attempts,
            self.backoff,
            limit=self.limit,
            rate=self.rate,
            rerun=self.rerun,
        )


class MakesJobs(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    queue: Name | None = None
    group: Name | None = None
    priority: Priority | None = None
    notify: Name | None = None
    then: list[NewStep] | None = None


class Hook(MakesJobs, frozen=True):
    verify: Annotated[
        Literal["line", "github", "standard-webhooks", "token"],
        Meta(description='"line", "github", "standard-webhooks" or "token"'),
    ]
    secret_env: _SecretName
    job: Name | None = None
    forward: Name | None = None
    header: _Header | None = None  # Where a token comes, if not as a bearer token.

    def __post_init__(self) -> None:
        if (self.job is None) == (self.forward is None):
            raise ValueError("give it a job to queue, or a destination to forward to; one of them")
        if self.header and self.verify != "token":
            raise ValueError('header is only for verify = "token"; remove it')
        for field in MakesJobs.__struct_fields__:
            if self.forward and getattr(self, field) is not None:
                raise ValueError(f"{field} is only for a hook with a job; remove it")


class Schedule(MakesJobs, frozen=True):
    cron: Annotated[str, Meta(description='a cron line such as "30 1 * * *"')]
    job: Name
    timezone: Annotated[str, Meta(description='a zone such as "Asia/Bangkok"')] = "UTC"
    payload: Any = {}
    overlap: Flag = False


class Alerts(Struct, forbid_unknown_fields=True, frozen=True):
    to: Name
    worker_offline: _Threshold = 600
    oldest_job: _Threshold = 3600
    failures: _Threshold = 10
    failures_window: Timeout = 600
    text_only: Flag = False

    @property
    def shortest_s(self) -> float:
        times = self.worker_offline, self.oldest_job, self.failures_window
        return min(time or math.inf for time in times)
