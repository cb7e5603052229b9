"""Small asyncio helpers that both roles use."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any


async def wait_for(event: asyncio.Event, timeout_s: float | None) -> bool:
    """Whether the event was set in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


async def until(condition: Callable[[], object], timeout_s: float | None) -> None:
    """By polling, for the end of work that is being wound down. It gives up quietly."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(0.01)


async def first_of(*steps: Coroutine[Any, Any, object]) -> None:
    """Runs them together until one returns or raises, and cancels the rest."""
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


def reconnect_delays(longest_s: float) -> Iterator[float]:
    """Growing and jittered, so that those who lost a server together don't return together."""
    delay_s = 0.1
    while True:
        yield random.uniform(delay_s / 2, delay_s)
        delay_s = min(delay_s * 2, longest_s)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error as it is, so that callers can catch it."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        error = errors.exceptions[0]
        raise error from error.__cause__


async def each[T](items: Iterable[T], call: Callable[[T], Awaitable[object]], at_once: int) -> None:
    """Calls for every item, a few at a time, and stops at the first error."""
    left = iter(items)

    async def work(first: T) -> None:
        for item in itertools.chain([first], left):
            await call(item)

    async with task_group() as group:
        for first in itertools.islice(left, at_once):
            group.create_task(work(first))


@contextlib.asynccontextmanager
async def background(**loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs named loops beside the block. If one of them fails, so does the block."""
    async with task_group() as group:
        tasks = [group.create_task(loop, name=name) for name, loop in loops.items()]
        yield
        for task in tasks:
            task.cancel()
