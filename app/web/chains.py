"""Checking a job's `then`, and writing its steps so that SQL can queue each without a web."""

from collections.abc import Collection

import msgspec
from msgspec import Raw

from app.errors import did_you_mean
from app.jobs.job_type import JobType
from app.jobs.payload_fields import PREVIOUS, BadPayload
from app.queue.enqueue import StepRow
from app.web.http import invalid
from app.web.job_files import check_save_to, names_a_file
from app.wire import NewStep

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


class PostedStep(NewStep, gc=False):
    payload: Raw = Raw(b"{}")


def check_step(step: PostedStep, job_type: JobType, offered: set[str] | None) -> StepRow:
    """`offered` is the files of the step before, where its type says what those will be."""
    options, given = job_type.options, step.files or {}
    takes = {role: role for role in options.inputs if role not in given}
    takes |= {role: str(name) for role, name in given.items() if not names_a_file(name)}
    for role, name in takes.items():
        if offered is not None and name not in offered:
            raise invalid(_not_offered(role, name, offered))
    check_save_to(step.save_to or {}, job_type)
    payload, takes_result = _payload(step.payload, job_type)
    return StepRow(
        step.type,
        step.queue,
        step.max_attempts or options.max_attempts,
        step.timeout or options.timeout,
        payload,
        takes_result,
        takes,
        takes_outputs=not options.inputs,
    )


def files_offered(job_type: JobType, inputs: Collection[str]) -> set[str] | None:
    """A Python handler, or a worker in another language, may write outputs that it never lists."""
    if job_type.built_in or job_type.on_web or (job_type.handler and not job_type.source):
        return {*inputs, *job_type.options.outputs}
    return None


def _not_offered(role: str, name: str, offered: set[str]) -> str:
    if role != name:
        return f'files.{role}: the step before has no file "{name}"; {did_you_mean(name, offered)}'
    example = min(offered, default="ID")
    return (
        f"files.{role} is missing, and the step before has no file of that name; "
        f'name one, as in "files": {{"{role}": "{example}"}}'
    )


def _payload(payload: Raw, job_type: JobType) -> tuple[str, bool]:
    """If it takes the result, its text stops where that goes."""
    text, fields = str(payload, "utf-8").strip(), job_type.fields
    takes_result = text.startswith("{") and fields.allows_previous
    if takes_result and PREVIOUS in _decode_object(text):
        raise invalid(f"payload.{PREVIOUS} is where the last step's result goes; rename yours")
    try:
        fields.read(payload, before_previous=takes_result)
    except BadPayload as error:
        raise invalid(str(error)) from None
    if not takes_result:
        return text, False
    members = text[1:-1].strip()
    return f'{{{members}{"," if members else ""}"{PREVIOUS}":', True
