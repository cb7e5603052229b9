import concurrent.futures
import errno
import importlib.util
import re
import shutil
import socket
import subprocess
import sys
import tracemalloc
import wave

import pytest
from support import needs, run, until

from app.client import Refused
from app.errors import StartupError
from app.jobs.audio_transcribe import as_srt, fitted

pytestmark = [
    needs("ffmpeg", "ffprobe", "flite"),
    pytest.mark.skipif(
        not importlib.util.find_spec("faster_whisper"), reason="the extra `transcribe` is missing"
    ),
]
MODEL = "openai/whisper-tiny"
MEETING = "the meeting has been moved to the main office"
INVOICE = "please send the invoice before friday morning"
BYTES_A_SECOND = 32_000


def spoken(folder, *parts):
    """A WAV of sentences, and of silences given in seconds."""
    sound = b""
    for part in parts:
        if isinstance(part, str):
            subprocess.run(["flite", "-voice", "slt", "-t", part, folder / "part.wav"], check=True)
            with wave.open(str(folder / "part.wav")) as speech:
                sound += speech.readframes(speech.getnframes())
        else:
            sound += bytes(int(part * BYTES_A_SECOND))
    with wave.open(str(folder / "spoken.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(sound)
    return folder / "spoken.wav"


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


async def transcribe(client, source, payload=None):
    file = await client.upload(source, name="Monday's call.wav")
    return await run(client, "audio.transcribe", payload, files={"source": file.id})


async def subtitles(client, job, folder):
    await client.download(job.files["srt"].id, folder / "out.srt")
    return (folder / "out.srt").read_text()


@pytest.fixture(scope="module", autouse=True)
def model_folder():
    """Fetched here, so that a slow first download does not count against a job."""
    from app.jobs.whisper_model import engine_folder

    return engine_folder(MODEL)


async def test_speech_becomes_text_segments_and_subtitles(both, tmp_path):
    # The second sentence lies across the edge of the first five-minute window.
    source = spoken(tmp_path, 5, MEETING, 290.5, INVOICE, 3)
    video = tmp_path / "call.mkv"
    picture = ["-f", "lavfi", "-i", "color=s=16x16:r=1:d=300"]
    subprocess.run(["ffmpeg", *picture, "-i", source, "-c:a", "flac", video], check=True)
    async with both(whisper_model=MODEL) as client:
        job = await transcribe(client, video)
        assert job.status == "done", job.error
        srt = await subtitles(client, job, tmp_path)
    result = job.result
    assert words(result["text"]) == f"{MEETING} {INVOICE}"
    assert (result["language"], result["damaged"]) == ("en", False)
    assert result["duration"] == pytest.approx(source.stat().st_size / BYTES_A_SECOND, abs=0.1)
    first, second = result["segments"]
    assert (words(first["text"]), words(second["text"])) == (MEETING, INVOICE)
    times = [first["start"], first["end"], second["start"], second["end"]]
    assert times == pytest.approx([5, 7.5, 298, 301], abs=1)
    assert re.fullmatch(
        r"1\n00:00:0[45],\d{3} --> .*\n.*office.?\n\n2\n00:04:5[78],.*\n.*\n\n", srt
    )


async def test_progress_shows_how_much_has_been_transcribed(both, tmp_path):
    async with both(whisper_model=MODEL) as client:
        file = await client.upload(spoken(tmp_path, *[INVOICE, 3] * 20))
        job_id = await client.enqueue("audio.transcribe", files={"source": file.id})

        async def under_way():
            progress = (await client.get(job_id)).progress
            return progress and 0 < (progress.fraction or 0) < 1 and progress

        progress = await until(under_way, within=60)
    reached, whole = map(
        int, re.fullmatch(r"(\d+) of (\d+) s transcribed", progress.message).groups()
    )
    assert progress.fraction == pytest.approx(reached / whole, abs=0.01)


async def test_speech_in_channels_that_cancel_out_is_heard(both, tmp_path):
    opposed = ["-af", "pan=stereo|c0=c0|c1=-1*c0", tmp_path / "opposed.wav"]
    subprocess.run(["ffmpeg", "-i", spoken(tmp_path, INVOICE), *opposed], check=True)
    async with both(whisper_model=MODEL) as client:
        assert words((await transcribe(client, opposed[-1])).result["text"]) == INVOICE


async def test_a_model_setting_that_names_nothing_stops_the_start(both):
    with pytest.raises(StartupError, match="WHISPER_MODEL must be a folder that exists, or a hub"):
        async with both(whisper_model="./absent"):
            pass


def test_subtitles_count_hours():
    segments = [{"start": 3599.9996, "end": 21723.05, "text": "สวัสดี"}]
    assert as_srt(segments) == "1\n01:00:00,000 --> 06:02:03,050\nสวัสดี\n\n"


async def test_silence_and_noise_give_no_words(both, tmp_path):
    noise = tmp_path / "noise.ogg"
    subprocess.run(["ffmpeg", "-f", "lavfi", "-i", "anoisesrc=d=9:a=0.1:seed=1", noise], check=True)
    async with both(whisper_model=MODEL) as client:
        for source in (spoken(tmp_path, 9), noise):
            job = await transcribe(client, source)
            result = job.result
            assert (result["text"], result["segments"], result["language"]) == ("", [], None)
            assert await subtitles(client, job, tmp_path) == ""


async def test_a_model_in_a_folder_stays_loaded(both, tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(model_folder, tmp_path / "model")
    async with both(whisper_model="model") as client:
        assert (
            words((await transcribe(client, spoken(tmp_path, MEETING))).result["text"]) == MEETING
        )
        shutil.rmtree(folder)
        job = await transcribe(client, spoken(tmp_path, INVOICE), {"language": "en"})
        assert words(job.result["text"]) == INVOICE


async def test_the_language_can_be_given(both, tmp_path):
    source = spoken(tmp_path, "hello")
    async with both(whisper_model=MODEL) as client:
        assert (await transcribe(client, source, {"language": "de"})).result["language"] == "de"
        job = await transcribe(client, source, {"language": "xx"})
        assert (job.status, job.attempts) == ("failed", 1)
        assert "language must be one that the worker's model knows: af, am" in job.error
        with pytest.raises(Refused, match='language must be a code such as "en"'):
            await transcribe(client, source, {"language": "English"})


async def test_a_result_says_what_was_too_large_for_it(both, tmp_path):
    source = spoken(tmp_path, *[INVOICE, 3] * 8)
    async with both(whisper_model=MODEL, max_payload_bytes=1024) as client:
        job = await transcribe(client, source, {"language": "en"})
        assert job.result["segments"] is None and "text_omitted" not in job.result
        assert "download the output `srt`" in job.result["segments_omitted"]
        assert words(job.result["text"]).count("invoice") == 8
        assert (await subtitles(client, job, tmp_path)).count("invoice") == 8


def test_text_that_is_too_large_is_left_out_and_not_cut():
    result = fitted({"text": "ก" * 400, "segments": [], "duration": 9}, 1024)
    assert result["text"] is None and "too large" in result["text_omitted"]


async def test_a_bad_file_is_fatal_and_a_bad_model_is_not(both, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (overrides := tmp_path / "jobs.toml").write_text('[jobs."audio.transcribe"]\nbackoff = 0')
    source = spoken(tmp_path, MEETING)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{source}\n#EXT-X-ENDLIST"
    mp3 = subprocess.run(["ffmpeg", "-i", source, tmp_path / "a.mp3"], check=True).args[-1]
    async with both(overrides, whisper_model=str(tmp_path)) as client:
        for given, attempts, message in [
            (playlist.encode(), 1, "not an audio or video file"),
            (mp3.read_bytes()[:4000], 1, "cut short"),
            (source, 3, "WHISPER_MODEL must name a Whisper model"),
        ]:
            job = await transcribe(client, given)
            assert (job.status, job.attempts) == ("failed", attempts)
            assert message in job.error


def test_two_workers_convert_a_model_once_and_then_need_no_link(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = (
        "from app.jobs.whisper_model import engine_folder, load\n"
        f"assert load({MODEL!r}, 1).model.is_multilingual\n"
        f"print((engine_folder({MODEL!r}) / 'model.bin').stat().st_mtime_ns)"
    )

    def start(_=None):
        return subprocess.check_output([sys.executable, "-c", script], timeout=100)

    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")  # As it may be behind a mirror.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        one, other = pool.map(start, range(2))
    assert one == other
    assert not list(tmp_path.rglob("*.safetensors"))

    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        assert start() == one
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_folder_of_safetensors_is_converted_again_when_it_changes(tmp_path, monkeypatch):
    from app.jobs.whisper_model import engine_folder, fetch

    fetch(MODEL, folder := tmp_path / "tuned")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = engine_folder(str(folder))
    assert (first / "model.bin").exists() and engine_folder(str(folder)) == first
    (folder / "model.safetensors").touch()
    assert engine_folder(str(folder)) != first


def test_a_full_disk_is_not_taken_for_a_bad_model(monkeypatch):
    from app.jobs import whisper_model

    def fetch(name):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(whisper_model, "engine_folder", fetch)
    with pytest.raises(OSError, match="No space"):
        whisper_model.load(MODEL, 1)


def test_memory_does_not_grow_with_the_recording(tmp_path):
    from app.jobs.whisper_speech import transcribe

    def peak(minutes):
        with (tmp_path / "samples").open("wb") as file:
            file.truncate(minutes * 60 * BYTES_A_SECOND)
        tracemalloc.start()
        try:
            transcribe(None, tmp_path / "samples", "en", lambda seconds: None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(16) < peak(10) * 1.2
