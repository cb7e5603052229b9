"""A web or a worker as a process, which is started again whenever it ends, as systemd would."""

import asyncio
import contextlib
import re
import signal
from collections.abc import Iterator
from pathlib import Path

import psutil
from rig import TOWLINE

from app.jobs.watchdog import Watchdog

STOP_WITHIN_S = 60
_READY = re.compile(rb"serving on (\S+)|at a time")


class Role:
    def __init__(
        self, name: str, environment: dict[str, str], folder: Path, watchdog: Watchdog
    ) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        self.url: str | None = None  # A web's, while it serves.
        self.ready = asyncio.Event()
        self.family: set[psutil.Process] = set()  # All that it was seen to have started.
        self.complaints: list[str] = []
        self._environment, self._folder, self._watchdog = environment, folder, watchdog
        self._process: asyncio.subprocess.Process | None = None
        self._wanted = asyncio.Event()
        self._wanted.set()

    async def keep_running(self) -> None:
        while True:
            await self._wanted.wait()
            code = await self._run_once()
            # A web refuses to start without its database, and says so.
            if self._wanted.is_set() and (self.ready.is_set() or self.name.startswith("worker")):
                self.complaints.append(f"{self.name} exited by itself, with {code}")
            self.ready.clear()
            await asyncio.sleep(0.2)

    async def stop(self, number: signal.Signals) -> None:
        """It stays down until `start`."""
        self._wanted.clear()
        was_ready = self.ready.is_set()
        if process := self._signal(number):
            try:
                code = await asyncio.wait_for(process.wait(), STOP_WITHIN_S)
            except TimeoutError:
                self.complaints.append(f"{self.name} was alive {STOP_WITHIN_S} s after SIGTERM")
                await self.stop(signal.SIGKILL)
            else:
                if code and was_ready and number == signal.SIGTERM:
                    self.complaints.append(f"{self.name} exited with {code} after SIGTERM")
        while self._process:  # Or a quick `start` would make its end look unasked for.
            await asyncio.sleep(0.01)

    def start(self) -> None:
        self._wanted.set()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Its children run on."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> asyncio.subprocess.Process | None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                self.family.update(psutil.Process(self._process.pid).children(recursive=True))
                self._process.send_signal(number)
        return self._process

    async def _run_once(self) -> int:
        with self.log.open("ab") as output:
            offset = output.tell()
            process = self._process = await asyncio.create_subprocess_exec(
                TOWLINE,
                "run",
                env=self._environment,
                cwd=self._folder,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._bury, process)
            cleanup.callback(self._watchdog.forget, self._watchdog.watch(process.pid, None))
            if not self._wanted.is_set():  # A stop came while it was being started.
                process.kill()
            with self.log.open("rb") as log:
                while process.returncode is None and not self.ready.is_set():
                    log.seek(offset)
                    if said := _READY.search(log.read()):
                        self.url = said[1].decode() if said[1] else None
                        self.ready.set()
                    await asyncio.sleep(0.05)
            return await process.wait()

    async def _bury(self, process: asyncio.subprocess.Process) -> None:
        self.url = None
        self._signal(signal.SIGKILL)
        await process.wait()
        self._process = None
