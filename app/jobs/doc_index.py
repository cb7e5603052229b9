"""doc.index: the text of a PDF, an image, an Office file or a text file."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from app.jobs import Context, JobError, job

_PAGE_BREAK = "\f"


class Payload(Struct, forbid_unknown_fields=True):
    languages: (
        Annotated[
            list[Annotated[str, Meta(pattern=r"\A(script/)?[A-Za-z][A-Za-z0-9_]{1,39}\Z")]],
            Meta(
                min_length=1,
                max_length=10,
                description='a list of 1 to 10 Tesseract languages, such as ["eng", "tha"]',
            ),
        ]
        | None
    ) = None


@job(
    "doc.index",
    requires=["pdfinfo", "pdftotext", "pdfimages", "pdftoppm"],
    inputs=["source"],
    outputs={"text": "text.txt"},
    payload=Payload,
    sandbox=True,
    timeout=3600,
    memory="4G",
    pass_env=["TESSDATA_PREFIX"],
)
async def index(ctx: Context, payload: Payload) -> dict[str, Any]:
    # Imported here, so that an idle worker does not hold them.
    from app.jobs import office, pages
    from app.jobs.file_kinds import kind_of
    from app.jobs.ocr import Ocr

    source, output = await ctx.input("source"), ctx.output("text")
    kind = await asyncio.to_thread(kind_of, source)
    ocr = Ocr(ctx, payload.languages)
    damaged = False
    if kind == "other":
        raise JobError(
            "the file is damaged, or not of a kind that doc.index reads; send a PDF, PNG, JPEG, "
            "TIFF, Office or HTML file, or text saved as UTF-8",
            fatal=True,
        )
    if kind == "text":
        count = await _join([source], output)
    elif office.PARTS.get(kind) == "calc":
        count = await _join(await office.to_sheets(ctx, source, kind), output)
    else:
        if kind in office.PARTS:
            source = await office.to_pdf(ctx, source, kind, hidden_slides=True)
        if kind == "image":
            texts = await pages.of_image(ctx, source, ocr)
        else:
            texts, damaged = await pages.of_pdf(ctx, source, ocr)
        await asyncio.to_thread(output.write_text, _PAGE_BREAK.join(texts), "utf-8")
        count = len(texts)
    doubts = {"unsure_pages": sorted(ocr.unsure), "damaged": damaged}
    facts = {"pages": count, "ocr_pages": ocr.pages} | {k: v for k, v in doubts.items() if v}
    return await asyncio.to_thread(_with_text, facts, output, ctx.max_result_bytes)


async def _join(files: list[Path], output: Path) -> int:
    """Each file is a page. They go piece by piece, as a text file can be of any size."""
    from app.jobs.file_kinds import encoding_of

    with output.open("w", encoding="utf-8") as joined:
        for number, file in enumerate(files):
            joined.write(_PAGE_BREAK if number else "")
            with file.open(encoding=encoding_of(file)) as text:
                try:
                    while piece := text.read(2**18):
                        await asyncio.to_thread(joined.write, piece)
                except UnicodeDecodeError:
                    raise JobError(
                        "the text is not valid UTF-8, or UTF-16 with a byte order mark; save it "
                        "as UTF-8",
                        fatal=True,
                    ) from None
    return len(files)


def _with_text(facts: dict[str, Any], output: Path, limit: int) -> dict[str, Any]:
    size = output.stat().st_size
    if size <= limit:
        whole = facts | {"text": output.read_text("utf-8")}
        if len(msgspec.json.encode(whole)) <= limit:
            return whole
    note = f"the text is {size:,} bytes, too large for a result; download the output `text`"
    return facts | {"text": None, "text_omitted": note}
