"""Tesseract, on one page's picture."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path

from app.jobs.context import Context
from app.jobs.worker_faults import check_machine, not_installed

MAX_PIXELS = 36_000_000  # A2 at 300 dpi.
MAX_SIDE = 30_000  # Tesseract's coordinates have 16 bits.
_SURE = 70  # Of 100. Text that is upside down or on its side scores under 50.


class Ocr:
    """For one job. `pages` counts those that it has read."""

    def __init__(self, ctx: Context, languages: Sequence[str]) -> None:
        self.pages = 0
        self._ctx = ctx
        self._languages = languages
        self._installed: list[str] = []

    async def read(self, picture: Path) -> str:
        """Takes a PGM file, and removes it. An empty page needs no Tesseract."""
        try:
            if await asyncio.to_thread(_is_blank, picture):
                return ""
            await self._check_languages()
            self.pages += 1
            confidence, text = await self._recognise(picture, find_top=False)
            # Finding which way is up costs as much again, so only doubtful pages pay for it.
            if confidence < _SURE and "osd" in self._installed:
                _, text = max((confidence, text), await self._recognise(picture, find_top=True))
            # It writes the Thai vowel SARA AM in two parts, which no search would match.
            return text.replace("\u0e4d\u0e32", "\u0e33")
        finally:
            picture.unlink()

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

    async def _recognise(self, picture: Path, *, find_top: bool) -> tuple[float, str]:
        done = await self._ctx.run(
            *("tesseract", picture, picture, "-l", "+".join(self._languages)),
            *("--psm", "1" if find_top else "3"),
            *("-c", "tessedit_create_txt=1", "-c", "tessedit_create_tsv=1"),
            *("-c", "preserve_interword_spaces=1"),  # Or Thai gets a space after every letter.
            # Or the marks above a line of Thai are taken for a line of their own.
            *(("-c", "textord_min_linesize=2.5") if "tha" in self._languages else ()),
            env={"OMP_THREAD_LIMIT": "1"},  # Its own threads slow it down beside other pages'.
            check=False,
        )
        check_machine(self._ctx.scratch, "tesseract", done, failed=done.code != 0)
        table, text = (Path(f"{picture}.{it}").read_text("utf-8") for it in ("tsv", "txt"))
        scores = [float(score) for score in re.findall(r"(?m)^5\t.*\t([\d.]+)\t\S+$", table)]
        return sum(scores) / max(len(scores), 1), re.sub(" +", " ", text).strip()


def _is_blank(picture: Path) -> bool:
    pixels = picture.read_bytes().split(b"\n", 3)[3]
    return pixels.count(pixels[:1]) == len(pixels)
