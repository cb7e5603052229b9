"""The text of each page of a PDF or an image: its text layer if it has one, and OCR if not."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path

from app.jobs.context import Argument, Context
from app.jobs.failures import JobError
from app.jobs.file_kinds import damaged, encrypted
from app.jobs.ocr import MAX_PIXELS, MAX_SIDE, Ocr, pillow
from app.jobs.process import Finished
from app.jobs.worker_faults import check_machine
from app.tasks import task_group

MAX_PAGES = 20_000
_MAX_LAYER_BYTES = 128 * 2**20
_DPI = 300
_MIN_PICTURE_AREA = 4  # Square inches: more than a logo, and less than a business card.
_SCAN_COVERS = 0.8
_WATERMARK_CHARACTERS = 100
# What poppler says of a page's content before it reads on. Good files draw other remarks.
_LOST_CONTENT = (
    r"Unknown operator|Illegal character|in (flate|LZW) stream|Corrupt JPEG data: (premature|bad)"
)
_THAI = r"[\u0e01-\u0e3a]"
_UNREADABLE = r"[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]"


async def of_pdf(ctx: Context, pdf: Path, ocr: Ocr) -> tuple[list[str], bool]:
    """And whether some of the content was broken, and had to be skipped."""
    sizes = await _page_sizes(ctx, pdf)
    layers, skipped = await _text_layers(ctx, pdf, len(sizes))
    pictures = await _picture_areas(ctx, pdf)

    async def read(number: int) -> str:
        nonlocal skipped
        layer, (width, height) = layers[number - 1].strip(), sizes[number - 1]
        only = ("-f", str(number), "-l", str(number))
        if len(re.findall(_UNREADABLE, layer)) * 2 >= _characters(layer):
            layer = ""  # There is none, or a font has no map.
        elif pictures[number] < _MIN_PICTURE_AREA or (
            pictures[number] > _SCAN_COVERS * width * height
            and await _has_body_text(ctx, pdf, only, min(width, height))
        ):
            return layer
        dpi = min(_DPI, (MAX_PIXELS / (width * height)) ** 0.5, MAX_SIDE / max(width, height))
        picture = ctx.scratch / f"page-{number}"
        options = ("-r", f"{dpi:f}", "-gray", "-cropbox", "-singlefile")
        drawn = await _poppler(ctx, "pdftoppm", *only, *options, pdf, picture)
        text = await ocr.read(number, picture.with_suffix(".pgm"), layer)
        if re.search(_LOST_CONTENT, drawn.stderr):
            skipped = True
            if not text or number in ocr.unsure:
                raise damaged(f"PDF's page {number}")
        return text

    texts = await _each_page(ctx, len(sizes), read)
    return texts, skipped


async def of_image(ctx: Context, image: Path, ocr: Ocr) -> list[str]:
    async def read(number: int) -> str:
        picture = ctx.scratch / f"page-{number}.pgm"
        await pillow(ctx, image, *map(str, (number, MAX_PIXELS, MAX_SIDE)), picture)
        return await ocr.read(number, picture)

    return await _each_page(ctx, _within_limit(int(await pillow(ctx, image))), read)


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

    async with task_group() as tasks:  # Pages often fail together, and for one reason.
        while started < count:
            if started - finished < ctx.cores:
                started += 1
                tasks.create_task(fill(started))
            else:
                one_finished.clear()
                await one_finished.wait()
    return texts


def _within_limit(pages: int) -> int:
    if pages > MAX_PAGES:
        raise JobError(f"the file has over {MAX_PAGES:,} pages; split it", fatal=True)
    return pages


def _characters(text: str) -> int:
    return len("".join(text.split()))


async def _has_body_text(ctx: Context, pdf: Path, only: tuple[str, ...], side: float) -> bool:
    """Tells a scan that was made searchable from one with only a header, a stamp or a watermark."""
    top, height = (str(int(side * 72 * share)) for share in (1 / 3, 1 / 2))
    middle = ("-x", "0", "-W", "1000000", "-y", top, "-H", height)
    done = await _poppler(ctx, "pdftotext", *only, *middle, pdf, "-")
    return _characters(done.stdout) > _WATERMARK_CHARACTERS


async def _page_sizes(ctx: Context, pdf: Path) -> list[tuple[float, float]]:
    """In inches."""
    info = (await _poppler(ctx, "pdfinfo", "-l", str(MAX_PAGES), pdf)).stdout
    # The last such line, since the title comes before it and can hold anything.
    count, _, rest = info.rpartition("\nPages:")[2].partition("\n")
    sizes = re.findall(r"(?m)^Page +\d+ size: +(\S+) x (\S+) pts", rest)
    if not sizes or len(sizes) != _within_limit(int(count)):
        raise damaged("PDF")
    return [(max(float(width), 1) / 72, max(float(height), 1) / 72) for width, height in sizes]


async def _text_layers(ctx: Context, pdf: Path, count: int) -> tuple[list[str], bool]:
    """And whether poppler had to skip some of what it read."""
    layers, skipped = await _pdftotext(ctx, pdf, count)
    if await asyncio.to_thread(any, (re.search(_THAI, layer) for layer in layers)):
        # Sorted by position, Thai loses its stacked marks to other lines. As drawn, it is whole.
        drawn, _ = await _pdftotext(ctx, pdf, count, "-raw")
        layers = [
            raw if re.search(_THAI, raw) else it for it, raw in zip(layers, drawn, strict=True)
        ]
    return layers, skipped


async def _pdftotext(ctx: Context, pdf: Path, count: int, *options: str) -> tuple[list[str], bool]:
    file = ctx.scratch / "layers.txt"
    done = await _poppler(ctx, "pdftotext", *options, pdf, file)
    if file.stat().st_size > _MAX_LAYER_BYTES:
        raise JobError(
            f"the PDF has over {_MAX_LAYER_BYTES >> 20} MiB of text; split it", fatal=True
        )
    layers = (await asyncio.to_thread(file.read_text, "utf-8", "replace")).split("\f")[:-1]
    if len(layers) != count:  # A page's own text has a form feed in it.
        layers = []
        for page in map(str, range(1, count + 1)):
            one = await _poppler(ctx, "pdftotext", *options, "-f", page, "-l", page, pdf, "-")
            layers.append(one.stdout.replace("\f", " "))
    return layers, bool(re.search(_LOST_CONTENT, done.stderr))


async def _picture_areas(ctx: Context, pdf: Path) -> dict[int, float]:
    """By page, in square inches. Scanners cut a page into strips, so its pictures are added up."""
    areas: dict[int, float] = defaultdict(float)

    def add(line: str) -> None:
        row = line.split()
        if row[2:3] in (["image"], ["stencil"]):
            across, down = (max(float(dpi), 1) for dpi in row[-4:-2])
            areas[int(row[0])] += int(row[3]) / across * int(row[4]) / down

    await _poppler(ctx, "pdfimages", "-list", pdf, on_line=add)
    return areas


async def _poppler(
    ctx: Context, program: str, *arguments: Argument, on_line: Callable[[str], None] | None = None
) -> Finished:
    done = await ctx.run(program, *arguments, check=False, on_line=on_line)
    # Its codes: 1, it cannot open the PDF; 3, copying is forbidden; 99, no pages can be found.
    bad_file = done.code in (1, 3, 99) and "memory" not in done.stderr
    check_machine(ctx.scratch, program, done, failed=done.code != 0 and not bad_file)
    if bad_file:
        raise encrypted() if done.code == 3 or "password" in done.stderr else damaged("PDF")
    return done
