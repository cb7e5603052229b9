"""What kind of document a file is, by its content: a name's extension is often wrong."""

import codecs
import re
from pathlib import Path
from typing import Literal

from app.jobs.failures import JobError

OfficeKind = Literal["docx", "xlsx", "pptx", "odt", "ods", "odp", "odg", "doc", "xls", "ppt", "rtf"]
Kind = Literal[OfficeKind, "pdf", "image", "html", "text", "other"]

_HEAD_BYTES = 8192
_IMAGES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts as UTF-16's does, so it goes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OPEN_DOCUMENT: dict[bytes, Kind] = {
    b"opendocument.text": "odt",
    b"opendocument.spreadsheet": "ods",
    b"opendocument.presentation": "odp",
    b"opendocument.graphics": "odg",
}
_ZIP_FOLDERS: dict[str, Kind] = {"word/": "docx", "xl/": "xlsx", "ppt/": "pptx"}
# A workbook goes last, as the others embed one for each chart.
_OLE_STREAMS: dict[str, Kind] = {
    "PowerPoint Document": "ppt",
    "WordDocument": "doc",
    "Workbook": "xls",
    "Book": "xls",
}
# By its first tag, since mail and XML have tags in them too, and would lose words as HTML.
_HTML = (
    r"(?is)\s*(?><\?xml.*?>\s*|<!--.*?-->\s*)*<(!doctype html|html|head|body|meta|title|style|link"
    r"|script|div|span|section|article|header|main|center|font|img|br|b|p|h[1-6]|table|ul|ol)[\s>]"
)


def damaged(what: str = "file") -> JobError:
    return JobError(f"the {what} is damaged or incomplete; save or export it again", fatal=True)


def encrypted() -> JobError:
    return JobError("the file is encrypted; send a copy that has no password", fatal=True)


def kind_of(path: Path) -> Kind:
    """It may read the whole file, so call it in a thread."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise JobError("the file is empty; check the upload, and send it again", fatal=True)
    if head.startswith(_IMAGES):
        return "image"
    if head.startswith(b"PK\x03\x04"):
        return _zip_kind(path)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return _ole_kind(path)
    if head.startswith(b"{\\rtf"):
        return "rtf"
    # Web applications put stray output before a PDF, and readers put up with it.
    if head.startswith(b"%PDF-") or re.search(rb"(?s)\A.{0,1024}%PDF-\d.*\d 0 obj", head):
        return "pdf"
    text = head.decode(encoding_of(path), errors="replace")
    if re.search(r"[\0-\x06\x0e-\x19]", text):
        return "other"
    return "html" if path.suffix.lower() in (".htm", ".html") or re.match(_HTML, text) else "text"


def encoding_of(path: Path) -> str:
    """UTF-8, unless a byte order mark says otherwise."""
    with path.open("rb") as file:
        start = file.read(4)
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    return next(marked, "utf-8-sig")


def _zip_kind(path: Path) -> Kind:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if any(entry.flag_bits & 1 for entry in archive.infolist()):
                raise encrypted()
            if "META-INF/manifest.xml" not in names:
                folders = {name[: name.find("/") + 1] for name in names}
                office = (kind for folder, kind in _ZIP_FOLDERS.items() if folder in folders)
                return next(office, "other") if "[Content_Types].xml" in names else "other"
            with archive.open("META-INF/manifest.xml") as entry:
                manifest = entry.read(2**20)
            if b":encryption-data" in manifest:
                raise encrypted()
            if "mimetype" in names:  # The manifest also has the types of what is embedded.
                with archive.open("mimetype") as entry:
                    manifest = entry.read(100)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
        raise damaged() from error
    return next((kind for mark, kind in _OPEN_DOCUMENT.items() if mark in manifest), "other")


def _ole_kind(path: Path) -> Kind:
    """Looks for the names of streams. Their directory entries start at multiples of 128 bytes."""
    marks = {f"{name}\0".encode("utf-16-le"): name for name in (*_OLE_STREAMS, "EncryptedPackage")}
    found: set[str] = set()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            matches = re.finditer(b"|".join(marks), chunk)
            found.update(marks[match[0]] for match in matches if match.start() % 128 == 0)
    if "EncryptedPackage" in found:
        raise encrypted()
    return next((kind for name, kind in _OLE_STREAMS.items() if name in found), "other")
