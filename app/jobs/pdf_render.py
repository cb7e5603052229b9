"""pdf.render: an Office file or an HTML page, as a PDF."""

import asyncio
from pathlib import PurePath

from msgspec import Struct

from app.jobs import Context, JobError, job


class Payload(Struct, forbid_unknown_fields=True):
    """There are no options."""


@job(
    "pdf.render",
    requires=["soffice"],
    inputs=["source"],
    outputs={"pdf": "document.pdf"},
    payload=Payload,
    sandbox=True,
    memory="4G",
)
async def render(ctx: Context, payload: Payload) -> None:
    # Imported here, so that an idle worker does not hold them.
    from app.jobs import office
    from app.jobs.file_kinds import kind_of

    source = await ctx.input("source")
    kind = await asyncio.to_thread(kind_of, source)
    if kind == "pdf":
        raise JobError("the file is a PDF already; send an Office file or HTML", fatal=True)
    if kind not in office.PARTS:
        raise JobError(
            "the file is not of a kind that pdf.render reads; send a Word, Excel, PowerPoint, "
            "OpenDocument, RTF or HTML file",
            fatal=True,
        )
    pdf = await office.to_pdf(ctx, source, kind)
    name = PurePath(ctx.input_names["source"]).stem or "document"
    pdf.replace(ctx.output("pdf", filename=f"{name}.pdf"))
