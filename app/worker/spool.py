"""Finished work on the worker's disk, until the web has it.

The folder has batches, `<random>.json`, each written whole and then renamed into place, and the
output files that they name, `<attempt>.<number>`.
"""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from app.disk import sync
from app.jobs.scratch import Output
from app.protocol import AttemptId, Report, Reported, attempt_path
from app.streams import in_thread, settled

log = logging.getLogger("towline.worker")


@dataclass(eq=False)
class Parcel:
    report: Report
    outputs: dict[str, Output]

    @property
    def attempt(self) -> AttemptId:
        return self.report.job_id, self.report.token


class _Entry(Struct):
    """Apart from the protocol's Report, since every later version has to read this."""

    job_id: int
    token: int
    outcome: Reported
    result: Raw
    error: str | None
    fatal: bool
    publish: bool
    outputs: dict[str, tuple[str, str]]  # By role: its file here, and its name for downloads.
    delay: float = 0


class _Saved(Struct):
    format: Literal[1]
    entries: list[_Entry]


@dataclass(eq=False)
class _Batch:
    path: Path
    size: int
    unsettled: set[AttemptId]
    written: bool = False


class Spool:
    """It has a folder from `open` on, which is before the worker claims anything."""

    _folder: Path

    def __init__(self) -> None:
        self._batches: dict[AttemptId, _Batch] = {}
        self._files: dict[AttemptId, dict[Path, int]] = {}
        self._removals: set[asyncio.Future[None]] = set()
        self.size_bytes = 0

    def __contains__(self, attempt: AttemptId) -> bool:
        return attempt in self._batches

    @property
    def is_empty(self) -> bool:
        return not self._batches and not self._files

    def take_outputs(self, parcel: Parcel, outputs: dict[str, Output]) -> None:
        """Moves the files here, so that their scratch folder can go. Blocks."""
        for number, (role, output) in enumerate(outputs.items()):
            path = output.path.replace(self._folder / f"{attempt_path(*parcel.attempt)}.{number}")
            parcel.outputs[role] = Output(path, output.name)

    def count_outputs(self, parcel: Parcel) -> None:
        sizes = {}
        for output in parcel.outputs.values():
            with contextlib.suppress(OSError):
                sizes[output.path] = output.path.stat().st_size
        if sizes:
            self._files[parcel.attempt] = sizes
            self.size_bytes += sum(sizes.values())

    async def save(self, parcels: Sequence[Parcel]) -> None:
        """Durable once it returns. Raises OSError, and then they are not in the spool."""
        content = msgspec.json.encode(_Saved(1, [_entry(parcel) for parcel in parcels]))
        path = self._folder / f"{secrets.token_hex(8)}.json"
        batch = self._add(path, len(content), parcels)
        outputs = [output.path for parcel in parcels for output in parcel.outputs.values()]
        try:
            await settled(in_thread(_write, path, content, outputs))
        except OSError:
            for attempt in batch.unsettled:
                del self._batches[attempt]
            batch.unsettled.clear()
            raise
        finally:
            batch.written = True
            self._remove_if_settled(batch)

    def settle(self, attempts: Iterable[AttemptId]) -> None:
        """The web has these, or no longer wants them."""
        for attempt in attempts:
            if batch := self._batches.pop(attempt, None):
                batch.unsettled.remove(attempt)
                self._remove_if_settled(batch)
            if files := self._files.pop(attempt, None):
                self._remove(list(files), sum(files.values()))

    def open(self, folder: Path) -> list[Parcel]:
        """Returns what earlier workers left there."""
        self._folder = folder
        parcels: dict[AttemptId, Parcel] = {}
        all_read = True
        for path in sorted(self._folder.glob("*.json")):
            try:
                content = path.read_bytes()
                entries = msgspec.json.decode(content, type=_Saved).entries
            except (OSError, msgspec.DecodeError) as error:
                log.warning("%s cannot be read, and is left as it is: %s", path, error)
                all_read = False
                continue
            found = [self._parcel(one) for one in entries if (one.job_id, one.token) not in parcels]
            parcels |= {parcel.attempt: parcel for parcel in found}
            batch = self._add(path, len(content), found)
            batch.written = True
            self._remove_if_settled(batch)
        for parcel in parcels.values():
            self.count_outputs(parcel)
        named = {path for files in self._files.values() for path in files}
        for path in self._folder.iterdir() if all_read else ():
            if path.suffix != ".json" and path not in named:
                path.unlink()
        return list(parcels.values())

    async def close(self) -> None:
        await asyncio.gather(*self._removals)

    def _parcel(self, entry: _Entry) -> Parcel:
        *report, outputs, delay = msgspec.structs.astuple(entry)
        parcel = Parcel(msgspec.structs.replace(Report(*report), delay=delay), {})
        for role, (file, name) in outputs.items():
            parcel.outputs[role] = Output(self._folder / file, name)
        return parcel

    def _add(self, path: Path, size: int, parcels: Sequence[Parcel]) -> _Batch:
        batch = _Batch(path, size, {parcel.attempt for parcel in parcels})
        self._batches |= dict.fromkeys(batch.unsettled, batch)
        self.size_bytes += size
        return batch

    def _remove_if_settled(self, batch: _Batch) -> None:
        if batch.written and not batch.unsettled:
            self._remove([batch.path], batch.size)

    def _remove(self, paths: list[Path], size: int) -> None:
        def unlink() -> None:
            for path in paths:
                with contextlib.suppress(OSError):
                    path.unlink()

        self.size_bytes -= size
        self._removals.add(removal := in_thread(unlink))
        removal.add_done_callback(self._removals.discard)


def _entry(parcel: Parcel) -> _Entry:
    one = parcel.report
    outputs = {role: (path.name, name) for role, (path, name) in parcel.outputs.items()}
    job_id, token = parcel.attempt
    return _Entry(
        job_id,
        token,
        one.outcome,
        one.result,
        one.error,
        one.fatal,
        one.publish,
        outputs,
        one.delay,
    )


def _write(path: Path, content: bytes, outputs: list[Path]) -> None:
    for output in outputs:
        with contextlib.suppress(FileNotFoundError):  # Delivered meanwhile, and so removed.
            sync(output)
    if outputs:
        sync(path.parent)  # Their new names, before anything that refers to them.
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)
