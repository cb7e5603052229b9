"""What producers send and receive. The web and the Python client share these types."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

DEFAULT_QUEUE = "default"
DEFAULT_PRIORITY = 5
MAX_PRIORITY = 255
MAX_WAIT_S = 25  # Below the idle timeouts of common proxies.
_TEN_YEARS_S = 10 * 365 * 86400

# Each description completes the sentence "<field> must be ..." in an error.
Name = Annotated[
    str,
    Meta(
        min_length=1,
        max_length=200,
        pattern=r"\A[^\x00-\x1f]*\Z",
        description="a text of 1 to 200 characters, without control characters",
    ),
]
Priority = Annotated[
    int, Meta(ge=0, le=MAX_PRIORITY, description="a whole number from 0 (first) to 255")
]
Delay = Annotated[
    float, Meta(ge=0, le=_TEN_YEARS_S, description="a number of seconds, from 0 to ten years")
]
Timeout = Annotated[
    float, Meta(gt=0, le=_TEN_YEARS_S, description="a number of seconds, above 0, up to ten years")
]
MaxAttempts = Annotated[int, Meta(ge=1, le=10_000, description="a whole number from 1 to 10000")]
Moment = Annotated[
    datetime, Meta(tz=True, description='a time with its zone, such as "2030-01-31T09:00:00+07:00"')
]
Status = Literal["queued", "running", "done", "failed", "cancelled"]
Outcome = Literal["done", "failed", "cancelled", "lost", "interrupted"]
ENDED = frozenset({"done", "failed", "cancelled"})


class NewJob(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A job to enqueue. None leaves a field to its default, or to the job type's."""

    type: Name
    payload: Any = {}
    queue: Name | None = None
    group: Name | None = None
    priority: Priority | None = None
    delay: Delay | None = None
    run_at: Moment | None = None
    max_attempts: MaxAttempts | None = None
    timeout: Timeout | None = None
    key: Name | None = None
    meta: Any = None


class Accepted(Struct, omit_defaults=True):
    id: int
    duplicate: bool = False
    status: Status | None = None


class AcceptedBatch(Struct):
    ids: list[int]


class PastAttempt(Struct):
    attempt: int
    outcome: Outcome
    worker: str
    started_at: datetime
    finished_at: datetime
    error: str | None


class JobSummary(Struct):
    """A job as lists show it: without the parts that may be megabytes long."""

    id: int
    type: str
    queue: str
    group: str | None
    priority: int
    key: str | None
    status: Status
    attempts: int
    max_attempts: int
    timeout: float
    created_at: datetime
    run_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    worker: str | None
    error: str | None
    waiting_for: str | None


class Job(JobSummary):
    meta: Any
    payload: Any
    result: Any
    history: list[PastAttempt]


class JobPage(Struct):
    jobs: list[JobSummary]
    cursor: str | None


class Pause(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Names exactly one type, queue or group."""

    type: Name | None = None
    queue: Name | None = None
    group: Name | None = None


class WorkerInfo(Struct):
    name: str
    online: bool
    seen_at: datetime
    types: list[str]
    queues: list[str] | None
    concurrency: int | None
    running: int
    drift: list[str]  # Types that this worker defines differently from the web.


class Stats(Struct):
    jobs: dict[Status, int]
    paused: list[Pause]
    workers: list[WorkerInfo]


class Problem(Struct):
    code: str
    message: str


class ErrorBody(Struct):
    error: Problem
