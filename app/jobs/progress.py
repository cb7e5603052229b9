"""What running jobs have said about their progress, until it is sent."""

import asyncio

from app.protocol import AttemptId
from app.wire import Progress


class ProgressBoard:
    def __init__(self) -> None:
        self._latest: dict[AttemptId, Progress] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._news = asyncio.Event()

    def say(self, attempt: AttemptId, progress: Progress) -> None:
        """From any thread, as often as it likes: only the latest is kept."""
        is_news = attempt not in self._latest
        self._latest[attempt] = progress
        if is_news and self._loop:
            self._loop.call_soon_threadsafe(self._news.set)

    async def wait(self) -> None:
        self._loop = asyncio.get_running_loop()
        while not self._latest:
            self._news.clear()
            await self._news.wait()

    def take(self) -> dict[AttemptId, Progress]:
        latest, self._latest = self._latest, {}
        return latest.copy()

    def put_back(self, unsent: dict[AttemptId, Progress]) -> None:
        self._latest = unsent | self._latest
