"""The batch protocol between our worker and the web. It carries durations, never clock times."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from app.limits import MIB, Limits
from app.wire import Delay, JobFiles, Name, Progress

VERSION = 3
OLDEST_VERSION = 2
EXCLUSIVE_MARGIN_S = 60  # By this much the lease of a job with rerun = false outlasts its timeout.
MAX_CLAIM_JOBS = 1500
MAX_REPORTS = 5000
MAX_PRINTED_CHARACTERS = 64 * 1024  # In one request: under nginx's 1 MiB, however it is escaped.
MAX_HEARTBEAT_BYTES = 8 * MIB
LARGE_BODY_BYTES = 9_000_000  # What a proxy must let through: a part of a file, and some room.
NULL = Raw(b"null")

Int64 = Annotated[int, Meta(ge=0, le=2**63 - 1, description="a whole number from 0 to 2^63 - 1")]
Wait = Annotated[float, Meta(ge=0, description="a number of seconds, 0 or more")]
Cost = Annotated[float, Meta(ge=1e-6, le=2e6, description="a number from 0.000001 to 2000000")]
AttemptId = tuple[Int64, Int64]  # The job's id, and the token of the claim that took it.


def attempt_path(job_id: int, token: int) -> str:
    """An attempt's id in a URL."""
    return f"{job_id}-{token:016x}"


# How a hub job's child ended: the web decides what follows. "released" is also for "cannot tell".
ChildEnd = Literal["ran", "released", "absent"]
Reported = Literal["done", "failed", "returned", "interrupted", "snoozed", ChildEnd]


class ClaimRequest(Struct):
    """Asks for jobs until their types' costs add up to the budget. A cost of 1 is a whole slot."""

    protocol: int
    worker: Name
    instance: Int64  # Random for each start, so that workers with one name don't collide.
    number: Int64  # Counts this instance's claims.
    costs: dict[Name, Cost]
    queues: list[Name] | None
    budget: Annotated[float, Meta(gt=0, le=1e6)]
    wait: Wait


class Dismissal(Struct):
    """Asks for the worker's parked claim to be answered now, so that it can offer more types."""

    protocol: int
    instance: Int64


class ClaimedJob(Struct, array_like=True, gc=False):
    job_id: int
    token: int
    type: str
    attempt: int
    timeout: float
    queue: str
    group: str | None
    payload: Raw
    files: JobFiles | None = None
    alone: bool = False  # It may be what has been killing workers, so nothing runs beside it.
    once: bool = False  # Its type has rerun = false.


class Start(Struct):
    """Sent before a job that is `alone` or `once` begins, since a loss then means more."""

    protocol: int
    attempt: AttemptId
    alone: bool
    once: bool


class StartAnswer(Struct):
    held: bool
    paused: bool = False  # Its environment is held for a deploy, so it must go back.
    retried: bool = False  # By hand.


class AppList(Struct):
    """The Laravel apps that a worker's machine has."""

    protocol: int
    instance: Int64
    host: Name
    worker: Name
    paths: list[Annotated[str, Meta(max_length=4096, pattern=r"\A/[^\x00]*\Z")]]


class Report(Struct, array_like=True, gc=False, omit_defaults=True):
    """How an attempt ended. "returned" never started; "interrupted" did; neither is spent.

    An interruption has an error only if the worker's disk was full.
    """

    job_id: Int64
    token: Int64
    outcome: Reported
    result: Raw = NULL
    error: str | None = None
    fatal: bool = False  # Another attempt would fail too.
    publish: bool = False  # The job has outputs to save to keys, if this attempt wins.
    delay: Delay = 0  # For a snooze, or a failure: the next attempt waits at least this long.


class ReportRequest(Struct):
    protocol: int
    reports: Annotated[list[Report], Meta(max_length=MAX_REPORTS)]


class ReportAnswer(Struct):
    superseded: list[AttemptId]


class ProgressRequest(Struct):
    protocol: int
    updates: Annotated[list[tuple[AttemptId, Progress]], Meta(max_length=MAX_REPORTS)]


class Printed(Struct, array_like=True):
    """A piece of an attempt's live output."""

    job_id: Int64
    token: Int64
    number: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    text: Annotated[str, Meta(max_length=MAX_PRINTED_CHARACTERS)]
    left_out: Int64  # Characters before it that came too fast to send.
    last: bool


class OutputRequest(Struct):
    protocol: int
    pieces: Annotated[list[Printed], Meta(max_length=1000)]


class Holdings(Struct):
    """What a worker has. Any other job that its closed claims took never reached it."""

    attempts: list[AttemptId]
    open_claims: list[Int64]
    next_claim: Int64


class Heartbeat(Struct):
    worker: Name
    # A worker that speaks only the single-job routes leaves out all the rest.
    protocol: int = VERSION
    instance: Int64 | None = None
    holdings: Holdings | None = None
    definitions: dict[Name, Name] = {}
    queues: list[Name] | None = None
    concurrency: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    claim_failed: bool = False  # A proxy may still be holding that claim open on the web.
    leaving: bool = False
    predecessors: list[Int64] = []  # Dead instances, whose spools this one has taken over.
    outage: Wait = 0  # For how long its link has been down, if this is its first word since.
    not_claiming: Name | None = None  # Why, if it has stopped.
    wait: Wait = 0  # The web holds its answer this long, unless there is a job to stop.


class HeartbeatAnswer(Struct):
    stop: list[AttemptId]
    lease: float
    limits: Limits
    cluster: str  # The same for all webs on one database, whatever their address.
    wants_apps: bool  # The hub is remote, so a worker must say which Laravel apps it has.


class CheckRequest(Struct):
    """From `towline doctor`, to try the link without being taken for a worker."""

    definitions: dict[Name, Name] = {}
    wait: Wait = 0
    padding: str = ""


class CheckAnswer(Struct):
    protocols: tuple[int, int]  # The oldest and the newest that the web speaks.
    cluster: str
    unknown: list[str]
    differing: list[str]
    signed_url: str | None  # Of a key that does not exist, if the store is a bucket.
