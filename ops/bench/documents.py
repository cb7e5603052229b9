"""A 40-page PDF, every other page of it scanned: doc.index, and the script that it replaces."""

import functools
import os
import random
import runpy
import subprocess
import tempfile
import time
from pathlib import Path

from stack import HERE, Stack, new_stack
from workloads import Figures, expect

PAGES = 40
WORDS_A_PAGE = 350
# By path, since the tests' module has this one's name.
_maker = runpy.run_path(str(HERE.parent.parent / "tests/documents.py"))


@functools.cache
def _document() -> tuple[bytes, list[str]]:
    words, choose, page = _maker["LETTER"].split(), random.Random(1).choices, _maker["Page"]
    texts = [" ".join(choose(words, k=WORDS_A_PAGE)) for _ in range(PAGES)]
    pages = [
        page(picture=_maker["scan"](text, dpi=300)) if number % 2 else page(text)
        for number, text in enumerate(texts)
    ]
    return _maker["pdf"](*pages), texts


def _figures(seconds: float, pages: list[str]) -> Figures:
    expect("pages", len(pages), PAGES)
    scores = map(_maker["accuracy"], pages, _document()[1], strict=True)
    return {"seconds": seconds, "word_accuracy": sum(scores) / PAGES}


async def index_pdf(stack: Stack) -> Figures:
    """From the start of the upload until the job is done, on a worker that is already up."""
    client, (pdf, _) = stack.client, _document()
    async with stack.worker(os.cpu_count() or 1):
        await client.wait(await client.enqueue("noop"), timeout=30)
        started = time.perf_counter()
        file = await client.upload(pdf, name="forty.pdf")
        job_id = await client.enqueue("doc.index", {}, files={"source": file.id})
        job = await client.wait(job_id, timeout=600)
        seconds = time.perf_counter() - started
    if job.status != "done":
        raise RuntimeError(f"doc.index: {job.error}")
    expect("pages read by OCR", job.result["ocr_pages"], PAGES // 2)
    return _figures(seconds, job.result["text"].split("\f"))


def plain_script() -> Figures:
    """Rasterises every page, then runs tesseract on each in turn.

    On few cores tesseract's own threads slow it down, which would flatter doc.index.
    """
    env = {**os.environ, "OMP_THREAD_LIMIT": "1"}
    run = functools.partial(subprocess.run, check=True, capture_output=True, text=True, timeout=600)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "forty.pdf").write_bytes(_document()[0])
        started = time.perf_counter()
        run(["pdftoppm", "-r", "300", "forty.pdf", "page"], cwd=folder)
        pictures = sorted(Path(folder).glob("page-*"))
        pages = [run(["tesseract", picture, "-"], env=env).stdout for picture in pictures]
        return _figures(time.perf_counter() - started, pages)


async def beside_the_plain_script(dsn: str) -> Figures:
    async with new_stack(dsn) as stack:
        ours = await index_pdf(stack)
    plain = plain_script()
    return {
        "doc.index, s": ours["seconds"],
        "plain script, s": plain["seconds"],
        "times as fast": plain["seconds"] / ours["seconds"],
        "doc.index, words right in 1,000": 1000 * ours["word_accuracy"],
        "plain script, words right in 1,000": 1000 * plain["word_accuracy"],
    }
