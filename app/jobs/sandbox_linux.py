"""`sandbox_linux.py SCRATCH READABLE... -- PROGRAM ARGUMENT...`: gives up rights, then becomes it.

Landlock limits the files, and seccomp the calls that Landlock does not cover. Neither needs root or
namespaces, which containers withhold. This runs before each program, so it imports little.
"""

import ctypes
import errno
import os
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << n for n in range(6))
_MAKE_DIR, _MAKE_FILE, _MOVE, _TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_WRITE = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _MOVE | _TRUNCATE
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_RIGHTS_IN_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # From version 5 there are 16.

_REFUSED = (
    *("connect", "io_uring_setup"),  # A ring can open sockets with no call that seccomp sees.
    *("setsid", "setpgid"),  # It must die with its process group.
    *("truncate", "truncate64", "setxattr", "lsetxattr", "fsetxattr"),
    *("removexattr", "lremovexattr", "fremovexattr"),
    *("add_key", "request_key", "keyctl", "shmget", "shmat", "msgget", "msgsnd", "msgrcv"),
)
# These report success and do nothing. LibreOffice will not start unless it can listen in /tmp, and
# Landlock cannot keep changes of mode, owner or time inside a folder.
_IGNORED = (
    *("bind", "listen", "chmod", "fchmod", "fchmodat", "chown", "lchown", "fchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
)
# openat2, fchmodat2, setxattrat, removexattrat: by number, as an older libseccomp lacks the names.
_ABSENT = (437, 452, 463, 466)


def _checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _words(*values: int) -> ctypes.Array[ctypes.c_uint64]:
    return (ctypes.c_uint64 * len(values))(*values)


def _limit_files(scratch: str, readable: list[str]) -> None:
    version = _checked(
        _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1),
        "it needs Linux 5.13 or later with Landlock turned on (in Docker, version 23 or later)",
    )
    known = (1 << _RIGHTS_IN_VERSION.get(version, 16)) - 1
    no_signals_out = 2 if version >= 6 else 0
    ruleset = _checked(
        _libc.syscall(_CREATE_RULESET, _words(known, 0, no_signals_out), ctypes.c_size_t(24), 0),
        "Landlock",
    )
    rights = dict.fromkeys(readable, _READ)
    rights[scratch] = rights[os.devnull] = _READ_FILE | _READ_DIR | _WRITE
    for path, allowed in rights.items():
        try:
            opened = os.open(path, os.O_PATH)
        except FileNotFoundError, PermissionError:
            continue
        allowed &= known if os.path.isdir(path) else known & _OF_A_FILE
        _checked(_libc.syscall(_ADD_RULE, ruleset, 1, _words(allowed, opened), 0), path)
        os.close(opened)
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0), "Landlock")


def _limit_calls() -> None:
    try:
        seccomp = ctypes.CDLL("libseccomp.so.2", use_errno=True)
    except OSError:
        raise OSError("it needs libseccomp; install it (Debian's libseccomp2)") from None
    allow, fail_with, differs, masked_equals = 0x7FFF0000, 0x50000, 1, 7
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(allow))

    def answer(call: str | int, code: int, *when: int) -> None:
        """`when` is an argument's position, a comparison, and its two operands."""
        if isinstance(call, str):
            call = seccomp.seccomp_syscall_resolve_name(call.encode())
        test = (when and _words(when[0] | when[1] << 32, *when[2:])) or None
        added = seccomp.seccomp_rule_add_array(rules, fail_with | code, call, bool(when), test)
        _checked(added, f"seccomp, call {call}")

    for calls, code in ((_REFUSED, errno.EACCES), (_IGNORED, 0), (_ABSENT, errno.ENOSYS)):
        for call in calls:
            answer(call, code)
    for call in ("socket", "socketpair"):
        answer(call, errno.EACCES, 0, differs, 1, 0)  # Any family but AF_UNIX.
        answer(call, errno.EACCES, 1, masked_equals, 2, 2)  # Datagrams need no `connect`.
    for call, flags in (("open", 1), ("openat", 2)):  # Before version 3, Landlock allows this.
        answer(call, errno.EACCES, flags, masked_equals, os.O_ACCMODE | os.O_TRUNC, os.O_TRUNC)
    _checked(seccomp.seccomp_load(rules), "seccomp")


def _give_up_privileges() -> None:
    no_new_privileges = 38
    _checked(_libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))), "prctl")
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    _checked(_libc.capget(header, sets), "capget")
    kept = sets[0] & 2  # Root may need CAP_DAC_OVERRIDE to reach its scratch folder.
    _checked(_libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)), "capset")


def main(scratch: str, *arguments: str) -> None:
    end = arguments.index("--")
    argv = arguments[end + 1 :]
    try:
        _give_up_privileges()
        _limit_calls()
        _limit_files(scratch, list(arguments[:end]))
        for ignored_by_python in (13, 25):  # SIGPIPE, SIGXFSZ
            _libc.signal(ignored_by_python, None)
        os.execv(argv[0], argv)
    except OSError as error:
        print(f"the sandbox cannot start {argv[0]}: {error}", file=sys.stderr)
        sys.exit(126)  # As a shell does for a program that it cannot run.


if __name__ == "__main__":
    main(*sys.argv[1:])
