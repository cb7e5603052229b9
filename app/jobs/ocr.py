"""Tesseract, on one page's picture."""

import asyncio
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from app.jobs.context import Argument, Context
from app.jobs.failures import JobError
from app.jobs.file_kinds import damaged
from app.jobs.worker_faults import check_machine, not_installed

MAX_PIXELS = 36_000_000  # A2 at 300 dpi.
MAX_SIDE = 30_000  # Tesseract's coordinates have 16 bits.
_SURE = 60  # Of 100. Text that is upside down, or in another script, scores under 50.
_CLEAN = 90  # A slant of five degrees loses whole lines, and shows only as a mean below this.
_MAX_UNSURE_WORDS = 0.2
_MAX_GUESSED_LANGUAGES = 5  # Each slows it down.


class _Reading(NamedTuple):
    text: str
    scores: list[list[float]]  # For each line, those of its words.
    guessed: bool = False  # The language was.

    @property
    def worth(self) -> float:
        return sum(score - _SURE for line in self.scores for score in line)

    @property
    def unsure(self) -> bool:
        doubts = [score < _SURE for line in self.scores for score in line]
        return self.guessed or sum(doubts) > _MAX_UNSURE_WORDS * len(doubts)


class Ocr:
    """For one job. `pages` counts those that it has read, and `unsure` names the doubtful ones."""

    def __init__(self, ctx: Context, languages: Sequence[str] | None) -> None:
        self.pages = 0
        self.unsure: list[int] = []
        self._ctx = ctx
        self._may_guess = not languages
        self._languages = languages or ["eng"]
        self._installed: list[str] = []

    async def read(self, number: int, picture: Path, layer: str = "") -> str:
        """Takes a PGM file, and removes it. A text layer is exact, so OCR only adds to it."""
        try:
            if await asyncio.to_thread(_is_blank, picture):
                return layer
            await self._check_languages()
            reading = await self._best_reading(picture)
        finally:
            picture.unlink()
        if reading.unsure or not (reading.text or layer):
            self.unsure.append(number)
        added = _beyond(layer, reading) if layer else reading.text
        self.pages += bool(added or not layer)
        return f"{layer}\n\n{added}".strip()

    async def _best_reading(self, picture: Path) -> _Reading:
        """Each remedy costs as much again, so only doubtful pages pay for them."""
        languages = self._languages
        best = await self._recognise(picture, languages)

        async def again(languages: Sequence[str], find_top: bool = False) -> _Reading:
            other = await self._recognise(picture, languages, find_top)
            return max(best, other, key=lambda it: (bool(it.text), it.worth))

        mean = fmean([score for line in best.scores for score in line] or [0])
        if mean < _CLEAN and int(await pillow(self._ctx, "--level", picture)):
            best = await again(languages)
        if best.unsure and "osd" in self._installed:
            best = await again(languages, find_top=True)
        others = [name for name in self._installed if name not in (*languages, "osd")]
        if best.unsure and self._may_guess and 0 < len(others) <= _MAX_GUESSED_LANGUAGES:
            best = await again([*languages, *others], find_top="osd" in self._installed)
            return best._replace(guessed=True)
        return best

    async def _check_languages(self) -> None:
        """Tesseract itself goes on without a language, as long as it has one of the others."""
        if not self._installed:
            try:
                listed = await self._ctx.run("tesseract", "--list-langs")
            except FileNotFoundError:
                raise not_installed("OCR by Tesseract", "tesseract-ocr") from None
            self._installed = listed.stdout.splitlines()[1:]
        for language in self._languages:
            if language not in self._installed:
                has = ", ".join(name for name in self._installed if name != "osd") or "none"
                package = f"tesseract-ocr-{language.lower().replace('_', '-').replace('/', '-')}"
                raise not_installed(
                    f"the OCR language {language}", f"{package}, or ask for one that it has: {has}"
                )

    async def _recognise(
        self, picture: Path, languages: Sequence[str], find_top: bool = False
    ) -> _Reading:
        done = await self._ctx.run(
            *("tesseract", picture, picture, "-l", "+".join(languages)),
            *("--psm", "1" if find_top else "3"),
            *("-c", "tessedit_create_txt=1", "-c", "tessedit_create_tsv=1"),
            *("-c", "preserve_interword_spaces=1"),  # Or Thai gets a space after every letter.
            # Or the marks above a line of Thai are taken for a line of their own.
            *(("-c", "textord_min_linesize=2.5") if "tha" in languages else ()),
            env={"OMP_THREAD_LIMIT": "1"},  # Its own threads slow it down beside other pages'.
            check=False,
        )
        check_machine(self._ctx.scratch, "tesseract", done, failed=done.code != 0)
        table, text = (Path(f"{picture}.{it}").read_text("utf-8") for it in ("tsv", "txt"))
        lines: dict[str, list[float]] = {}
        for line, score in re.findall(r"(?m)^5((?:\t\d+){4})\t.*\t([\d.]+)\t *\S.*$", table):
            lines.setdefault(line, []).append(float(score))
        # It writes the Thai vowel SARA AM in two parts, which no search would match.
        text = re.sub(" +", " ", text).strip().replace("\u0e4d\u0e32", "\u0e33")
        return _Reading(text, list(lines.values()))


def _beyond(layer: str, reading: _Reading) -> str:
    """The lines that the layer lacks, less the noise that OCR makes of photos and drawings."""
    known = re.findall(r"\w+", layer.casefold())
    words, letters = set(known), "".join(known)
    lines = [line for line in reading.text.splitlines() if line.strip()]
    new = []
    for line, scores in zip(lines, reading.scores + [[_SURE]] * len(lines), strict=False):
        seen = re.findall(r"\w+", line.casefold())
        if fmean(scores) >= _SURE and not (words.issuperset(seen) or "".join(seen) in letters):
            new.append(line)
    return "\n".join(new)


async def pillow(ctx: Context, *arguments: Argument) -> str:
    """The program goes on stdin, because the sandbox does not show the folder that it is in."""
    library = importlib.util.find_spec("PIL")
    assert library and library.origin
    done = await ctx.run(
        *(sys.executable, "-P", "-S", "-", *arguments),
        stdin=Path(__file__).with_name("image_program.py").read_bytes(),
        env={"PYTHONPATH": str(Path(library.origin).parent.parent)},
        check=False,
    )
    check_machine(ctx.scratch, "the image decoder", done, failed=done.code != 0)
    if done.stdout == "too large\n":
        raise JobError("the image has over 250 megapixels; scale it down", fatal=True)
    if done.stdout == "damaged\n":
        raise damaged("image")
    return done.stdout


def _is_blank(picture: Path) -> bool:
    pixels = picture.read_bytes().split(b"\n", 3)[3]
    return pixels.count(pixels[:1]) == len(pixels)
