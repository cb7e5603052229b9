"""What a handler on the web is given. Workers load job files too, so this is only its outline."""

from typing import Any, NoReturn, Protocol, Unpack

from app.wire import Job, JobOptions


class Transaction(Protocol):
    """asyncpg's methods of the same names. The first call begins it."""

    async def execute(self, query: str, *arguments: object) -> str: ...

    async def executemany(self, query: str, rows: Any) -> None: ...

    async def fetch(self, query: str, *arguments: object) -> list[Any]: ...

    async def fetchrow(self, query: str, *arguments: object) -> Any: ...

    async def fetchval(self, query: str, *arguments: object) -> Any: ...


class WebContext(Protocol):
    """What `send`, `enqueue` and `db` do commits with the job's completion, or not at all."""

    @property
    def job_id(self) -> int: ...

    @property
    def type(self) -> str: ...

    @property
    def attempt(self) -> int: ...

    @property
    def queue(self) -> str: ...

    @property
    def group(self) -> str | None: ...

    @property
    def input_names(self) -> dict[str, str]: ...

    @property
    def job(self) -> Job:
        """In a decision: the job that it is about, as that was when it ended."""

    @property
    def db(self) -> Transaction:
        """A short transaction on the web's own database."""

    async def send(self, destination: str, body: object, *, delay: float | None = None) -> None:
        """Queues a delivery of `body`, as JSON."""

    async def enqueue(self, type: str, payload: Any = None, **options: Unpack[JobOptions]) -> None:
        """Queues a job."""

    async def read(self, role: str) -> bytes:
        """One of its inputs; in a decision, an output or an input of the job that it is about."""

    async def store(self, content: bytes, name: str) -> str:
        """Stores a file, and returns the id to give in a job's `files`."""

    def snooze(self, seconds: float) -> NoReturn:
        """Ends the attempt unspent, and has the job run again after that long."""
