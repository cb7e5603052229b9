"""What /openapi.json says of each public route, beyond what the route table has."""
# ruff: noqa: E501

from typing import Annotated, Any, NamedTuple
from uuid import UUID

from msgspec import Meta, Struct

from app.access import (
    CreatedToken,
    GoDown,
    MaintenanceState,
    NewToken,
    TokenInfo,
    TokenList,
    TokenName,
)
from app.protocol import Heartbeat, HeartbeatAnswer
from app.web.attempts import ATTEMPT_ID
from app.web.env_routes import Patience
from app.web.file_routes import StreamQuery
from app.web.output_routes import OutputQuery
from app.web.producer_routes import JobQuery, ListQuery
from app.web.single_job_routes import Claimed, Failure, Result, SingleClaim, Snooze
from app.wire import (
    Accepted,
    AcceptedBatch,
    Checksum,
    Environment,
    File,
    FileRole,
    Job,
    JobOutput,
    JobPage,
    Name,
    NewJob,
    NewUpload,
    Pause,
    Progress,
    ScheduleInfo,
    SignedRequest,
    Stats,
    Upload,
)


class Operation(NamedTuple):
    name: str
    summary: str
    answers: Any  # The type of a 200's body, or one for each status.
    body: Any = None
    query: type[Struct] | None = None
    errors: tuple[int, ...] = ()  # Beyond those that any token, path, query or body can bring.
    needs_body: bool = True


class NewBatch(Struct, forbid_unknown_fields=True):
    jobs: list[NewJob]


class Ok(Struct):
    ok: bool


class Paused(Struct):
    paused: list[Pause]


class Environments(Struct):
    envs: list[Environment]


class Schedules(Struct):
    schedules: list[ScheduleInfo]


class Dropped(Struct):
    slug: str
    cancelled: int


def _with(kind: Any, **rules: Any) -> Any:
    """For a rule that ties fields together, which their types cannot say."""
    return Annotated[kind, Meta(extra_json_schema=rules)]


_ONE_TARGET = _with(
    Pause,
    oneOf=[
        {"required": [name], "properties": {name: {"type": "string"}}}
        for name in Pause.__struct_fields__
    ],
)
_DOWNLOAD = {200: bytes, 206: bytes}

PATH_PARAMETERS: dict[str, Any] = {  # Each with the segment before it.
    "jobs/{id}": Annotated[int, Meta(ge=1)],
    "files/{id}": UUID,
    "uploads/{role}": Annotated[UUID, Meta(description="a new random UUID, to resume by")],
    "parts/{number}": Annotated[int, Meta(ge=1)],
    "envs/{slug}": Name,
    "tokens/{name}": TokenName,
    "hooks/{name}": Name,
    "worker/{id}": Annotated[str, Meta(pattern=f"^{ATTEMPT_ID.pattern}$")],
    "files/{role}": FileRole,
}

