"""What work is. Job files import these names."""

from app.jobs.context import BlockingContext, Context
from app.jobs.decorators import job, on_done, on_failed
from app.jobs.failures import JobError, ProgramFailed
from app.jobs.process import Finished
from app.jobs.web_context import WebContext

__all__ = [
    "BlockingContext",
    "Context",
    "Finished",
    "JobError",
    "ProgramFailed",
    "WebContext",
    "job",
    "on_done",
    "on_failed",
]
