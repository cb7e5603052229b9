import asyncio
import errno
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import documents
import pytest
from documents import LETTER, THAI, Page, accuracy, converted, pdf, saved, scan
from PIL import ExifTags, Image, ImageOps
from support import needs, run

from app.jobs.pages import _each_page, of_pdf
from app.transport import Refused

pytestmark = needs("pdftotext", "tesseract", "lowriter", "localc", "loimpress")
SHORT = "Barges leave the northern quay before sunrise"
WORKBOOK = documents.workbook(Zinc=[LETTER, 'a 5" pipe'], Copper=[THAI])


async def index(client, data, payload=None, name="upload", **options):
    file = await client.upload(data, name=name)
    return await run(client, "doc.index", payload or {}, files={"source": file.id}, **options)


async def read(client, data, *arguments, **options):
    job = await index(client, data, *arguments, max_attempts=1, **options)
    assert job.status == "done", job.error
    return job.result


@pytest.fixture(scope="module")
def office_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("office")


@pytest.fixture
def only_poppler(tmp_path, monkeypatch):
    """A folder that is all of PATH."""
    folder = tmp_path / "poppler/bin"
    folder.mkdir(parents=True)
    for name in ("pdfinfo", "pdftotext", "pdfimages", "pdftoppm"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    return folder


async def test_each_page_gives_its_text_layer_or_else_is_read_by_ocr(both, tmp_path):
    pages = [
        Page("A short typed page"),
        Page(picture=scan(LETTER)),
        Page(),
        Page("Received 0042", scan(SHORT)),
        Page(LETTER.upper(), scan(LETTER), invisible=True),
        Page("Hidden caption", scan(SHORT), invisible=True),
    ]
    async with both() as client:
        job = await index(client, pdf(*pages), name="-ใบแจ้งหนี้ 1.docx")
        await client.download(job.files["text"].id, tmp_path / "text")
    typed, scanned, blank, stamped, layered, captioned = job.result["text"].split("\f")
    assert (job.result["pages"], job.result["ocr_pages"]) == (6, 3)
    assert (typed, blank) == ("A short typed page", "")
    assert accuracy(scanned, LETTER) > 0.95
    assert SHORT in stamped and stamped.count("Received 0042") == 1
    assert layered.split() == LETTER.upper().split()
    assert SHORT in captioned and "Hidden caption" in captioned
    assert (tmp_path / "text").read_text() == job.result["text"]


async def test_a_picture_beside_typed_text_is_read_and_a_searchable_scan_is_not(both):
    receipt = "Receipt 7731 for twelve brass hinges"
    pages = [
        Page(LETTER, scan("\n" + receipt).crop((100, 100, 720, 976)), share=0.5),
        Page(LETTER, scan(receipt).rotate(0, translate=(0, 700), fillcolor=245)),
        Page(LETTER * 4, scan(receipt), invisible=True),
    ]
    async with both() as client:
        result = await read(client, pdf(*pages))
    inset, headed, searchable = (page.split() for page in result["text"].split("\f"))
    assert inset == headed == f"{LETTER} {receipt}".split()
    assert searchable == (LETTER * 4).split() and result["ocr_pages"] == 2


async def test_slanted_scans_are_read(both):
    slanted = (scan(LETTER).rotate(it, Image.BICUBIC, True, fillcolor=245) for it in (6, -12))
    async with both() as client:
        result = await read(client, pdf(*(Page(picture=it) for it in slanted)))
    assert min(accuracy(page, LETTER) for page in result["text"].split("\f")) > 0.95
    assert "unsure_pages" not in result


async def test_a_pdf_with_broken_content_says_so_or_fails(both):
    whole = pdf(Page(SHORT), Page(LETTER))
    start, end = whole.rindex(b"BT /F"), whole.rindex(b" ET")
    async with both() as client:
        assert "damaged" not in await read(client, whole)
        nicked = await read(client, whole[: end - 9] + b")' xyzzy " + whole[end:])
        job = await index(client, whole[:start] + b"}" * (end - start) + whole[end:])
    assert nicked["damaged"] is True
    assert job.attempts == 1 and "page 2 is damaged" in job.error


async def test_scans_that_are_turned_or_on_a_vast_page_are_read(both):
    turned = [Page(picture=scan(LETTER).rotate(180)), Page(picture=scan(LETTER), size=(3500, 4950))]
    async with both() as client:
        result = await read(client, pdf(*turned, Page(size=(200_000, 200_000))))
    upside_down, vast, _ = result["text"].split("\f")
    assert min(accuracy(upside_down, LETTER), accuracy(vast, LETTER)) > 0.9


async def test_images_are_read_as_a_viewer_shows_them(both):
    strip = scan(SHORT, 200).crop((150, 150, 1200, 300))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    ink_only = Image.new("LA", strip.size)
    ink_only.putalpha(ImageOps.invert(strip))
    images = {
        "phone photo": saved(strip.rotate(-90, expand=True), "JPEG", exif=exif),
        "CMYK": saved(strip.convert("CMYK"), "JPEG"),
        "transparent": saved(ink_only, "PNG"),
        "16-bit": saved(strip.convert("I").point(lambda v: v * 256).convert("I;16"), "PNG"),
    }
    two = [it.point(lambda v: 255 * (v > 128), "1") for it in (scan("First sheet", 200), strip)]
    fax = saved(two[0], "TIFF", save_all=True, append_images=two[1:], compression="group4")
    async with both() as client:
        for name, image in images.items():
            assert await read(client, image) == {"pages": 1, "ocr_pages": 1, "text": SHORT}, name
        assert await read(client, fax) == {
            "pages": 2,
            "ocr_pages": 2,
            "text": f"First sheet\f{SHORT}",
        }


async def test_thai_is_read_when_asked_for_or_guessed(both, office_folder):
    typed = converted(documents.writing(THAI), "pdf", office_folder)
    argv = ["pdftoppm", "-r", "300", "-H", "600", "-png", "-"]
    picture = subprocess.run(argv, input=typed, capture_output=True, check=True).stdout
    async with both() as client:
        result = await read(client, picture, {"languages": ["eng", "tha"]})
        guessed = await read(client, picture)
        wrong = await read(client, picture, {"languages": ["eng"]})
        lacking = await index(client, picture, {"languages": ["eng", "xyz"]}, max_attempts=1)
        for bad in ({"languages": ["../eng"]}, {"languages": []}, {"language": "eng"}):
            with pytest.raises(Refused, match="language"):
                await index(client, picture, bad)
    assert result["text"].startswith("สวัสดีครับ วันนี้อากาศดีมาก เราทำงาน")
    assert "unsure_pages" not in result and "อากาศดีมาก" in guessed["text"]
    assert guessed["unsure_pages"] == wrong["unsure_pages"] == [1] and "ดี" not in wrong["text"]
    assert "tesseract-ocr-xyz" in lacking.error and "eng, " in lacking.error


@pytest.mark.parametrize(
    ("xml", "targets", "pages"),
    [
        (documents.writing(THAI), ("docx", "odt", "doc", "rtf"), [THAI]),
        (documents.slides("Opening", hidden=SHORT), ("pptx", "odp", "ppt"), ["Opening", SHORT]),
        (
            WORKBOOK,
            ("xlsx", "ods", "xls"),
            [f'{LETTER}\ta 5" pipe\n', f"{THAI}\n"],
        ),
    ],
    ids=["writing", "slides", "workbook"],
)
async def test_office_files_are_read_whatever_their_name(both, office_folder, xml, targets, pages):
    files = [converted(xml, target, office_folder) for target in targets]
    async with both() as client:
        results = await asyncio.gather(*(read(client, file, name="a.txt") for file in files))
    expected = {"pages": len(pages), "ocr_pages": 0, "text": "\f".join(pages)}
    assert dict(zip(targets, results, strict=True)) == dict.fromkeys(targets, expected)


async def test_plain_text_is_read_as_editors_save_it(both):
    async with both() as client:
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
            result = await read(client, f"{THAI}\r\nline two".encode(encoding))
            assert result == {"pages": 1, "ocr_pages": 0, "text": f"{THAI}\nline two"}, encoding
        for text in (
            "<bob@example.com> wrote: use a <table> tag",
            '<bill sum="5"><p>hi</p></bill>',
        ):
            assert (await read(client, text.encode()))["text"] == text


@pytest.mark.parametrize("text", ["word " * 5000, '"' * 6000], ids=["long", "long as JSON"])
async def test_a_text_too_large_for_a_result_is_whole_in_the_output(both, tmp_path, text):
    async with both(max_payload_bytes=10_000) as client:
        job = await index(client, text.encode())
        await client.download(job.files["text"].id, tmp_path / "text")
    assert job.result["text"] is None and "download" in job.result["text_omitted"]
    assert (tmp_path / "text").read_text() == text


async def test_a_bad_file_fails_at_once_and_says_what_to_do(both, office_folder, tmp_path):
    xml = documents.writing(THAI)
    password = (
        'pdf:writer_pdf_Export:{"EncryptFile":{"type":"boolean","value":"true"},'
        '"DocumentOpenPassword":{"type":"string","value":"open sesame"}}'
    )
    docx, doc = (converted(xml, target, office_folder) for target in ("docx", "doc"))
    xls = converted(WORKBOOK, "xls", office_folder)
    locked = doc.replace(
        *(it.encode("utf-16-le") for it in ("WordDocument\0\0\0\0", "EncryptedPackage"))
    )
    with zipfile.ZipFile(tmp_path / "plain.zip", "w") as archive:
        archive.writestr("notes.txt", LETTER)
    with zipfile.ZipFile(tmp_path / "hollow.zip", "w") as archive:
        archive.writestr("[Content_Types].xml", "not XML")
        archive.writestr("word/document.xml", "nor this")
    page = scan(SHORT)
    tiff = saved(page, "TIFF", save_all=True, append_images=[page], compression="tiff_lzw")
    cases = {
        "empty": (b"", "is empty"),
        "cut PDF": (pdf(Page(LETTER))[:300], "PDF is damaged"),
        "PDF with no pages": (pdf(), "PDF is damaged"),
        "locked PDF": (converted(xml, password, office_folder), "encrypted"),
        "cut PNG": (saved(page, "PNG")[:3000], "image is damaged"),
        "cut TIFF": (tiff[: len(tiff) * 3 // 4], "image is damaged"),
        "pixel bomb": (saved(Image.new("1", (17_000, 17_000)), "PNG"), "megapixels"),
        "cut docx": (docx[:2000], "damaged"),
        "hollow docx": ((tmp_path / "hollow.zip").read_bytes(), "damaged"),
        "cut doc": (doc[:-700], "damaged"),
        "xls with a hole": (xls[:24] + b"\xff" * 400 + xls[424:], "damaged"),
        "locked docx": (locked, "encrypted"),
        "archive": ((tmp_path / "plain.zip").read_bytes(), "send a PDF"),
        "program": (b"\x7fELF\2\1\1" + bytes(99), "send a PDF"),
        "old Thai encoding": (THAI.encode("tis-620"), "save it as UTF-8"),
    }
    async with both() as client:
        jobs = await asyncio.gather(*(index(client, it, name="a.pdf") for it, _ in cases.values()))
    for (name, (_, words)), job in zip(cases.items(), jobs, strict=True):
        assert (job.status, job.attempts) == ("failed", 1), (name, job.result)
        assert words in job.error and "/" not in job.error, name


async def test_with_poppler_alone_typed_pages_work_and_the_rest_name_a_package(both, only_poppler):
    async with both() as client:
        assert (await read(client, pdf(Page(SHORT), Page())))["text"] == f"{SHORT}\f"
        for data, package in (
            (pdf(*[Page(picture=scan(SHORT))] * 3), "tesseract-ocr"),
            (b"{\\rtf1 words}", "libreoffice-writer"),
        ):
            job = await index(client, data, max_attempts=1)
            assert job.error.endswith(f"install Debian's {package}")


async def test_a_killed_program_is_retried_and_the_file_is_not_blamed(both, only_poppler, tmp_path):
    (only_poppler / "pdfinfo").unlink()
    (only_poppler / "pdfinfo").write_text("#!/bin/sh\nkill -KILL $$\n")
    (only_poppler / "pdfinfo").chmod(0o755)
    (tmp_path / "jobs.toml").write_text('[jobs."doc.index"]\nbackoff = 0\n')
    async with both(tmp_path / "jobs.toml") as client:
        job = await index(client, pdf(Page(SHORT)), max_attempts=2)
    assert job.attempts == 2 and "pdfinfo was killed" in job.error


async def test_a_full_disk_is_not_taken_for_a_damaged_file(tmp_path, monkeypatch):
    async def refuse(*argv, **options):
        return SimpleNamespace(code=1, stderr="Syntax Error: Couldn't read xref table")

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(OSError) as raised:
        await of_pdf(SimpleNamespace(scratch=tmp_path, run=refuse), tmp_path / "a.pdf", None)
    assert raised.value.errno == errno.ENOSPC


async def test_pages_run_within_the_share_of_cores_as_it_changes():
    fractions, running, beside = [], set(), []
    ctx = SimpleNamespace(cores=1, progress=lambda fraction, message: fractions.append(fraction))

    async def page(number):
        running.add(number)
        beside.append(len(running))
        await asyncio.sleep(0.02 if number % 2 else 0.01)
        ctx.cores = 1 if number < 2 else 3
        running.remove(number)
        return str(number)

    assert await _each_page(ctx, 8, page) == list("12345678")
    assert (beside[:5], max(beside)) == ([1, 1, 1, 2, 3], 3)
    assert fractions == [number / 8 for number in range(1, 9)]


def test_an_idle_worker_loads_no_helper_and_no_decoder():
    code = "import sys, app.jobs.registry as it; it.load_registry([]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    helpers = {f"app.jobs.{name}" for name in ("ffmpeg", "file_kinds", "ocr", "office", "pages")}
    assert "app.jobs.doc_index" in loaded
    assert not {"PIL", "ctypes", "zipfile", "numpy", *helpers}.intersection(loaded)
