import asyncio
import contextlib
import subprocess
import zipfile

import aiohttp.web
import documents
import psutil
import pytest
from aiohttp.test_utils import RawTestServer
from documents import THAI, Page, converted, flat, saved, scan, text_of
from support import needs, run, until

from app.jobs import office, sandbox

pytestmark = needs("pdftotext", "lowriter", "localc", "loimpress")


async def attempt(client, data, name="upload"):
    file = await client.upload(data, name=name)
    return await run(client, "pdf.render", {}, files={"source": file.id})


@pytest.fixture
def render(tmp_path):
    async def pdf_of(client, data, name="upload"):
        job = await attempt(client, data, name)
        assert (job.status, job.attempts) == ("done", 1), job.error
        await client.download(job.files["pdf"].id, tmp_path / f"{job.id}.pdf")
        return (tmp_path / f"{job.id}.pdf").read_bytes()

    return pdf_of


def offices_running():
    count = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            count += child.name() == "soffice.bin"
    return count


async def test_four_run_at_once_and_each_gets_its_own_pdf(both, render, tmp_path):
    files = {
        "minutes": converted(documents.writing("minutes"), "docx", tmp_path),
        "ledger": converted(documents.workbook(One=["ledger"]), "xlsx", tmp_path),
        "pitch": converted(documents.slides("pitch"), "pptx", tmp_path),
        "notice": b"<p>notice</p>",
    }
    async with both() as client:
        jobs = asyncio.gather(*(render(client, data, "-a ../ก.bin") for data in files.values()))
        await until(lambda: offices_running() >= 4)
        pdfs = await jobs
    for word, pdf in zip(files, pdfs, strict=True):
        assert [found for found in files if found in text_of(pdf)] == [word]


async def test_html_keeps_its_thai_however_it_was_saved(both, render):
    pages = [
        f"<h1>{THAI}</h1>".encode(),
        f"<!DOCTYPE html><html><body><p>{THAI}</p></body></html>".encode("utf-16"),
        f'<meta http-equiv="Content-Type" content="text/html; charset=tis-620"><p>{THAI}'.encode(
            "tis-620"
        ),
        f'<meta charset="tis-620"><p>{THAI}'.encode("tis-620"),
    ]
    async with both() as client:
        pdfs = await asyncio.gather(*(render(client, page) for page in pages))
    assert ["อากาศดีมาก" in text_of(pdf) for pdf in pdfs] == [True] * len(pages)


async def test_the_wrong_kind_of_file_fails_at_once(both):
    async with both() as client:
        for data, words in (
            (documents.pdf(Page("done")), "a PDF already"),
            (saved(scan("photo"), "PNG"), "send a Word"),
            (b"just words", "send a Word"),
            (f"<p>{THAI}</p>".encode("tis-620"), "names no charset"),
        ):
            job = await attempt(client, data, "report.docx")
            assert (job.status, job.attempts) == ("failed", 1) and words in job.error


async def test_a_document_reaches_no_other_file_and_no_server(both, render, tmp_path, monkeypatch):
    (tmp_path / "secret.png").write_bytes(saved(scan("swordfish"), "PNG"))
    requests = []

    async def note(request):
        requests.append(request.path)
        return aiohttp.web.Response(status=404)

    def pictures_in(pdf):
        (tmp_path / "looked-at.pdf").write_bytes(pdf)
        return subprocess.check_output(
            ["pdfimages", "-list", tmp_path / "looked-at.pdf"], text=True
        )

    secret_width = f" {scan('').width} "
    async with RawTestServer(note, host="127.0.0.1") as server, both() as client:
        links = ((tmp_path / "secret.png").as_uri(), server.make_url("/pixel.png"))
        page = ("<p>Hello</p>" + "".join(f'<p><img src="{link}"></p>' for link in links)).encode()
        pdf = await render(client, page)
        assert "Hello" in text_of(pdf) and secret_width not in pictures_in(pdf) and not requests

        monkeypatch.setattr(sandbox, "confined", lambda argv, scratch: list(argv))
        assert secret_width in pictures_in(await render(client, page)) and requests


async def test_macros_do_not_run(both, render, tmp_path):
    macro = """<office:scripts><office:script script:language="ooo:Basic"><ooo:libraries>
    <ooo:library-embedded ooo:name="Standard"><ooo:module ooo:name="M"><ooo:source-code>
    Sub Main(event)
        ThisComponent.Text.String = "rewritten"
        ThisComponent.store()
        StarDesktop.terminate()
    End Sub
    </ooo:source-code></ooo:module></ooo:library-embedded></ooo:libraries></office:script>
    <office:event-listeners><script:event-listener script:language="ooo:script"
    script:event-name="dom:load"
    xlink:href="vnd.sun.star.script:Standard.M.Main?language=Basic&amp;location=document"/>
    </office:event-listeners></office:scripts>"""
    odt = converted(flat("text", "<text:p>untouched</text:p>", macro), "odt", tmp_path)
    async with both() as client:
        assert text_of(await render(client, odt)).strip() == "untouched"

    # The macro is a live one: opened by someone who trusts it, it runs.
    (tmp_path / "profile/user/registrymodifications.xcu").write_text(
        office._SETTINGS.replace("DisableMacrosExecution", "MacroSecurityLevel").replace(
            "true", "0"
        )
    )
    argv = ["soffice", f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}", "--headless"]
    subprocess.run([*argv, tmp_path / "made.odt"], capture_output=True, timeout=30)
    assert b"rewritten" in zipfile.ZipFile(tmp_path / "made.odt").read("content.xml")
