"""The text of each page of a PDF or an image: its text layer if it has one, and OCR if not."""

import asyncio
import importlib.util
import re
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from app.jobs.context import Argument, Context
from app.jobs.failures import JobError
from app.jobs.file_kinds import damaged, encrypted
from app.jobs.ocr import MAX_PIXELS, MAX_SIDE, Ocr
from app.jobs.worker_faults import check_machine

MAX_PAGES = 20_000
_MAX_LAYER_BYTES = 128 * 2**20
_DPI = 300
# A scan's text layer may be only a stamp, a page number or a watermark. So a page is read by OCR
# too if it has fewer characters than this, and pictures cover this much of it.
_STAMP_CHARACTERS = 300
_SCAN_COVERS = 0.25
_THAI = r"[\u0e01-\u0e3a]"
_UNREADABLE = r"[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]"


async def of_pdf(ctx: Context, pdf: Path, ocr: Ocr) -> list[str]:
    sizes = await _page_sizes(ctx, pdf)
    layers = await _text_layers(ctx, pdf, len(sizes))

    async def read(number: int) -> str:
        layer, (width, height) = layers[number - 1].strip(), sizes[number - 1]
        only = ("-f", str(number), "-l", str(number))
        characters = len("".join(layer.split()))
        if len(re.findall(_UNREADABLE, layer)) * 2 >= characters:  # None, or a font has no map.
            layer = ""
        elif (
            characters >= _STAMP_CHARACTERS
            or await _picture_area(ctx, pdf, only) < _SCAN_COVERS * width * height
        ):
            return layer
        dpi = min(_DPI, (MAX_PIXELS / (width * height)) ** 0.5, MAX_SIDE / max(width, height))
        picture = ctx.scratch / f"page-{number}"
        options = ("-r", f"{dpi:f}", "-gray", "-cropbox", "-singlefile")
        await _poppler(ctx, "pdftoppm", *only, *options, pdf, picture)
        return _merged(await ocr.read(picture.with_suffix(".pgm")), layer)

    return await _each_page(ctx, len(sizes), read)


async def of_image(ctx: Context, image: Path, ocr: Ocr) -> list[str]:
    async def read(number: int) -> str:
        picture = ctx.scratch / f"page-{number}.pgm"
        await _pillow(ctx, image, *map(str, (number, MAX_PIXELS, MAX_SIDE)), picture)
        return await ocr.read(picture)

    return await _each_page(ctx, _within_limit(int(await _pillow(ctx, image))), read)


async def _each_page(ctx: Context, count: int, read: Callable[[int], Awaitable[str]]) -> list[str]:
    """As many at once as the job has cores, which changes as other jobs start and end."""
    texts = [""] * count
    started = finished = 0
    one_finished = asyncio.Event()

    async def fill(number: int) -> None:
        nonlocal finished
        texts[number - 1] = await read(number)
        finished += 1
        ctx.progress(finished / count, f"{finished} of {count} pages")
        one_finished.set()

    try:
        async with asyncio.TaskGroup() as tasks:
            while started < count:
                if started - finished < ctx.cores:
                    started += 1
                    tasks.create_task(fill(started))
                else:
                    one_finished.clear()
                    await one_finished.wait()
    except ExceptionGroup as errors:  # Pages often fail together, and for one reason.
        first = errors.exceptions[0]
        raise first from first.__cause__
    return texts


def _within_limit(pages: int) -> int:
    if pages > MAX_PAGES:
        raise JobError(f"the file has over {MAX_PAGES:,} pages; split it", fatal=True)
    return pages


def _merged(seen: str, layer: str) -> str:
    """The layer is exact, so whatever OCR missed or misread of it is added."""
    known = "".join(seen.split())
    missed = [line for line in layer.splitlines() if "".join(line.split()) not in known]
    return "\n".join([seen, *missed]).strip()


async def _page_sizes(ctx: Context, pdf: Path) -> list[tuple[float, float]]:
    """In inches."""
    info = await _poppler(ctx, "pdfinfo", "-l", str(MAX_PAGES), pdf)
    # The last such line, since the title comes before it and can hold anything.
    count, _, rest = info.rpartition("\nPages:")[2].partition("\n")
    sizes = re.findall(r"(?m)^Page +\d+ size: +(\S+) x (\S+) pts", rest)
    if not sizes or len(sizes) != _within_limit(int(count)):
        raise damaged("PDF")
    return [(max(float(width), 1) / 72, max(float(height), 1) / 72) for width, height in sizes]


async def _text_layers(ctx: Context, pdf: Path, count: int) -> list[str]:
    layers = await _pdftotext(ctx, pdf, count)
    if not any(re.search(_THAI, layer) for layer in layers):
        return layers
    # Sorted by position, Thai loses its stacked marks to other lines. As it was drawn, it is whole.
    drawn = await _pdftotext(ctx, pdf, count, "-raw")
    return [raw if re.search(_THAI, raw) else it for it, raw in zip(layers, drawn, strict=True)]


async def _pdftotext(ctx: Context, pdf: Path, count: int, *options: str) -> list[str]:
    file = ctx.scratch / "layers.txt"
    await _poppler(ctx, "pdftotext", *options, pdf, file)
    if file.stat().st_size > _MAX_LAYER_BYTES:
        raise JobError(
            f"the PDF has over {_MAX_LAYER_BYTES >> 20} MiB of text; split it", fatal=True
        )
    layers = file.read_text("utf-8", errors="replace").split("\f")[:-1]
    if len(layers) == count:
        return layers
    # A page's own text has a form feed in it.
    layers = [
        await _poppler(ctx, "pdftotext", *options, "-f", page, "-l", page, pdf, "-")
        for page in map(str, range(1, count + 1))
    ]
    return [layer.replace("\f", " ") for layer in layers]


async def _picture_area(ctx: Context, pdf: Path, only: tuple[str, ...]) -> float:
    """In square inches. Scanners cut a page into strips, so its pictures are added up."""
    listed = await _poppler(ctx, "pdfimages", "-list", *only, pdf)
    rows = (line.split() for line in listed.splitlines()[2:])
    return sum(
        int(row[3]) / max(float(row[-4]), 1) * int(row[4]) / max(float(row[-3]), 1)
        for row in rows
        if row[2] in ("image", "stencil")
    )


async def _poppler(ctx: Context, program: str, *arguments: Argument) -> str:
    done = await ctx.run(program, *arguments, check=False)
    # Its codes: 1, it cannot open the PDF; 3, copying is forbidden; 99, no pages can be found.
    bad_file = done.code in (1, 3, 99) and "memory" not in done.stderr
    check_machine(ctx.scratch, program, done, failed=done.code != 0 and not bad_file)
    if bad_file:
        raise encrypted() if done.code == 3 or "password" in done.stderr else damaged("PDF")
    return done.stdout


async def _pillow(ctx: Context, *arguments: Argument) -> str:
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
