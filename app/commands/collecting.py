"""Waiting for jobs to end, saving their outputs, and saying how they went."""

import asyncio
import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from app.client import Client, Job
from app.commands import saving, words
from app.commands.bar import Bar
from app.commands.base import RIDE_OUT_S, Exit, Failure, print_json
from app.printable import printable
from app.tasks import each
from app.wire import ENDED

AT_ONCE = 16
_LOOK_EVERY_S, _SAY_WHY_AFTER_S = 0.5, 3


@dataclass
class Collector:
    client: Client
    bar: Bar
    out: Path | None
    as_json: bool

    def __post_init__(self) -> None:
        self._ended: collections.Counter[str] = collections.Counter()
        self._reasons: set[str] = set()
        self._jobs = 0

    async def collect(self, sources: Mapping[int, Path | None], timeout_s: float | None) -> None:
        """A job of a folder has its file in `sources`. Raises unless they all end as done."""
        self.client.retry_for, self._jobs = RIDE_OUT_S, len(sources)
        deadline = None if timeout_s is None else asyncio.get_running_loop().time() + timeout_s

        async def one(job_id: int) -> None:
            if job := await self._ending(job_id, deadline):
                saved = await self._save(job, sources[job_id])
                self._ended[job.status] += 1
                self._print(job, sources[job_id], saved)
                self._show_count("")

        await each(sources, one, AT_ONCE)
        if left := self._jobs - self._ended.total():
            what = f"{left:,} of the jobs have" if self._jobs > 1 else f"job {min(sources)} has"
            raise Failure(f"{what} not ended in time; nothing was cancelled", Exit.TIMEOUT)
        if bad := self._jobs - self._ended["done"]:
            raise Failure(f"{bad:,} of {self._jobs:,} jobs failed or were cancelled")

    async def _ending(self, job_id: int, deadline: float | None) -> Job | None:
        """Of the job's chain, if it has one. Past the deadline it still gets one look."""
        loop = asyncio.get_running_loop()
        while True:
            wait_s = _LOOK_EVERY_S if self.bar.visible else _SAY_WHY_AFTER_S
            if deadline is not None:
                wait_s = round(max(min(wait_s, deadline - loop.time()), 0), 3)
                self.client.retry_for = min(RIDE_OUT_S, deadline - loop.time())
            job = await self.client.get(job_id, wait=wait_s)
            if job.chain and job.chain.latest != job.id:
                job_id = job.chain.latest
            elif job.status in ENDED:
                return job
            elif not wait_s:
                return None
            else:
                self._show_waiting(job)

    def _show_waiting(self, job: Job) -> None:
        why = f"waiting for: {job.waiting_for}" if job.waiting_for else ""
        if not self.bar.visible:
            if why and why not in self._reasons:
                self._reasons.add(why)
                self.bar.say(f"job {job.id} is queued, {why}")
        elif self._jobs > 1:
            self._show_count(why)
        else:
            said = job.progress and job.progress.message
            text = f"job {job.id} ({job.type}) is {job.status}  {why or said or ''}"
            self.bar.show(job.progress.fraction if job.progress else None, text)

    def _show_count(self, why: str) -> None:
        if self._jobs > 1:
            ended = self._ended.total()
            self.bar.show(ended / self._jobs, f"{ended:,} of {self._jobs:,} ended  {why}")

    async def _save(self, job: Job, source: Path | None) -> dict[str, str]:
        saved = {}
        whose = source.stem if source else Path(job.name or str(job.id)).stem
        prefix = f"{whose}." if source or self._jobs > 1 else ""
        for role, file in job.files.items() if self.out else ():
            assert self.out
            name = saving.safe_name(prefix + file.name.removeprefix(prefix))
            path = saving.reserve(self.out / name)
            try:
                await self.client.download(file.id, path, on_bytes=self._meter(name, file.size))
            except BaseException:
                path.unlink(missing_ok=True)
                raise
            if path.name != name:
                self.bar.say(f"{path.with_name(name)} exists, so this one is {path.name}")
            saved[role] = shown(path)
        return saved

    def _meter(self, name: str, size: int) -> Callable[[int], None]:
        received = 0

        def add(count: int) -> None:
            nonlocal received
            received += count
            if self._jobs == 1:
                self.bar.show(received / max(size, 1), f"fetching {name}, {words.size(size)}")

        return add

    def _print(self, job: Job, source: Path | None, saved: dict[str, str]) -> None:
        self.bar.clear()
        if self.as_json:
            print_json(msgspec.structs.asdict(job) | about(source) | {"saved": saved})
        elif source or self._jobs > 1:
            error = (job.error or "").partition("\n")[0]
            cells: list[object] = [
                job.id,
                job.status,
                source or job.name or job.type,
                *saved.values(),
                error,
            ]
            self.bar.say(line_of(cells), err=False)
        elif job.status == "done":
            kept = [f"saved {path}" for path in saved.values()]
            if job.files and not saved:
                kept = [f"for its files, run: towline wait {job.id} --out DIR"]
            self.bar.say("\n".join([f"job {job.id} is done", *kept]))
            print_json(job.result)
        if self._jobs == 1 and job.status != "done":
            raise Failure(words.bad_ending(job))


def about(source: Path | None) -> dict[str, str]:
    return {"source": shown(source)} if source else {}


def shown(path: object) -> str:
    """A name that is not UTF-8 has no place in JSON as it is."""
    return str(path).encode(errors="surrogateescape").decode(errors="replace")


def line_of(cells: list[object]) -> str:
    return "\t".join(printable(shown(cell)) for cell in cells if cell != "")
