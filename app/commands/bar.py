"""A progress bar on stderr, if that is a terminal, with lines printed above it."""

import os
import sys
import time
import unicodedata
from typing import Self

import click

from app.printable import printable

_CELLS = 20
_REDRAW_S = 0.1


class Bar:
    def __init__(self) -> None:
        self.visible = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._drawn_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()

    def show(self, fraction: float | None, text: str) -> None:
        if not self.visible or time.monotonic() < self._drawn_at + _REDRAW_S:
            return
        self._drawn_at = time.monotonic()
        if fraction is not None:
            fraction = min(fraction, 1)
            text = f"[{'#' * int(fraction * _CELLS):-<{_CELLS}}] {int(fraction * 100):3}% {text}"
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        click.echo(f"\r{_cut(printable(text), columns - 1)}\x1b[K", err=True, nl=False)

    def clear(self) -> None:
        if self._drawn_at:
            self._drawn_at = 0
            click.echo("\r\x1b[K", err=True, nl=False)

    def say(self, text: str, *, err: bool = True) -> None:
        self.clear()
        click.echo(printable(text, keep="\n\t"), err=err)


def _cut(text: str, columns: int) -> str:
    """A line that wrapped could not be drawn over."""
    for index, character in enumerate(text):
        columns -= 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if columns < 0:
            return text[:index]
    return text
