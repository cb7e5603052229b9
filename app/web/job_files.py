"""Checking the files that posted jobs name, against their types and against the store."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from uuid import UUID

import msgspec

from app.errors import did_you_mean
from app.jobs.job_type import JobType
from app.keys import our_key, why_not_a_key
from app.limits import Limits, TooLarge
from app.queue import files
from app.queue.database import Database
from app.queue.enqueue import JobRow, StepRow, key_is_taken
from app.storage.store import NotInStore, Store, UnusableKey
from app.tasks import each
from app.web.http import invalid
from app.wire import Input, JobFiles, NewJob, StoreKey

_STATS_AT_ONCE = 16


class WithFiles(NamedTuple):
    where: str  # What goes before a field's name in an error.
    job: NewJob
    row: JobRow


def file_id_of(text: str) -> UUID | None:
    try:
        return UUID(text)
    except ValueError:
        return None


def key_of(given: Input) -> str:
    return given.key or our_key(UUID(given.id))


def names_a_file(given: str | StoreKey) -> bool:
    """In a step of a chain, any other text is the name of a file of the step before."""
    return isinstance(given, StoreKey) or file_id_of(given) is not None


def check_roles(job: NewJob, job_type: JobType) -> None:
    for role in job_type.options.inputs:
        if role not in (job.files or {}):
            raise invalid(
                f"files.{role} is missing; upload the file to /v1/files, and post its id as "
                f'"files": {{"{role}": ID}}'
            )
    check_save_to(job.save_to or {}, job_type)


def check_save_to(save_to: dict[str, str], job_type: JobType) -> None:
    outputs = job_type.options.outputs
    for role in save_to:
        if (outputs or job_type.on_web) and role not in outputs:
            fix = did_you_mean(role, outputs)
            raise invalid(f"save_to.{role} is not an output of {job_type.name}; {fix}")
    if len(set(save_to.values())) < len(save_to):
        raise invalid("save_to has one key twice; give each output its own")


class Named(NamedTuple):
    """The files that a job or one of its steps names, and the row that is to hold them."""

    where: str
    files: Mapping[str, str | StoreKey]
    save_to: dict[str, str]
    holder: JobRow | StepRow
    job: JobRow


def named_files(posted: Sequence[WithFiles]) -> Iterator[Named]:
    for where, job, row in posted:
        if job.files or job.save_to:
            yield Named(where, job.files or {}, job.save_to or {}, row, row)
        for index, step in enumerate(job.then or ()):
            own = {role: one for role, one in (step.files or {}).items() if names_a_file(one)}
            if (own or step.save_to) and row.link and row.link.steps:
                holder = row.link.steps[index]
                yield Named(f"{where}then[{index}].", own, step.save_to or {}, holder, row)


class FileChecks:
    def __init__(self, db: Database, store: Store, prefixes: Sequence[str], limits: Limits) -> None:
        self._db, self._store, self._prefixes, self._limits = db, store, tuple(prefixes), limits

    async def resolve(self, posted: Sequence[WithFiles]) -> None:
        """Fills in the `files` of each row, and of its steps."""
        wanted = list(named_files(posted))
        for one in wanted:
            for role, given in one.files.items():
                if isinstance(given, StoreKey):
                    self._check_key(f"{one.where}files.{role}.key", given.key)
            for role, key in one.save_to.items():
                self._check_key(f"{one.where}save_to.{role}", key)
        named = [given for one in wanted for given in one.files.values()]
        uploads = await self._uploads({given for given in named if isinstance(given, str)})
        keys = await self._keys({given.key for given in named if isinstance(given, StoreKey)})
        for where, given_files, save_to, holder, row in wanted:
            inputs = {}
            for role, given in given_files.items():
                found = uploads.get(given) if isinstance(given, str) else keys.get(given.key)
                if found:
                    inputs[role] = self._input(f"{where}files.{role}", found)
                # A repeat is answered as one, even if the first job's file has since gone.
                elif not (row.key and await key_is_taken(self._db, row)):
                    raise invalid(f"{where}files.{role} {not_found(given)}")
            holder.files = msgspec.json.encode(JobFiles(inputs, save_to)).decode()

    def _input(self, field: str, found: Input) -> Input:
        try:
            self._limits.check_file(found.size or 0)
        except TooLarge as error:
            raise TooLarge(f"{field}: {error}") from None
        return found if found.id else Input(found.name, key=found.key)

    def _check_key(self, field: str, key: str) -> None:
        if problem := why_not_a_key(key):
            raise invalid(f"{field} must {problem}")
        if not key.startswith(self._prefixes):
            allowed = ", ".join(self._prefixes) or "it is not set"
            raise invalid(f"{field} must be under one of the web's STORAGE_PREFIXES ({allowed})")

    async def _uploads(self, texts: set[str]) -> dict[str, Input]:
        ids = {text: file_id for text in texts if (file_id := file_id_of(text))}
        rows = await files.published(self._db, list(ids.values())) if ids else {}
        return {
            text: Input(row.name, str(row.id), row.size, row.sha256, None if row.ours else row.key)
            for text, file_id in ids.items()
            if (row := rows.get(file_id))
        }

    async def _keys(self, keys: set[str]) -> dict[str, Input]:
        found = {}

        async def look(key: str) -> None:
            with contextlib.suppress(NotInStore, UnusableKey):
                stat = await self._store.stat(key)
                found[key] = Input(key.rpartition("/")[2], size=stat.size, key=key)

        await each(keys, look, _STATS_AT_ONCE)
        return found


def not_found(given: str | StoreKey) -> str:
    if isinstance(given, StoreKey):
        return "names a key that is not in the store; put the file there first"
    return (
        "is not the id of a file; use the id that /v1/files gave, within a day, or name a file "
        'in the store as {"key": "docs/7.pdf"}'
    )
