"""The work of `towline submit`: uploading files, and posting one job or a folder's."""

import hashlib
import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from app.client import Client, NewJob, Refused, StoreKey
from app.commands import words
from app.commands.bar import Bar
from app.commands.base import RIDE_OUT_S, Exit, Failure, print_json
from app.commands.collecting import AT_ONCE, about, line_of, shown
from app.limits import MIB
from app.printable import printable
from app.tasks import each
from app.wire import FILE_ROLE

DEFAULT_ROLE = "source"
_BATCH_BYTES = MIB // 2  # Under nginx's default limit for a body.
_NAME_CHARACTERS = 200


@dataclass
class Inputs:
    files: dict[str, Path]  # For every job.
    folder_role: str
    folder: list[Path]

    @classmethod
    def of(cls, arguments: Sequence[str], bar: Bar) -> Inputs:
        given: dict[str, Path] = {}
        for argument in arguments:
            named = None if os.path.exists(argument) else re.match(f"({FILE_ROLE})=", argument)
            role, text = (named[1], argument[named.end() :]) if named else (DEFAULT_ROLE, argument)
            if role in given:
                raise _mistake(f'"{role}" is given twice; for a job for each file, give a folder')
            if not text:  # As from a variable that was not set. It would mean this folder.
                raise _mistake(f'"{argument}" has no path')
            given[role] = Path(os.path.expanduser(text))
        folders = [role for role, path in given.items() if path.is_dir()]
        if len(folders) > 1:
            raise _mistake("only one of them can be a folder")
        role = folders[0] if folders else ""
        inputs = cls(given, role, _files_in(given.pop(role), bar) if role else [])
        for path in inputs.paths:
            if path.exists() and not path.is_file():
                raise _mistake(f"{path} is not a regular file; save its content first")
            path.open("rb").close()
        return inputs

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys([*self.files.values(), *self.folder]))


def _files_in(folder: Path, bar: Bar) -> list[Path]:
    entries = sorted(folder.iterdir())
    files = [path for path in entries if path.is_file() and not path.name.startswith(".")]
    if not files:
        raise _mistake(f"{folder} has no files, apart from hidden ones and those in subfolders")
    if skipped := [path.name for path in sorted({*entries} - {*files})]:
        more = f" and {len(skipped) - 5:,} more" if len(skipped) > 5 else ""
        bar.say(printable(f"left out, as hidden or not files: {', '.join(skipped[:5])}{more}"))
    return files


def _mistake(message: str) -> Failure:
    return Failure(f"--file: {message}", Exit.USAGE)


@dataclass
class Submitter:
    client: Client
    bar: Bar
    job: NewJob
    inputs: Inputs
    as_json: bool
    waits: bool  # Then stdout is for how the jobs end.

    async def submit(self) -> dict[int, Path | None]:
        """Each job's id, and its file if it is of a folder."""
        try:
            return await self._submit(self.inputs)
        except Refused as refused:
            if missing := re.match(rf"files\.({FILE_ROLE}) is missing; upload", refused.message):
                refused.message = f"{self.job.type} needs a file; add --file {missing[1]}=PATH"
            raise

    async def _submit(self, inputs: Inputs) -> dict[int, Path | None]:
        if inputs.paths:  # A slip should not cost an upload.
            stand_ins = dict.fromkeys(inputs.paths, str(uuid.UUID(int=0)))
            await self.client.check(self._job_for(next(iter(inputs.folder), None), stand_ins))
            self.client.retry_for = RIDE_OUT_S
        ids = await self._upload()
        if not inputs.folder:
            accepted = await self.client.submit(self._job_for(None, ids))
            if accepted.duplicate:
                self.bar.say(f"job {accepted.id} has this key already, and is {accepted.status}")
            elif self.waits:
                self.bar.say(f"job {accepted.id} is accepted")
            self._print(msgspec.to_builtins(accepted), None)
            return {accepted.id: None}
        jobs = [self._job_for(path, ids) for path in inputs.folder]
        step = max(_BATCH_BYTES // max(len(msgspec.json.encode(job)) for job in jobs), 1)
        posted: dict[int, Path | None] = {}
        for start in range(0, len(jobs), step):
            job_ids = await self.client.enqueue_many(jobs[start : start + step])
            for job_id, path in zip(job_ids, inputs.folder[start:], strict=False):
                posted[job_id] = path
                self._print({"id": job_id}, path)
        self.bar.say(f"{len(posted):,} jobs are accepted, from {min(posted)} to {max(posted)}")
        return posted

    def _job_for(self, source: Path | None, ids: dict[Path, str]) -> NewJob:
        files: dict[str, str | StoreKey] = {role: ids[p] for role, p in self.inputs.files.items()}
        job = replace(self.job, files=files or None)
        if source:
            job.files = files | {self.inputs.folder_role: ids[source]}
            job.name = job.name or printable(shown(source.name))[:_NAME_CHARACTERS]
            digest = hashlib.sha256(os.fsencode(source.name)).hexdigest()[:24]
            job.key = job.key and f"{job.key}:{digest}"
        return job

    async def _upload(self) -> dict[Path, str]:
        paths, ids = self.inputs.paths, {}
        total, sent = sum(path.stat().st_size for path in paths), 0

        def add(count: int) -> None:
            nonlocal sent
            sent += count
            what = paths[0].name if len(paths) == 1 else f"{len(paths):,} files"
            self.bar.show(sent / max(total, 1), f"sending {what}, {words.size(total)}")

        async def upload(path: Path) -> None:
            ids[path] = (await self.client.upload(path, on_bytes=add)).id

        await each(paths, upload, AT_ONCE)
        return ids

    def _print(self, accepted: dict[str, object], source: Path | None) -> None:
        if self.waits:
            return
        self.bar.clear()
        if self.as_json:
            print_json(accepted | about(source))
        else:
            self.bar.say(line_of([accepted["id"], source or ""]), err=False)
