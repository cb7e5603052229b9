"""Ways for an attempt to fail, and how much of each may leave the worker."""

import signal
import traceback
from dataclasses import astuple, dataclass

from app.limits import OverLimit, excerpt
from app.protocol import ChildEnd


class JobError(Exception):
    """Fails the attempt with a text for the producer. With `fatal`, the job is not retried."""

    def __init__(self, message: str, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


class Snooze(BaseException):
    """Not an Exception, so that a handler's own `except Exception` lets it through."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class EndsAs(Exception):
    """Ends a hub job's attempt, and leaves it to the web to say what that means."""

    def __init__(self, outcome: ChildEnd) -> None:
        self.outcome = outcome


class ProgramFailed(Exception):
    """A program ended with a code other than 0. Minus N means that signal N killed it."""

    def __init__(self, code: int, output: str, fatal: bool) -> None:
        super().__init__(code, output, fatal)
        self.code, self.output, self.fatal = code, output, fatal

    def __str__(self) -> str:
        if self.code < 0:
            return f"{self.code} ({signal.strsignal(-self.code)})"
        return str(self.code)


@dataclass
class Failure(Exception):
    """An error sorted into what is safe to send and what is not."""

    public: str
    private: str
    fatal: bool
    snooze_s: float | None = None  # Set if the handler only asked to run again later.

    def __reduce__(self) -> tuple[type[Failure], tuple[object, ...]]:
        return Failure, astuple(self)

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        # A task group wraps the one error that matters.
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        match error:
            case Failure():
                return error
            case Snooze():
                return cls("", "", fatal=False, snooze_s=error.seconds)
            case JobError():
                cause = _story(error.__cause__) if error.__cause__ else ""
                return cls(str(error) or "JobError", cause, error.fatal)
            case ProgramFailed():
                return cls(f"ProgramFailed: {error}", error.output, error.fatal)
            case OverLimit():
                return cls(f"{type(error).__name__}: {error}", "", fatal=True)
        return cls(type(error).__name__, _story(error), fatal=False)

    def text(self, *, with_output: bool) -> str:
        return excerpt(f"{self.public}\n{self.private}".strip() if with_output else self.public)


def _story(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
