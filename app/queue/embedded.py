"""Runs a private, durable Postgres for as long as this process needs it."""

import fcntl
import logging
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from app.errors import StartupError
from app.queue.postgres_binaries import RunAs, find_binaries

log = logging.getLogger(__name__)

LOCK_WAIT_S = 10.0  # The server of a process that was just killed may still be shutting down.
SLOW_START_S = 5.0
POLL_S = 0.02
RESTART_AFTER_S = 1.0
# Not under TMPDIR, which may be closed to the server's user, or too long for a socket's path.
SOCKETS_PREFIX = "/tmp/towline-pg-"
_URL = "postgresql://postgres@/postgres?host={}"

# Runs the server until a line, or the end of input, arrives: the kernel closes our end of the pipe
# however we die. SIGINT asks for a fast shutdown, and is repeated because a server ignores it
# in its first moments. The shell ends when the server does, and takes its watcher along.
SUPERVISOR = """
sockets=$1; shift
"$@" &
server=$!
{ (read -r _; while kill -INT $server; do sleep 0.1; done) <&9 2>/dev/null & } 9<&0
wait $server
rm -rf "$sockets"
trap '' TERM; kill 0; wait
"""


@contextmanager
def embedded_postgres(folder: Path) -> Iterator[str]:
    """Run a Postgres that keeps its data in `folder`, and yield its superuser's URL."""
    with ExitStack() as cleanup:
        try:
            sockets = _start(folder.absolute(), cleanup)
        except OSError as error:
            raise StartupError(
                f"The embedded Postgres in {folder} could not start: {error}. "
                "Check that this user can write there, or choose another STATE_DIR."
            ) from error
        yield _URL.format(sockets)


def url_if_running(folder: Path) -> str | None:
    """For a command beside the web that runs the server."""
    try:
        with suppress(FileNotFoundError), _opened(folder) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        if _status(folder / "data") == "ready":
            return _URL.format((folder / "data/postmaster.pid").read_text().splitlines()[4])
    except OSError as error:
        raise StartupError(f"STATE_DIR: {error}; run this as the web's user") from None
    return None


