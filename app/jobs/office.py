"""LibreOffice: Office files and HTML to PDF, and spreadsheets to text."""

import asyncio
import codecs
import re
import shutil
from pathlib import Path

from app.jobs.context import Context
from app.jobs.failures import JobError
from app.jobs.file_kinds import Kind, encoding_of
from app.jobs.process import Finished
from app.jobs.worker_faults import check_machine, not_installed

# The part of LibreOffice that opens each kind. Linux distributions package them one by one.
PARTS: dict[Kind, str] = {
    **dict.fromkeys(("docx", "odt", "doc", "rtf", "html"), "writer"),
    **dict.fromkeys(("xlsx", "ods", "xls"), "calc"),
    **dict.fromkeys(("pptx", "odp", "ppt"), "impress"),
    "odg": "draw",
}
# Unless told the format, LibreOffice opens a damaged one of these as text, and reports success.
_IMPORT_FILTERS: dict[Kind, str] = {
    "html": "HTML (StarWriter)",
    "rtf": "Rich Text Format",
    "xls": "MS Excel 97",
    "xlsx": "Calc MS Excel 2007 XML",
    "ods": "calc8",
}
# Tabs, no quotes, UTF-8, cells as they are shown, and a file for every sheet.
_EVERY_SHEET = "csv:Text - txt - csv (StarCalc):9,0,76,1,,0,false,true,true,false,false,-1"
_EVERY_SLIDE = 'pdf:impress_pdf_Export:{"ExportHiddenSlides":{"type":"boolean","value":"true"}}'
_MAX_HTML_BYTES = 64 * 2**20
# A conversion runs no macros by default. This does not leave it to the default.
_SETTINGS = """<oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Office.Common/Security/Scripting">
<prop oor:name="DisableMacrosExecution"><value>true</value></prop></item>
</oor:items>"""


async def to_pdf(ctx: Context, source: Path, kind: Kind, *, hidden_slides: bool = False) -> Path:
    target = _EVERY_SLIDE if hidden_slides and PARTS[kind] == "impress" else "pdf"
    folder, _ = await _convert(ctx, source, kind, target)
    return folder / "document.pdf"


async def to_sheets(ctx: Context, source: Path, kind: Kind) -> list[Path]:
    """A file of tab-separated text for each sheet. In a PDF, a narrow column would cut its text."""
    folder, done = await _convert(ctx, source, kind, _EVERY_SHEET)
    # Only what it prints gives their order.
    return sorted(folder.iterdir(), key=lambda sheet: done.stdout.find(f"/{sheet.name}\n"))


async def _convert(ctx: Context, source: Path, kind: Kind, target: str) -> tuple[Path, Finished]:
    _check_installed(PARTS[kind])
    work = ctx.scratch / "office"
    # Instances that share a profile hand their work to the first, and exit as if it were done.
    profile, results, document = work / "profile", work / "results", work / f"document.{kind}"
    (profile / "user").mkdir(parents=True)
    (profile / "user/registrymodifications.xcu").write_text(_SETTINGS)
    results.mkdir()
    await asyncio.to_thread(_copy_html if kind == "html" else shutil.copyfile, source, document)
    done = await ctx.run(
        "soffice",
        f"-env:UserInstallation={profile.as_uri()}",
        *("--headless", "--norestore", "--nolockcheck"),
        *([f"--infilter={_IMPORT_FILTERS[kind]}"] if kind in _IMPORT_FILTERS else []),
        *("--convert-to", target, "--outdir", results.as_uri(), document.as_uri()),
        check=False,
    )
    # It exits with 0 after most failures.
    bad_file = "source file could not be loaded" in done.stderr
    failed = done.code != 0 or "Error:" in done.stderr or not any(results.iterdir())
    check_machine(ctx.scratch, "LibreOffice", done, failed=failed and not bad_file)
    if bad_file:
        raise JobError(
            "the file is damaged, or has a password; open it, and save a copy with no password",
            fatal=True,
        )
    return results, done


def _check_installed(part: str) -> None:
    """LibreOffice says the same for a part that is missing as for a damaged file."""
    found = shutil.which("soffice")
    folder = Path(found or "").resolve().parent
    if not found or ((folder / "soffice.bin").exists() and not (folder / f"s{part}").exists()):
        raise not_installed(f"LibreOffice {part.title()}", f"libreoffice-{part}")


def _copy_html(source: Path, copy: Path) -> None:
    """Marks Unicode as such. LibreOffice reads a page that names no charset as Windows-1252."""
    if source.stat().st_size > _MAX_HTML_BYTES:
        raise JobError(f"the HTML is over {_MAX_HTML_BYTES >> 20} MiB; split it", fatal=True)
    page = source.read_bytes()
    try:
        page = codecs.BOM_UTF8 + page.decode(encoding_of(source)).encode()
    except UnicodeDecodeError:
        if not re.search(rb"(?i)<meta\s[^<>]*charset", page):
            raise JobError(
                "the HTML is not UTF-8 and names no charset; save it as UTF-8", fatal=True
            ) from None
    copy.write_bytes(page)
