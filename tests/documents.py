"""Makes documents whose words are known: PDFs, scans and Office files."""

import functools
import io
import subprocess
import textwrap
from dataclasses import dataclass
from difflib import SequenceMatcher

from PIL import Image, ImageDraw, ImageFont

A4 = (595, 842)
LETTER = (
    "The harbour master wrote to every captain about the winter schedule. Barges leave the "
    "northern quay before sunrise and return with timber, copper and grain. Each invoice must "
    "show the weight of the cargo, the name of the vessel and the date of arrival. Payment is due "
    "within thirty days, and questions should go to the office beside the lighthouse. Pilots "
    "will board at the outer marker whenever the weather allows."
)
THAI = "สวัสดีครับ วันนี้อากาศดีมาก เราทำงานที่กรุงเทพมหานคร ปู่ซื้อป่า"


def scan(text, dpi=150):
    """An A4 page of 12-point text, a little askew, as on a scanner's glass."""
    page = Image.new("L", (A4[0] * dpi // 72, A4[1] * dpi // 72), 245)
    font = ImageFont.load_default(dpi // 6)
    ImageDraw.Draw(page).text((dpi, dpi), textwrap.fill(text, 72), 20, font, spacing=dpi // 12)
    return page.rotate(0.4, Image.Resampling.BICUBIC, fillcolor=245)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@dataclass
class Page:
    text: str = ""
    picture: Image.Image | None = None  # Grey.
    invisible: bool = False
    size: tuple = A4
    share: float = 1  # How much of the page's width and height the picture takes, bottom left.


def pdf(*pages):
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b""]

    def add(entries, stream=None):
        if stream is None:
            objects.append(f"<<{entries}>>".encode())
        else:
            head = f"<<{entries}/Length {len(stream)}>>stream\n".encode()
            objects.append(head + stream + b"\nendstream")
        return f"{len(objects)} 0 R"

    font, kids = add("/Type/Font/Subtype/Type1/BaseFont/Helvetica"), []
    for page in pages:
        (width, height), resources, drawing = page.size, f"/Font<</F {font}>>", ""
        if picture := page.picture:
            image = add(
                f"/Subtype/Image/Width {picture.width}/Height {picture.height}"
                "/ColorSpace/DeviceGray/BitsPerComponent 8/Filter/DCTDecode",
                saved(picture, "JPEG"),
            )
            resources += f"/XObject<</I {image}>>"
            drawing = f"q {width * page.share} 0 0 {height * page.share} 0 0 cm /I Do Q "
        lines = "".join(f"({line})'" for line in textwrap.wrap(page.text, 72))
        drawing += f"BT /F 12 Tf 18 TL {3 * page.invisible} Tr 72 {height - 30} Td {lines} ET"
        kids.append(
            add(
                f"/Type/Page/Parent 2 0 R/MediaBox[0 0 {width} {height}]"
                f"/Resources<<{resources}>>/Contents {add('', drawing.encode())}"
            )
        )
    objects[1] = f"<</Type/Pages/Count {len(kids)}/Kids[{' '.join(kids)}]>>".encode()
    file, table = b"%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    trailer = f"trailer<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(file)}\n%%EOF\n"
    return file + (table + trailer).encode()


def flat(kind, body, before=""):
    """An OpenDocument file as one piece of XML. `kind` is text, spreadsheet or presentation."""
    odf = "urn:oasis:names:tc:opendocument:xmlns"
    names = ("office", "text", "table", "script", "style", "presentation")
    spaces = {name: f"{odf}:{name}:1.0" for name in names} | {
        "draw": f"{odf}:drawing:1.0",
        "svg": f"{odf}:svg-compatible:1.0",
        "xlink": "http://www.w3.org/1999/xlink",
        "dom": "http://www.w3.org/2001/xml-events",
        "ooo": "http://openoffice.org/2004/office",
    }
    declared = " ".join(f'xmlns:{name}="{uri}"' for name, uri in spaces.items())
    return (
        f'<?xml version="1.0" encoding="UTF-8"?><office:document {declared} office:version="1.2" '
        f'office:mimetype="application/vnd.oasis.opendocument.{kind}">{before}'
        f"<office:body><office:{kind}>{body}</office:{kind}></office:body></office:document>"
    )


def writing(text):
    return flat("text", f"<text:p>{text}</text:p>")


def workbook(**sheets):
    """Each sheet is one row of cells."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    table = '<table:table table:name="{}"><table:table-row>{}</table:table-row></table:table>'
    tables = (table.format(name, "".join(map(cell.format, row))) for name, row in sheets.items())
    return flat("spreadsheet", "".join(tables))


def slides(*texts, hidden=None):
    slide = (
        '<draw:page><draw:frame svg:x="2cm" svg:y="2cm" svg:width="16cm" svg:height="4cm">'
        "<draw:text-box><text:p>{}</text:p></draw:text-box></draw:frame></draw:page>"
    )
    body = "".join(map(slide.format, texts))
    if hidden:
        body += slide.format(hidden).replace("<draw:page>", '<draw:page draw:style-name="off">')
    style = (
        '<office:automatic-styles><style:style style:name="off" style:family="drawing-page">'
        '<style:drawing-page-properties presentation:visibility="hidden"/>'
        "</style:style></office:automatic-styles>"
    )
    return flat("presentation", body, style)


@functools.cache
def converted(xml, target, folder):
    """What LibreOffice saves a flat file as. `target` is an extension, and any options after it."""
    (folder / "made.xml").write_text(xml)
    profile = f"-env:UserInstallation={(folder / 'profile').as_uri()}"
    argv = ["soffice", profile, "--headless", "--convert-to", target, "made.xml"]
    subprocess.run(argv, cwd=folder, check=True, capture_output=True, timeout=60)
    return (folder / f"made.{target.partition(':')[0]}").read_bytes()


def text_of(pdf_bytes):
    argv = ["pdftotext", "-", "-"]
    return subprocess.run(argv, input=pdf_bytes, check=True, capture_output=True).stdout.decode()


def accuracy(found, known):
    """The share of the known words that were found, in their order."""
    matcher = SequenceMatcher(None, known.split(), found.split(), autojunk=False)
    return sum(block.size for block in matcher.get_matching_blocks()) / len(known.split())
