"""What the dashboard's buttons do."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from app.queue import hub
from app.queue.database import Database
from app.tasks import each
from app.validation import explain
from app.web.control import Control
from app.web.dashboard.door import Done, Form
from app.web.dashboard.job_pages import PAGE_JOBS, Filter, typed_job_id
from app.web.dashboard.rendering import counted
from app.web.http import ApiError, invalid
from app.wire import Name

_Act = Callable[[int], Awaitable[int]]
MOST_AT_ONCE = 5000
_LONGEST_S = 20  # Well within a proxy's patience.
_STRIDE = 100


class _Target(Struct):
    scope: Annotated[
        Literal["type", "queue", "group", "environment"], Meta(description="type, queue or group")
    ]
    name: Name


@dataclass
class Actions:
    db: Database
    control: Control

    async def retry(self, form: Form) -> Done:
        return await self._on_jobs(form, self.control.retry, "Retried")

    async def cancel(self, form: Form) -> Done:
        return await self._on_jobs(form, self.control.cancel, "Cancelled")

    async def replay(self, form: Form) -> Done:
        return await self._on_jobs(form, self.control.replay, "Replayed")

    async def pause(self, form: Form) -> Done:
        target = _read(form, _Target)
        await self.control.pause(await self._scope(target, afresh=False), target.name)
        return Done(f"Paused the {target.scope} {target.name}. Running jobs will finish.")

    async def resume(self, form: Form) -> Done:
        target = _read(form, _Target)
        await self.control.resume(await self._scope(target, afresh=True), target.name)
        return Done(f"Resumed the {target.scope} {target.name}.")

    async def _scope(self, target: _Target, *, afresh: bool) -> str:
        if target.scope != "environment":
            return target.scope
        await hub.note_environment(self.db, target.name, afresh=afresh)
        return "group"

    async def _on_jobs(self, form: Form, act: _Act, did: str) -> Done:
        if "all" not in form:
            ids = list(dict.fromkeys(map(typed_job_id, form.getall("id", []))))[:PAGE_JOBS]
            return Done((await _apply(act, ids, did))[0] if ids else "Tick some jobs first.")
        chosen = _read(form, Filter)
        if not (chosen.status and chosen.before):  # Or it would take jobs that nobody has seen.
            raise invalid("to act on all jobs that match, choose a status first")
        ids = [job.id for job in await chosen.newest(self.db, MOST_AT_ONCE + 1)]
        notice, tried = await _apply(act, ids[:MOST_AT_ONCE], did)
        if tried == len(ids):
            return Done(notice, chosen.href())
        return Done(f"{notice} The rest are below.", chosen.href(before=ids[tried - 1]))


async def _apply(act: _Act, ids: Sequence[int], did: str) -> tuple[str, int]:
    """What happened, in words, and how many of the jobs there was time to try."""
    acted_on, refusals, tried, deadline = [], [], 0, time.monotonic() + _LONGEST_S

    async def one(job_id: int) -> None:
        try:
            acted_on.append(await act(job_id))
        except ApiError as refusal:
            refusals.append(refusal)

    while tried < len(ids) and time.monotonic() < deadline:
        await each(some := ids[tried : tried + _STRIDE], one, at_once=3)
        tried += len(some)
    if len(ids) == len(acted_on) == 1:
        return f"{did} job {acted_on[0]}.", tried
    skipped = f" Skipped {len(refusals):,}: {refusals[0]}." if refusals else ""
    return f"{did} {counted(len(acted_on), 'job')}.{skipped}", tried


def _read[S: Struct](form: Form, kind: type[S]) -> S:
    try:
        return msgspec.convert(dict(form), kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(explain(error, kind, whole="the form")) from None