def _start(folder: Path, cleanup: ExitStack) -> str:
    """Returns the socket's folder, once the server accepts connections."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = cleanup.enter_context(_opened(folder))
    _take_lock(lock, folder)

    data = folder / "data"
    run_as = _server_user(data)
    major = int((data / "PG_VERSION").read_text()) if data.exists() else None
    binaries = find_binaries(major, run_as)
    log_file = _fresh_log(folder)
    if major is None:
        _create_cluster(binaries, data, run_as, lock, log_file)

    parent, prefix = os.path.split(SOCKETS_PREFIX)
    sockets = tempfile.mkdtemp(prefix=prefix, dir=parent)
    cleanup.callback(shutil.rmtree, sockets, ignore_errors=True)
    postgres = [str(binaries / "postgres"), "-k", sockets, "-c", "listen_addresses="]
    supervised = ["/bin/sh", "-c", SUPERVISOR, "towline-postgres", sockets, *postgres]

    def spawn() -> subprocess.Popen[bytes]:
        _forget_dead_server(data)
        _hand_over(sockets, run_as)
        return _spawn(supervised, data, run_as, lock, log_file)

    def respawn() -> subprocess.Popen[bytes]:
        shutil.rmtree(sockets, ignore_errors=True)
        os.mkdir(sockets, 0o700)  # It fails if someone else has taken the name.
        return spawn()

    supervisors = [spawn()]
    cleanup.callback(lambda: supervisors[0].communicate(b"\n"))
    _wait_until_ready(supervisors[0], data, log_file)
    stopping = threading.Event()
    keeper = threading.Thread(target=_keep_up, args=(supervisors, respawn, stopping), daemon=True)
    keeper.start()
    cleanup.callback(keeper.join)
    cleanup.callback(stopping.set)
    return sockets


def _keep_up(
    supervisors: list[subprocess.Popen[bytes]],
    respawn: Callable[[], subprocess.Popen[bytes]],
    stopping: threading.Event,
) -> None:
    while not stopping.wait(RESTART_AFTER_S):
        if supervisors[0].poll() is not None:
            log.warning("The embedded Postgres has died; starting it again")
            try:
                _stop_orphans(supervisors[0])
                supervisors[0] = respawn()
            except OSError as error:
                log.warning("The embedded Postgres could not start: %s", error)


def _stop_orphans(supervisor: subprocess.Popen[bytes]) -> None:
    """If only the supervisor was killed, its server is still running."""
    if supervisor.stdin:
        supervisor.stdin.close()
        supervisor.stdin = None
        deadline = time.monotonic() + LOCK_WAIT_S
        with suppress(ProcessLookupError):
            while time.monotonic() < deadline:
                os.killpg(supervisor.pid, signal.SIGINT)
                time.sleep(5 * POLL_S)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _take_lock(lock: int, folder: Path) -> None:
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            raise StartupError(
                f"Another process is using the embedded Postgres in {folder}. "
                "Stop it, or give this one its own STATE_DIR."
            )
        time.sleep(POLL_S)


def _server_user(data: Path) -> RunAs:
    """Postgres refuses to run as root, and as anyone but the owner of its data."""
    if os.geteuid() != 0:
        return {}
    if data.exists():
        owner = data.stat()
        if owner.st_uid == 0:
            raise StartupError(
                f"{data} belongs to root, and Postgres does not run as root. "
                f"Give it to another user: chown -R nobody: {data}"
            )
        return {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            user = pwd.getpwnam(name)
            return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    raise StartupError('Postgres does not run as root. Add a user named "postgres" to run it.')


def _hand_over(folder: Path | str, run_as: RunAs) -> None:
    if run_as:
        os.chown(folder, run_as["user"], run_as["group"])


def _fresh_log(folder: Path) -> Path:
    """Keeps the log of the previous run, which may explain a crash, and no older one."""
    log_file = folder / "postgres.log"
    with suppress(FileNotFoundError):
        log_file.replace(folder / "postgres.previous.log")
    log_file.touch(mode=0o600, exist_ok=False)
    return log_file


def _create_cluster(binaries: Path, data: Path, run_as: RunAs, lock: int, log_file: Path) -> None:
    """Built under another name, so that `data` is either whole or absent."""
    unfinished = data.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(mode=0o700)
    _hand_over(unfinished, run_as)
    # No password: the only way in is a socket in a private folder.
    options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
    with _spawn([str(binaries / "initdb"), *options], unfinished, run_as, lock, log_file) as initdb:
        if initdb.wait() != 0:
            raise _failure("could not be created", log_file)
    unfinished.rename(data)
    with _opened(data.parent) as parent:
        os.fsync(parent)  # Or a power cut could undo the rename, and the next start delete it all.


def _spawn(
    command: list[str], data: Path, run_as: RunAs, lock: int, log_file: Path
) -> subprocess.Popen[bytes]:
    # Our tokens stay out of the server. PGPORT names the socket, for clients too. Without a valid
    # locale, Postgres does not start on macOS.
    env = {name: os.environ[name] for name in ("PATH", "PGPORT") if name in os.environ}
    with _opened(data) as descriptor, log_file.open("ab") as output:
        # The server's user may be unable to walk to its data, as under /root. A descriptor
        # leads straight there, with no permission loosened on the way.
        path = f"/proc/self/fd/{descriptor}" if run_as else str(data)
        return subprocess.Popen(
            [*command, "-D", path],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd="/",
            env={**env, "LC_ALL": "C"},
            pass_fds=(descriptor, lock),  # So the lock lasts until the last of them has ended.
            start_new_session=True,  # Ctrl-C must not stop the database before its clients.
            **run_as,
        )


def _status(data: Path) -> str | None:
    """What a server that this module started last said of itself: "starting", "ready"..."""
    with suppress(FileNotFoundError):
        match (data / "postmaster.pid").read_text(errors="replace").splitlines():
            case [_, _, _, _, sockets, _, _, status, *_] if sockets.startswith(SOCKETS_PREFIX):
                return status.strip()
    return None


def _forget_dead_server(data: Path) -> None:
    # We hold the lock, so no server of ours is alive. After a reboot its process id may belong to
    # something else, which Postgres would take for a running server.
    if _status(data) is not None:
        (data / "postmaster.pid").unlink()


def _wait_until_ready(supervisor: subprocess.Popen[bytes], data: Path, log_file: Path) -> None:
    """Has no deadline: giving up on a long crash recovery would only make it begin again."""
    warn_at = time.monotonic() + SLOW_START_S
    while _status(data) != "ready":
        if supervisor.poll() is not None:
            raise _failure("did not start", log_file)
        if time.monotonic() > warn_at:
            log.warning("Still waiting for the embedded Postgres to start; see %s", log_file)
            warn_at = float("inf")
        time.sleep(POLL_S)


def _failure(what: str, log_file: Path) -> StartupError:
    tail = "\n".join(log_file.read_text(errors="replace").strip().splitlines()[-15:])
    return StartupError(
        f"The embedded Postgres {what}. The end of {log_file}:\n{tail}\n"
        "Mend that and start again, or set DATABASE_URL to another server's URL."
    )
