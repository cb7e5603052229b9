"""Saving outputs in a folder. Their names are untrusted, and nothing is ever overwritten."""

import functools
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from app.commands.base import Exit, Failure
from app.printable import printable

_STEM_BYTES, _SUFFIX_BYTES = 200, 20  # With a number, within the usual 255.


def prepare(folder: Path) -> None:
    """Before any work is done, so that a mistake costs none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Failure(f"--out: cannot write in {folder} ({error.strerror})", Exit.USAGE) from None


def safe_name(name: str) -> str:
    """One plain part of a path: not hidden, and not to be taken for an option."""
    plain = "".join(c if printable(c) == c else "_" for c in name)
    plain = re.sub(r'[/\\:*?"<>|]', "_", plain).lstrip(".- ").rstrip(". ") or "file"
    stem, suffix = os.path.splitext(plain)
    if len(suffix.encode()) > _SUFFIX_BYTES:
        stem, suffix = plain, ""
    return stem.encode()[:_STEM_BYTES].decode(errors="ignore") + suffix


def reserve(wanted: Path) -> Path:
    """Makes an empty file. The file system judges what is taken: it may ignore case."""
    candidates = _numbered(wanted)
    while True:
        try:
            (path := next(candidates)).touch(exist_ok=False)
        except FileExistsError:
            continue
        return path


@functools.cache  # So that a thousand of one name don't each start from 2.
def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
