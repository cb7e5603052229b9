"""One log format for the roles and for handlers' processes: text or JSON, with secrets hidden."""

import logging
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

from app.printable import printable

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|_KEY$")
_SHORTEST_SECRET = 8  # A shorter one would match ordinary words.
_AFTER_A_LEAD_IN = re.compile(
    r"""(
        (?<=://)[^\s/:@]{0,200}:(?=[^\s/]{1,500}@)  # A password in a URL.
    )[^\s/]+(?=@) | (
        X-Amz-(?:Signature|Credential|Security-Token)= | \bBearer[ ]
    )[^\s&'"]+ | (
        ^DETAIL:[ ][ ]  # Postgres quotes the row that it refuses, and asyncpg the argument.
    )(?s:.*) | (query[ ]argument[ ]\$\d+).*""",
    re.VERBOSE | re.MULTILINE,
)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, environment: Mapping[str, str]) -> None:
        super().__init__()
        self._as_json = as_json
        secrets = {text.strip() for name, text in environment.items() if _SECRET_NAME.search(name)}
        long_enough = (one for one in secrets if len(one) >= _SHORTEST_SECRET)
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        if record.exc_info:
            text += f"\n{self.formatException(record.exc_info)}"
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        text = _AFTER_A_LEAD_IN.sub(rf"\1\2\3\4{HIDDEN}", text.replace("\r\n", "\n"))
        text = printable(text, keep="\n\t")
        if not self._as_json:
            # Indented, so that a program's output cannot pass for a line of ours.
            return f"{self.formatTime(record)} {record.levelname} {text}".replace("\n", "\n  ")
        message, _, detail = text.partition("\n")
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "job_id": _job_id(record),
            "message": message,
            "detail": detail or None,
        }
        return msgspec.json.encode({k: v for k, v in fields.items() if v is not None}).decode()


def _job_id(record: logging.LogRecord) -> object:
    """Each of our messages about one job begins with it. A handler's process runs one at a time."""
    if str(record.msg).startswith("job %d") and isinstance(record.args, tuple) and record.args:
        return record.args[0]
    running = os.environ.get("TOWLINE_JOB_ID", "")
    return int(running) if running.isdecimal() else None


def log_to_stderr(log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json", os.environ))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
