"""Changes to the disk that outlast a power cut."""

import os
from pathlib import Path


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
