"""What producers send and receive. The web and the Python client share these types."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct

DEFAULT_QUEUE = "default"
DEFAULT_PRIORITY = 5
MAX_PRIORITY = 255
MAX_WAIT_S = 25  # Below the idle timeouts of common proxies.
LARAVEL_JOB = "laravel.job"
SHA256_HEADER = "X-Checksum-Sha256"
IDEMPOTENCY_HEADER = "Idempotency-Key"
RECEIPTS_KEPT_S = 3600  # For so long, a post with that header can be sent again.
MAX_FILES = 1000  # Inputs of one job; and outputs.
FILE_ROLE = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}"
MAX_STEPS = 100
MOST_ATTEMPTS = 10_000
DECISION_ENDINGS = (":on_done", ":on_failed")
DELIVERY_PREFIX = "send:"
TEN_YEARS_S = 10 * 365 * 86400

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
    float, Meta(ge=0, le=TEN_YEARS_S, description="a number of seconds, from 0 to ten years")
]
Timeout = Annotated[
    float, Meta(gt=0, le=TEN_YEARS_S, description="a number of seconds, above 0, up to ten years")
]
MaxAttempts = Annotated[
    int, Meta(ge=1, le=MOST_ATTEMPTS, description=f"a whole number from 1 to {MOST_ATTEMPTS}")
]
Moment = Annotated[
    datetime, Meta(tz=True, description='a time with its zone, such as "2030-01-31T09:00:00+07:00"')
]
FileRole = Annotated[str, Meta(pattern=rf"\A{FILE_ROLE}\Z")]  # What a job calls a file: "source".
FileName = Annotated[
    str,
    Meta(
        min_length=1,
        max_length=1000,
        pattern=r"\A[^\x00]*\Z",
        description="a text of 1 to 1000 characters, without NUL",
    ),
]
Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z", description="64 lower-case hex digits")]
Status = Literal["queued", "running", "done", "failed", "cancelled"]
Outcome = Literal["done", "failed", "cancelled", "lost", "interrupted", "released", "snoozed"]
ENDED = frozenset({"done", "failed", "cancelled"})


def is_decision(job_type: str) -> bool:
    return job_type.endswith(DECISION_ENDINGS)


def delivery_type(destination: str) -> str:
    return DELIVERY_PREFIX + destination


class StoreKey(Struct, forbid_unknown_fields=True):
    """A file that the producer's own app keeps in the store."""

    key: str


_ROLES = f"up to {MAX_FILES} names of letters, digits, _ and -"
Files = Annotated[
    dict[FileRole, str | StoreKey],
    Meta(
        max_length=MAX_FILES,
        description=f'{_ROLES}, each with an id or a key: {{"source": {{"key": "docs/7.pdf"}}}}',
    ),
]
SaveTo = Annotated[
    dict[FileRole, str],
    Meta(max_length=MAX_FILES, description=f'{_ROLES}, each with a key: {{"pdf": "docs/7.pdf"}}'),
]


class NewStep(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A later job of a chain. In `files`, a text that is no id names a file of the step before."""

    type: Name
    payload: Any = {}
    files: Files | None = None
    save_to: SaveTo | None = None
    queue: Name | None = None
    max_attempts: MaxAttempts | None = None
    timeout: Timeout | None = None


STEPS = Meta(
    max_length=MAX_STEPS,
    description=f'a list of up to {MAX_STEPS} steps, such as [{{"type": "doc.index"}}]',
)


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
    files: Files | None = None
    save_to: SaveTo | None = None
    name: Name | None = None
    notify: Name | None = None
    then: Annotated[list[NewStep], STEPS] | None = None


class JobOptions(TypedDict, total=False):
    queue: str | None
    group: str | None
    priority: int | None
    delay: float | None
    run_at: datetime | None
    max_attempts: int | None
    timeout: float | None
    key: str | None
    name: str | None
    meta: Any
    files: dict[str, str | StoreKey] | None
    save_to: dict[str, str] | None
    notify: str | None
    then: list[NewStep] | None


class File(Struct, omit_defaults=True):
    id: str
    name: str
    size: int
    sha256: str
    key: str | None = None  # For an output that was saved to a key.


class Input(Struct, omit_defaults=True):
    """An upload, with its id; or a key, whose content is its owner's to change."""

    name: str
    id: str | None = None
    size: int | None = None
    sha256: str | None = None
    key: str | None = None


class JobFiles(Struct):
    inputs: dict[str, Input] = {}
    save_to: dict[str, str] = {}


class NewUpload(Struct, forbid_unknown_fields=True):
    name: FileName
    size: Annotated[int, Meta(ge=0, description="a number of bytes")]


class Upload(Struct):
    part_bytes: int
    stored_parts: list[int]  # Parts count from 1.
    direct: bool  # Parts go straight to the store, each to a URL that the web signs.
    file: File | None  # Once it is finished.


class Checksum(Struct, forbid_unknown_fields=True):
    sha256: Sha256


class SignedRequest(Struct):
    url: str
    headers: dict[str, str]


class Progress(Struct, forbid_unknown_fields=True):
    fraction: Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")] | None = None
    message: Annotated[str | None, Meta(description="a text")] = None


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
    name: str | None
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
    progress: Progress | None

    @property
    def rest_of_error(self) -> str | None:
        """Where to look, when a program's exit code is all that has left its worker."""
        if not re.fullmatch(r"ProgramFailed: -?\d+", self.error or ""):
            return None
        return "What it printed is in the worker's log; report_output = true would show it here."


class Chain(Struct):
    id: int  # Of its first job.
    step: int  # This job's, from 1.
    steps: int
    latest: int  # The id of the job that it has come to.


class Child(Struct):
    """A job that another has led to: a decision, a delivery, a next step, or a handler's own."""

    id: int
    type: str
    status: Status


class Job(JobSummary):
    meta: Any
    payload: Any
    result: Any
    history: list[PastAttempt]
    files: dict[str, File]  # Its outputs, once it is done.
    inputs: dict[str, Input]
    save_to: dict[str, str]
    notify: str | None = None
    parent: int | None = None
    chain: Chain | None = None
    children: list[Child] = []


class JobPage(Struct):
    jobs: list[JobSummary]
    cursor: str | None


class OutputPiece(Struct):
    attempt: int
    at: datetime  # When the web got it.
    text: str


class JobOutput(Struct):
    """What a job's programs have printed, on stdout and stderr together."""

    pieces: list[OutputPiece]
    cursor: int  # Pass it as `after` to get what follows.
    truncated: bool  # Something before these pieces is no longer kept.
    ended: bool  # The job has ended, and no more is expected.
    enabled: bool = True  # Its type has report_output.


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
    not_claiming: str | None  # Why it takes no jobs, such as a full disk.


class Alert(Struct):
    name: str
    since: datetime
    text: str


class ScheduleInfo(Struct):
    name: str
    cron: str
    timezone: str
    job: str
    next_at: datetime
    last_at: datetime | None
    last_job_id: int | None
    last_status: Status | None
    skipped_at: datetime | None  # The last tick that found the job before it unfinished.


class Stats(Struct):
    jobs: dict[Status, int]
    paused: list[Pause]
    workers: list[WorkerInfo]
    alerts: list[Alert] = []
    down_since: datetime | None = None  # For maintenance.


class Environment(Struct):
    """One Laravel app's jobs."""

    slug: str
    held: bool
    due: int
    delayed: int
    running: int
    failed: int  # Since its last resume.


class Problem(Struct):
    code: str
    message: str


class ErrorBody(Struct):
    error: Problem
