"""The process that runs plain `def` handlers, one job after another, for child_pool.py."""

import contextlib
import os
import pickle
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import msgspec

from app.errors import StartupError
from app.jobs.child_pool import LENGTH_BYTES, frame
from app.jobs.context import BlockingContext
from app.jobs.decorators import Definition
from app.jobs.failures import Failure, JobError
from app.jobs.python_jobs import import_definitions
from app.jobs.values import decode_payload, encode_result
from app.logs import log_to_stderr
from app.protocol import ClaimedJob


class _Worker:
    """The socket to the worker. It arrives as stdin, where a handler must not read from it."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        self._socket.setblocking(True)
        self._stream = self._socket.makefile("rb")
        self._one_question = threading.Lock()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)

    def send(self, kind: str, body: object) -> None:
        self._socket.sendall(frame((kind, body)))

    def receive(self) -> Any:
        return pickle.loads(self._stream.read(int.from_bytes(self._stream.read(LENGTH_BYTES))))

    def ask(self, member: str, *arguments: object, **options: object) -> Any:
        with self._one_question:
            self.send("ask", (member, arguments, options))
            answer = self.receive()
        if isinstance(answer, Exception):
            raise answer
        return answer


def _definitions(file: str) -> dict[str, Definition]:
    try:
        return {found.name: found for found in import_definitions(Path(file))}
    except StartupError as error:
        raise JobError(
            f"{Path(file).name} could not be imported in the handler's process; "
            "if it reads environment variables, list them in the job's `pass_env`"
        ) from error


def serve(file: str, log_format: str) -> None:
    log_to_stderr(log_format)
    worker = _Worker()
    while True:
        job = msgspec.json.decode(worker.receive(), type=ClaimedJob)
        os.environ["TOWLINE_JOB_ID"] = str(job.job_id)
        try:
            found = _definitions(file)[job.type]
            payload = decode_payload(job.payload, found.payload_type)
            value = found.function(BlockingContext(job, worker.ask), payload)
            result = bytes(encode_result(value))
        except BaseException as error:
            worker.send("failed", Failure.of(error))
        else:
            worker.send("done", result)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # The worker has gone.
        serve(*sys.argv[1:])
