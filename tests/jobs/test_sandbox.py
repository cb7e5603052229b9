"""Each guard is tried without the sandbox too, which shows that it is the sandbox that refuses."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from app.jobs import sandbox


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "a scratch").mkdir()
    return tmp_path / "a scratch"


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("swordfish")
    return tmp_path / "secret"


def start(scratch, *argv, confined=True):
    argv = [str(part) for part in argv]
    argv = sandbox.confined(argv, scratch) if confined else argv
    return subprocess.run(argv, cwd=scratch, capture_output=True, text=True, timeout=20)


def assert_refused(scratch, code):
    argv = (sys.executable, "-I", "-c", f"import os; from socket import *; {code}")
    assert "PermissionError" in start(scratch, *argv).stderr
    assert start(scratch, *argv, confined=False).stderr == ""


def program_in(prefix):
    (prefix / "bin").mkdir(parents=True)
    return shutil.copy(shutil.which("cat"), prefix / "bin")


def planted(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("planted")
    return path


def test_a_program_works_in_its_scratch_folder(scratch):
    script = "mkdir d && echo hello > a && mv a d/b && cat d/b && rm -r d 2>/dev/null; exit 7"
    done = start(scratch, "/bin/sh", "-c", script)
    assert (done.returncode, done.stdout, done.stderr) == (7, "hello\n", "")
    assert sandbox.why_unavailable() is None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_end_it_as_they_would_outside(scratch, number):
    assert start(scratch, "/bin/sh", "-c", f"kill -{number:d} $$").returncode == -number


@pytest.mark.parametrize(
    "code",
    [
        "open(SECRET)",
        "open(SECRET, 'a')",
        "open(SECRET + '.new', 'w')",
        "os.listdir('..')",
        "os.remove(SECRET)",
        "os.truncate(SECRET, 0)",
        "os.symlink(SECRET, 'link')",
        "os.fork() or os.setsid()",
    ],
)
def test_it_cannot_leave_its_folder_or_its_process_group(scratch, secret, code):
    assert_refused(scratch, code.replace("SECRET", repr(str(secret))))


def test_it_cannot_link_to_a_file_outside_or_change_its_mode(scratch, secret):
    secret.chmod(0o600)
    argv = ("/bin/sh", "-c", 'chmod 644 "$0"; ln "$0" link; cat link', secret)
    assert (start(scratch, *argv).stdout, secret.stat().st_mode & 0o777) == ("", 0o600)
    assert start(scratch, *argv, confined=False).stdout == "swordfish"
    assert secret.stat().st_mode & 0o777 == 0o644


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
def test_it_cannot_read_the_environment_of_another_process(scratch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TOKEN": "made up"}) as other:
        assert_refused(scratch, f"open('/proc/{other.pid}/environ').read()")


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_it_cannot_reach_a_listener(scratch, monkeypatch, family, kind):
    monkeypatch.chdir(scratch)  # A Unix socket's path must be short.
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else "../socket")
        address = repr(listener.getsockname())
        if kind == "SOCK_STREAM":
            listener.listen()
        call = f"connect({address})" if kind == "SOCK_STREAM" else f"sendto(b'x', {address})"
        assert_refused(scratch, f"socket({family}, {kind}).{call}")


def test_a_program_reads_what_was_installed_with_it_and_no_more(scratch, tmp_path):
    cat = program_in(tmp_path / "opt")
    assert start(scratch, cat, planted(tmp_path / "opt/share/data")).stdout == "planted"
    assert "denied" in start(scratch, cat, planted(tmp_path / "opt/src/app/.env")).stderr


def test_a_program_in_a_home_folder_does_not_open_it(scratch, tmp_path, monkeypatch):
    cat, keys = program_in(tmp_path / "me/.local"), planted(tmp_path / "me/.local/share/keys")
    assert start(scratch, cat, keys).stdout == "planted"
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    assert "denied" in start(scratch, cat, keys).stderr


def test_the_workers_own_folders_stay_closed_inside_a_prefix(scratch, tmp_path, monkeypatch):
    cat, share = program_in(tmp_path / "opt"), tmp_path / "opt/share"
    files = [planted(share / name) for name in ("data", "app/.env", "state/scratch/1/input")]
    assert start(scratch, cat, *files).stdout == "planted" * 3
    monkeypatch.chdir(share / "app")
    os.mkdir(share / "state/scratch/2")
    assert start(share / "state/scratch/2", cat, *files).stdout == "planted"


def test_a_machine_that_cannot_confine_says_why_and_runs_nothing(scratch, tmp_path, monkeypatch):
    launcher = tmp_path / "launcher.py"
    with open(sandbox._LAUNCHER) as original:  # A call that no kernel has stands in for Landlock.
        launcher.write_text(original.read().replace("= 444,", "= 9999,"))
    monkeypatch.setattr(sandbox, "_LAUNCHER", str(launcher))
    assert "Linux 5.13 or later" in sandbox.why_unavailable.__wrapped__()
    done = start(scratch, "/bin/sh", "-c", "echo ran")
    assert (done.returncode, done.stdout) == (126, "")
