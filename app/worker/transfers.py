"""What fetching inputs and storing outputs have in common."""

import logging
from collections.abc import Callable

from app.jobs.progress import ProgressBoard
from app.protocol import AttemptId
from app.transfer import TransferError
from app.transport import Refused
from app.wire import Progress

log = logging.getLogger("towline.worker")
FILES_AT_ONCE = 4


def cause(error: Exception) -> str:
    """Without a path or a signed URL, since the producer sees it."""
    if isinstance(error, Refused) and error.status == 413 and error.code != "too_large":
        return "a proxy answered 413; raise its limit for a body (client_max_body_size in nginx)"
    if isinstance(error, Refused | TransferError):
        return str(error)
    return getattr(error, "strerror", None) or type(error).__name__


def telling(board: ProgressBoard, attempt: AttemptId, doing: str) -> Callable[[Exception], None]:
    """Says each new trouble once, in the log and on the job."""
    said = ""

    def tell(error: Exception) -> None:
        nonlocal said
        if said != (said := f"{doing}, and trying again after: {cause(error)}"):
            log.warning("job %d: %s", attempt[0], said)
            board.say(attempt, Progress(message=said))

    return tell
