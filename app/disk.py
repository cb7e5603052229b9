"""The disk: how much room it has, and changes to it that outlast a power cut."""

import errno
import os
from pathlib import Path

from app.limits import MIB

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_RESERVE_BYTES = 256 * MIB


def spare_bytes(folder: Path) -> int:
    """What is free beyond a reserve, which lets running jobs end and their results be kept."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return _RESERVE_BYTES  # Whatever is wrong, it is not that the disk is full.
    return disk.f_bavail * disk.f_frsize - min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 20)


def sync(path: Path) -> None:
    """For a folder, this makes the names in it durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folders(folder: Path, mode: int = 0o777) -> None:
    """`mode` is for the last of them."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)
