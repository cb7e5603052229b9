"""A message for a destination, and the job that holds it until it is delivered."""

import secrets

import msgspec
from msgspec import Raw, Struct

from app.errors import did_you_mean
from app.jobs.registry import Registry
from app.protocol import NULL
from app.queue.enqueue import JobRow
from app.web.http import ApiError
from app.wire import DEFAULT_PRIORITY, DEFAULT_QUEUE, delivery_type


def _new_id() -> str:
    return f"msg_{secrets.token_hex(16)}"


class Message(Struct, omit_defaults=True):
    """A delivery's payload. towline.follow writes these too."""

    id: str = msgspec.field(default_factory=_new_id)
    body: Raw = NULL
    # A forwarded request has its exact bytes in one of these two, and some of its headers.
    text: str | None = None
    base64: bytes | None = None
    headers: dict[str, str] = {}
    signed_for: str | None = None  # The hook whose own Standard Webhooks signature it carries.

    @property
    def content(self) -> bytes:
        return self.base64 or (bytes(self.body) if self.text is None else self.text.encode())


def check_destination(field: str, name: str, registry: Registry) -> None:
    if name not in registry.destinations:
        fix = did_you_mean(name, registry.destinations)
        message = f'{field} "{name}" is not a destination in the web\'s APP_JOBS; {fix}'
        raise ApiError(422, "unknown_destination", message)


def delivery(registry: Registry, to: str, message: Message, name: str | None = None) -> JobRow:
    job_type = registry[delivery_type(to)]
    attempts, timeout_s = job_type.options.max_attempts, job_type.options.timeout
    row = JobRow(job_type.name, DEFAULT_QUEUE, DEFAULT_PRIORITY, attempts, timeout_s, name=name)
    row.payload = msgspec.json.encode(message).decode()
    return row
