"""Reading what a Laravel app posts, as the original hub read it."""

import hashlib
import re
import uuid
from typing import Any

import msgspec
from msgspec import Raw, Struct

from app.jobs import laravel_apps
from app.jobs.laravel_job import LaravelJob
from app.limits import TooLarge
from app.protocol import NULL
from app.queue.hub import Post
from app.settings import WebSettings
from app.wire import DEFAULT_QUEUE, TEN_YEARS_S

DEFAULT_TIMEOUT_S = 60
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_UNPRINTABLE = re.compile(r"[\x00-\x1f]")
_LARGEST = 10**15


class Rejected(Exception):
    def __init__(self, **errors: str) -> None:
        self.errors = errors


class _Body(Struct):
    slug: Any = None
    path: Any = None
    queue: Any = None
    delay: Any = None
    payload: Any = None


class _Envelope(Struct, rename="camel"):
    """The few keys of a payload that the hub needs. The job itself is never looked at."""

    uuid: Raw = NULL
    display_name: Raw = NULL
    max_tries: Raw = NULL
    max_exceptions: Raw = NULL
    timeout: Raw = NULL
    backoff: Raw = NULL
    retry_until: Raw = NULL
    fail_on_timeout: Raw = NULL


def read_post(text: str, settings: WebSettings) -> tuple[str, Post]:
    """The id to answer with, and the job. It looks at the disk. Raises Rejected or TooLarge."""
    slug, path, queue, delay_s, payload = _fields(text)
    check = laravel_apps.check_text if settings.queue_worker_remote else laravel_apps.check_folder
    try:
        path = check(settings.queue_worker_allowed_root, path, slug)
    except laravel_apps.BadPath as error:
        raise Rejected(path=str(error).encode(errors="replace").decode()) from None
    if (size := len(payload.encode())) > settings.max_payload_bytes:
        raise TooLarge.for_payload("payload", size, settings.limits)

    envelope, longest_s = _envelope(payload), settings.queue_worker_max_timeout
    timeout_s = _whole(_text(envelope.timeout), DEFAULT_TIMEOUT_S)
    if not 1 <= timeout_s <= longest_s:
        raise Rejected(
            payload=f"timeout is {timeout_s}; it must be from 1 to {longest_s} seconds "
            "(QUEUE_WORKER_MAX_TIMEOUT on the hub)"
        )
    until = _whole(_text(envelope.retry_until), 0) or None
    tries = _tries(envelope, until, settings.queue_worker_max_runs)
    waits = (_text(envelope.backoff) or "").strip("[]").split(",")[:tries]
    fail_on_timeout = bool(_whole(_text(envelope.fail_on_timeout), 0))
    job = LaravelJob(slug, path, queue, tries, until, fail_on_timeout, payload)
    name = _UNPRINTABLE.sub(" ", _text(envelope.display_name) or "unknown")[:200]
    job_uuid = _text(envelope.uuid) or str(uuid.uuid4())
    return job_uuid, Post(
        hashlib.sha256(f"{path}\0{job_uuid}".encode()).digest(),
        slug,
        path,
        settings.queue_worker_queue or queue,
        name,
        tries,
        timeout_s,
        [min(max(_whole(wait, 0), 0), TEN_YEARS_S) for wait in waits],
        delay_s,
        msgspec.json.encode(job).decode(),
    )


def _fields(text: str) -> tuple[str, str, str, int, str]:
    try:
        body = msgspec.json.decode(text, type=_Body)
    except msgspec.DecodeError, RecursionError:
        body = _Body()
    given: dict[str, Any] = {
        name: (value.strip() or None) if isinstance(value, str) else value
        for name, value in msgspec.structs.asdict(body).items()
    }
    errors = {}
    for name, longest in (("slug", 200), ("path", 4096), ("queue", 200), ("payload", 0)):
        if (value := given[name]) is None:
            if name != "queue":
                errors[name] = f"The {name} field is required."
        elif not isinstance(value, str):
            errors[name] = f"The {name} field must be a string."
        elif longest and (len(value) > longest or _UNPRINTABLE.search(value)):
            errors[name] = f"The {name} field must be at most {longest} printable characters."
    delay = 0 if given["delay"] is None else given["delay"]
    if isinstance(delay, str) and re.fullmatch(r"[-+]?[0-9]{1,18}", delay):
        delay = int(delay)
    if not isinstance(delay, int | float) or delay % 1:
        errors["delay"] = "The delay field must be an integer."
    elif delay > TEN_YEARS_S:
        errors["delay"] = "The delay field must be at most ten years, in seconds."
    if errors:
        raise Rejected(**errors)
    queue = given["queue"] or DEFAULT_QUEUE
    return given["slug"], given["path"], queue, max(int(delay), 0), body.payload


def _envelope(payload: str) -> _Envelope:
    try:
        whole = msgspec.json.decode(payload, type=Raw)
        is_object = payload.lstrip().startswith("{")
        return msgspec.json.decode(whole, type=_Envelope) if is_object else _Envelope()
    except msgspec.DecodeError, RecursionError:
        raise Rejected(payload="The payload field must be valid JSON.") from None


def _text(value: Raw) -> str | None:
    text = str(value, "utf-8")
    if text.startswith('"'):
        return msgspec.json.decode(text, type=str)
    return {"null": None, "true": "1", "false": ""}.get(text, text)


def _whole(text: str | None, if_null: int) -> int:
    """As PHP casts to an integer: "3" is 3, 2.7 is 2, and "x" is 0."""
    if text is None:
        return if_null
    number = _NUMBER.match(text[:400])
    return int(min(max(float(number[0]), -_LARGEST), _LARGEST)) if number else 0


def _tries(envelope: _Envelope, until: int | None, most: int) -> int:
    """A release spends no try here, so every try but the last ends in an exception."""
    tries = _whole(_text(envelope.max_tries), 1)
    if until or tries == 0:
        tries = most
    return max(min(tries, most, _whole(_text(envelope.max_exceptions), most)), 1)