_ = Operation
# fmt: off
OPERATIONS = {
    "POST /v1/jobs": _("enqueue", "Post a job", {202: Accepted, 200: Accepted}, NewJob, errors=(409,)),
    "POST /v1/jobs/batch": _("enqueueBatch", "Post jobs, all or none", {202: AcceptedBatch}, NewBatch, errors=(409,)),
    "POST /v1/jobs/check": _("checkJob", "Check a job, and store nothing", dict[str, bool], NewJob),
    "GET /v1/jobs": _("listJobs", "List jobs, newest first", JobPage, query=ListQuery),
    "GET /v1/jobs/{id}": _("getJob", "Show a job, or wait for its end", Job, query=JobQuery),
    "POST /v1/jobs/{id}/cancel": _("cancelJob", "Cancel a job", Job, errors=(409,)),
    "POST /v1/jobs/{id}/retry": _("retryJob", "Queue a failed or cancelled job again", Job, errors=(409,)),
    "POST /v1/jobs/{id}/replay": _("replayDelivery", "Send a delivery again", Job, errors=(409,)),
    "GET /v1/jobs/{id}/output": _("getOutput", "Read or follow what a job's programs print", JobOutput, query=OutputQuery),
    "GET /v1/schedules": _("listSchedules", "List the schedules", Schedules),
    "GET /metrics": _("getMetrics", "Figures for Prometheus", str),
    "GET /v1/stats": _("getStats", "Count jobs, and list pauses and workers", Stats),
    "POST /v1/pause": _("pause", "Pause a type, a queue or a group", Paused, _ONE_TARGET),
    "POST /v1/resume": _("resume", "Resume a type, a queue or a group", Paused, _ONE_TARGET),

    "POST /v1/files": _("upload", "Upload a file", {201: File}, bytes, StreamQuery, needs_body=False),
    "GET /v1/files/{id}": _("download", "Download a file, or a Range of it", _DOWNLOAD, errors=(409, 416)),
    "POST /v1/uploads/{role}": _("beginUpload", "Begin or resume an upload in parts", Upload, NewUpload, errors=(409,)),
    "PUT /v1/uploads/{role}/parts/{number}": _("putPart", "Send a part", Ok, bytes, Checksum, (409,)),
    "POST /v1/uploads/{role}/parts/{number}": _("signPart", "Get a URL to send a part to", SignedRequest, None, Checksum, (409,)),
    "POST /v1/uploads/{role}/finish": _("finishUpload", "Join the parts", File, None, Checksum, (409,)),

    "GET /v1/envs": _("listEnvs", "List the Laravel apps", Environments),
    "GET /v1/envs/{slug}": _("getEnv", "Count an app's jobs", Environment),
    "POST /v1/envs/{slug}/hold": _("holdEnv", "Hold an app's jobs, and await the running ones", Environment, None, Patience, (408,)),
    "POST /v1/envs/{slug}/resume": _("resumeEnv", "Let an app's jobs run", Environment),
    "GET /v1/envs/{slug}/wait": _("awaitEnv", "Wait until an app has nothing due", Environment, None, Patience, (408, 409)),
    "POST /v1/envs/{slug}/wait": _("awaitEnvByPost", "Wait until an app has nothing due", Environment, None, Patience, (408, 409)),
    "POST /v1/envs/{slug}/drop": _("dropEnv", "Cancel an app's jobs", Dropped),
    "DELETE /v1/envs/{slug}": _("deleteEnv", "Cancel an app's jobs", Dropped),

    "GET /v1/maintenance": _("getMaintenance", "Say whether Towline is down", MaintenanceState),
    "POST /v1/down": _("down", "Begin maintenance", MaintenanceState, GoDown, needs_body=False),
    "POST /v1/up": _("up", "End maintenance", MaintenanceState),
    "GET /v1/tokens": _("listTokens", "List the named tokens", TokenList),
    "POST /v1/tokens": _("createToken", "Make a named token", {201: CreatedToken}, NewToken, errors=(409,)),
    "DELETE /v1/tokens/{name}": _("revokeToken", "Revoke a named token", TokenInfo),

    "POST /worker/claim": _("claim", "Take a job, or wait for one", Claimed, SingleClaim, errors=(409,)),
    "POST /worker/{id}/result": _("reportResult", "Say that the job is done", Ok, Result, errors=(409,)),
    "POST /worker/{id}/fail": _("reportFailure", "Say that the attempt failed", Ok, Failure, errors=(409,)),
    "POST /worker/{id}/snooze": _("snooze", "Put the job off, at no cost to it", Ok, Snooze, errors=(409,)),
    "POST /worker/{id}/progress": _("reportProgress", "Say how far the job is", Ok, Progress, errors=(409,)),
    "GET /worker/{id}/files/{role}": _("getInput", "Download an input", _DOWNLOAD | {307: None}, errors=(409, 416)),
    "PUT /worker/{id}/files/{role}": _("putOutput", "Upload an output", File, bytes, StreamQuery, (409,), False),
    "POST /worker/heartbeat": _("heartbeat", "Say that a worker is there; its name is enough", HeartbeatAnswer, Heartbeat),

    "POST /hooks/{name}": _("receiveHook", "Keep a request that is signed as its hook requires", Accepted, bytes, errors=(401, 426, 503), needs_body=False),
    "GET /healthz": _("isAlive", "Answer while the process is up", Ok),
    "GET /readyz": _("isReady", "Answer while the database does too", Ok, errors=(503,)),
    "GET /openapi.json": _("getOpenApi", "This document", dict[str, Any]),
}
# fmt: on
