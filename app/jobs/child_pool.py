"""Reusable child processes for plain `def` handlers, seen from the worker.

A thread could not be stopped at its timeout, and could starve the heartbeats. The other end of the
socket is in child.py. Messages are pickles, each after its length.
"""

import asyncio
import inspect
import os
import pickle
import socket
import sys
from dataclasses import dataclass

import msgspec
from msgspec import Raw

from app.jobs.context import Context
from app.jobs.failures import Failure
from app.jobs.job_type import JobType
from app.jobs.process import ProcessGroup
from app.jobs.watchdog import Watchdog

LENGTH_BYTES = 8


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


@dataclass
class _Child:
    job_type: JobType
    group: ProcessGroup
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    exited: asyncio.Task[int]

    async def call(self, context: Context) -> Raw | Failure:
        self.writer.write(frame(msgspec.json.encode(context._job)))
        while True:
            try:
                size = int.from_bytes(await self.reader.readexactly(LENGTH_BYTES))
                kind, body = pickle.loads(await self.reader.readexactly(size))
            except asyncio.IncompleteReadError, ConnectionError:
                code = await asyncio.shield(self.exited)
                raise Failure(f"HandlerCrashed: {code}", "", fatal=False) from None
            if kind != "ask":
                return Raw(body) if kind == "done" else body
            member, arguments, options = body
            try:
                answer = getattr(context, member)
                if callable(answer):
                    answer = answer(*arguments, **options)
                self.writer.write(frame(await answer if inspect.isawaitable(answer) else answer))
            except Exception as error:
                self.writer.write(frame(error))

    async def stop(self) -> None:
        try:
            await self.group.stop()
        finally:
            self.writer.close()


class ChildPool:
    """A child serves one job type, so that what a handler has loaded is there for its next job."""

    def __init__(self, watchdog: Watchdog, max_idle: int) -> None:
        self._watchdog = watchdog
        self._max_idle = max_idle
        self._idle: list[_Child] = []

    async def call(self, context: Context) -> Raw:
        child = self._take_idle(context.job_type) or await self._start(context.job_type)
        try:
            child.group.set_deadline(context._start.kill_at)
            answer = await child.call(context)
            child.group.set_deadline(None)
        except BaseException:
            await child.stop()
            raise
        self._idle.append(child)
        if len(self._idle) > self._max_idle and (spare := self._take_spare()):
            await spare.stop()
        if isinstance(answer, Failure):
            raise answer
        return answer

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(child.stop() for child in idle))

    def _take_idle(self, job_type: JobType) -> _Child | None:
        for index, child in reversed(list(enumerate(self._idle))):
            if child.job_type is job_type and not child.exited.done():
                return self._idle.pop(index)
        return None

    def _take_spare(self) -> _Child | None:
        """Never a type's last one, which may hold a model that took minutes to load."""
        for index, child in enumerate(self._idle):
            later = self._idle[index + 1 :]
            if child.exited.done() or any(one.job_type is child.job_type for one in later):
                return self._idle.pop(index)
        return None

    async def _start(self, job_type: JobType) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours)
            argv = [sys.executable, "-P", "-u", "-m", "app.jobs.child", str(job_type.file)]
            argv.append(job_type.settings.log_format if job_type.settings else "text")
            search_path = os.pathsep.join(map(os.path.abspath, sys.path))
            try:
                group = await ProcessGroup.start(
                    [*job_type.launcher, *argv],
                    self._watchdog,
                    stdin=theirs.fileno(),
                    env={"PYTHONPATH": search_path, **job_type.environment},
                    cwd=job_type.cwd,
                )
            except BaseException:
                writer.close()
                raise

        async def reap() -> int:
            code = await group.leader.wait()
            group.kill()  # What the handler forked holds the socket open too.
            return code

        return _Child(job_type, group, reader, writer, asyncio.create_task(reap(), name="reap"))
