"""Confining a program to its attempt's scratch folder."""

from collections.abc import Sequence
from pathlib import Path


def why_unavailable() -> str | None:
    return "this machine has no way to confine its programs"


def confined(argv: Sequence[str], scratch: Path) -> list[str]:
    raise RuntimeError(why_unavailable())
