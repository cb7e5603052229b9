import array
import asyncio
import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import wave
from types import SimpleNamespace

import pytest
from support import needs, run, until

from app.client import Refused
from app.jobs import ffmpeg

pytestmark = needs("ffmpeg", "ffprobe")
TONE = "-f lavfi -i sine=440:d=3"
PICTURE = "-f lavfi -i testsrc=d=3:s=160x120:r=10"


@pytest.fixture
def make(tmp_path):
    def make(name, arguments, *, piped=False):
        """Written to a pipe, a file cannot state its length, as in a live recording."""
        command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *arguments.split()]
        done = subprocess.run(
            [*command, "-" if piped else name], cwd=tmp_path, check=True, stdout=subprocess.PIPE
        )
        if piped:
            (tmp_path / name).write_bytes(done.stdout)
        return tmp_path / name

    return make


async def attempt(client, source, name="clip.bin", **payload):
    file = await client.upload(source, name=name)
    return await run(client, "media.convert", payload, files={"source": file.id})


async def convert(client, source, name="clip.bin", **payload):
    """The job, and its output as ffprobe sees it."""
    job = await attempt(client, source, name, **payload)
    assert job.status == "done", job.error
    path = source.with_name(f"out-{job.id}")
    await client.download(job.files["media"].id, path)
    command = ["ffprobe", "-v", "error", "-show_format", "-show_streams", "-of", "json", path]
    found = json.loads(subprocess.check_output(command))
    streams = {stream["codec_type"]: stream for stream in found["streams"]}
    return job, {**found["format"], **streams, "path": path}


def pitch(make, file):
    with wave.open(str(make("pitch.wav", f"-i {file.name} -ac 1 -ar 16000"))) as sound:
        samples = array.array("h", sound.readframes(sound.getnframes()))
        rises = sum(a < -500 <= b for a, b in itertools.pairwise(samples))
        return rises * sound.getframerate() / len(samples)


def refused(job, words):
    assert (job.status, job.attempts) == ("failed", 1), (words, job)
    assert words in job.error
    assert "/" not in job.error


async def test_each_format_has_the_sound_and_the_length_of_the_source(both, make):
    source = make("a.mkv", f"{PICTURE} {TONE}")
    codecs = {
        "mp3": ("mp3", None),
        "wav": ("pcm_s16le", None),
        "ogg": ("vorbis", None),
        "mp4": ("aac", "h264"),
        "webm": ("opus", "vp9"),
    }
    async with both() as client:
        for format, expected in codecs.items():
            job, out = await convert(client, source, "-ไทย ../a%d.png", format=format)
            assert (out["audio"]["codec_name"], out.get("video", {}).get("codec_name")) == expected
            assert format in out["format_name"]
            assert float(out["duration"]) == pytest.approx(3, abs=0.15)
            assert pitch(make, out["path"]) == pytest.approx(440, rel=0.03)
            assert job.result["duration"] == pytest.approx(3, abs=0.15)
            assert job.result["damaged"] is False


async def test_options_choose_the_part_the_size_and_the_sound(both, make):
    rising = "-f lavfi -i aevalsrc=sin(2*PI*t*(300+300*floor(t)))/4:d=3"
    source = make("a.mkv", f"{PICTURE} {rising}")
    part = {"start": 1, "end": 2, "max_height": 60, "channels": 2, "sample_rate": 16000}
    async with both() as client:
        job, out = await convert(client, source, format="mp4", **part)
        assert float(out["duration"]) == pytest.approx(1, abs=0.11)
        assert pitch(make, out["path"]) == pytest.approx(600, rel=0.06)
        assert (job.result["width"], job.result["height"]) == (80, 60)
        assert (out["audio"]["channels"], out["audio"]["sample_rate"]) == (2, "16000")

        _, low = await convert(client, source, format="mp4", quality="low", max_height=720)
        _, high = await convert(client, source, format="mp4", quality="high", end=60)
        assert int(low["size"]) < int(high["size"])
        assert low["video"]["height"] == 120
        refused(await attempt(client, source, format="mp3", start=9), "before the source's end")


async def test_a_bad_payload_is_refused_at_enqueue(start_web):
    async with start_web() as web:
        file = await web.client.upload(b"x", name="a")
        for payload, words in [
            ({}, "format is missing"),
            ({"format": "avi"}, "must be mp3, wav, ogg, mp4 or webm"),
            ({"format": "mp3", "args": "-i x"}, "args is not known"),
            ({"format": "mp3", "start": "-i"}, "start must be seconds"),
            ({"format": "mp3", "start": 2, "end": 1}, "end must be later than start"),
            ({"format": "mp3", "max_height": 100}, "max_height is for mp4 and webm"),
            ({"format": "webm", "sample_rate": 8000}, "always 48000"),
        ]:
            with pytest.raises(Refused, match=words):
                await web.client.enqueue("media.convert", payload, files={"source": file.id})


async def test_a_phones_video_becomes_an_upright_mp4_for_browsers(both, make):
    odd = "-f lavfi -i testsrc=d=1:s=161x121:r=10 -pix_fmt yuv444p10le -c:v libx264"
    source = make("a.mp4", f"{odd} -metadata location=+13.7563+100.5018/")
    data = bytearray(source.read_bytes())
    matrix = data.index(b"tkhd") + 44  # ffmpeg's options for this differ between versions.
    turned = (0, 1, 0, -1, 0)
    data[matrix : matrix + 20] = b"".join((n << 16).to_bytes(4, signed=True) for n in turned)
    source.write_bytes(data)
    assert b"loci" in data
    async with both() as client:
        _, out = await convert(client, source, format="mp4")
    video, made = out["video"], out["path"].read_bytes()
    assert (video["width"], video["height"], video["pix_fmt"]) == (120, 160, "yuv420p")
    assert "side_data_list" not in video
    assert made.index(b"moov") < made.index(b"mdat")
    assert b"loci" not in made


async def test_wide_pixels_are_made_square_and_no_frame_is_added(both, make):
    pause = r"select=lt(n\,5)+gte(n\,25) -fps_mode vfr"
    source = make("a.mkv", f"{PICTURE} -vf setsar=2,{pause}")
    async with both() as client:
        _, out = await convert(client, source, format="mp4")
    video = out["video"]
    assert (video["width"], video["height"], video["nb_frames"]) == (320, 120, "10")


async def test_songs_surround_sound_and_silent_films(both, make):
    make("cover.png", f"{PICTURE} -frames:v 1")
    song = make("a.mp3", f"{TONE} -i cover.png -map 0 -map 1 -c:v copy -metadata title=Song")
    async with both() as client:
        job, out = await convert(client, song, format="mp4")
        assert "video" not in out and job.result["width"] is None
        assert out["tags"]["title"] == "Song"
        surround = make("a.ac3", f"{TONE} -ac 6")
        for format in ("mp3", "webm"):
            _, out = await convert(client, surround, format=format)
            assert out["audio"]["channels"] == 2
        _, out = await convert(client, make("a.flac", f"{TONE} -ar 192000"), format="ogg")
        assert pitch(make, out["path"]) == pytest.approx(440, rel=0.03)
        film = make("a.gif", PICTURE)
        _, out = await convert(client, film, format="mp4")
        assert "audio" not in out and out["video"]["nb_frames"] == "30"
        refused(await attempt(client, film, format="mp3"), "has no sound")


async def test_a_whole_file_is_not_taken_for_a_cut_one(both, make):
    quiet_start = "-f lavfi -i anoisesrc=d=2,adelay=1000"  # Its length is guessed far too long.
    sources = [
        make("live.webm", f"{TONE} -f webm", piped=True),
        make("live.wav", f"{TONE} -f wav", piped=True),
        make("headless.mp3", f"{quiet_start} -q:a 2 -write_xing 0"),
        make("short-sound.mkv", f"-f lavfi -i testsrc=d=6:s=32x32:r=5 {TONE}"),
        make("voice.opus", TONE),
        make("two-tracks.mka", f"{TONE} -f lavfi -i sine=d=6 -map 0 -map 1"),
        make("muted.webm", rf"{TONE} -af aselect=not(between(t\,1\,2))"),
        make("broadcast.ts", f"{PICTURE} {TONE}"),
    ]
    async with both() as client:
        for source in sources:
            job, out = await convert(client, source, format="wav")
            assert float(out["duration"]) == pytest.approx(3, abs=0.15), source
            assert job.result["damaged"] is False, source
        late = make("late.ts", f"{PICTURE} -itsoffset 1 {TONE}")
        for part in ({"end": 2}, {"start": 1.5, "end": 2.5}):
            await convert(client, late, format="wav", **part)


async def test_half_a_file_fails(both, make):
    film = f"{PICTURE} {TONE}"
    sources = [
        (make("index-first.mp4", f"{film} -movflags +faststart"), "mp4"),
        (make("index-last.mp4", film), "mp4"),
        *((make(f"a.{kind}", film), "mp4") for kind in ("mkv", "avi", "flv")),
        *(
            (make(f"a.{kind}", "-f lavfi -i sine=d=9"), "ogg")
            for kind in ("mp3", "wav", "flac", "ogg")
        ),
    ]
    async with both() as client:
        whole = ((source.read_bytes(), format) for source, format in sources)
        cut = (attempt(client, it[: len(it) * 6 // 10], format=format) for it, format in whole)
        for job in await asyncio.gather(*cut):
            refused(job, "source is cut short")


async def test_a_little_damage_is_reported_and_much_of_it_fails(both, make):
    source = make("a.m4a", "-f lavfi -i sine=440:d=10")
    data = source.read_bytes()
    async with both() as client:
        source.write_bytes(data[:20000] + b"\x55" * 400 + data[20400:])
        job, out = await convert(client, source, format="wav")
        assert job.result["damaged"] is True
        assert float(out["duration"]) == pytest.approx(10, abs=0.1)
        source.write_bytes(data[:20000] + b"\x55" * 30000 + data[50000:])
        refused(await attempt(client, source, format="wav"), "source is damaged")


async def test_a_file_with_a_third_overwritten_fails(both, make):
    noise = "-f lavfi -i anoisesrc=d=12:seed=1"
    film = f"-f lavfi -i testsrc=d=12:s=32x32:r=5 {noise}"
    sources = [make(f"a.{kind}", noise) for kind in ("flac", "ogg", "opus", "wma")]
    sources += [make(f"a.{kind}", film) for kind in ("mkv", "ts", "avi")]
    async with both() as client:
        for source in sources:
            data = source.read_bytes()
            third = len(data) // 3
            data = data[:third] + random.Random(1).randbytes(third) + data[2 * third :]
            refused(await attempt(client, data, format="wav"), "source is damaged")


async def test_the_wrong_kind_of_file_fails_at_once(both, make):
    key = "00112233445566778899aabbccddeeff"
    drm = f"-encryption_scheme cenc-aes-ctr -encryption_key {key} -encryption_kid {key}"
    async with both() as client:
        for source, words in [
            (b"", "is empty"),
            (b"Minutes of the meeting\n" * 99, "not an audio or video file"),
            (b"ID3\x04\0\0\0\0\0\0" + bytes(999), "not an audio or video file"),
            (make("a.mp3", TONE).read_bytes()[:300], "or is damaged"),
            (make("a.png", f"{PICTURE} -frames:v 1"), "not an audio or video file"),
            (make("a.mp4", f"{PICTURE} {TONE} {drm}"), "is encrypted"),
            (make("a.wav", f"{TONE} -t 0"), "nothing to play"),
        ]:
            refused(await attempt(client, source, "a.mp3", format="mp4"), words)


def overrides(tmp_path, options):
    file = tmp_path / "overrides.toml"
    file.write_text(f'[jobs."media.convert"]\n{options}\n')
    return file


@pytest.mark.parametrize("sandbox", ["true", "false"])
async def test_a_playlist_reaches_no_file_and_no_host(both, make, tmp_path, sandbox):
    """Without the sandbox too, so that ffmpeg's own whitelists are known to hold."""
    secret, visits = make("secret.mp4", f"{TONE} -movflags +frag_keyframe+empty_moov"), []

    def visited(reader, writer):
        visits.append(writer)
        writer.close()

    async with (
        await asyncio.start_server(visited, "127.0.0.1", 0) as listener,
        both(overrides(tmp_path, f"sandbox = {sandbox}")) as client,
    ):
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/a.mp4"
        jobs = []
        for target in (secret, url):
            playlists = {
                "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST",
                "a.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
                "a.mpd": (
                    '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static" '
                    'mediaPresentationDuration="PT3S"><Period><AdaptationSet contentType="audio">'
                    f'<Representation id="1" mimeType="audio/mp4"><BaseURL>{target}</BaseURL>'
                    "</Representation></AdaptationSet></Period></MPD>"
                ),
            }
            for name, text in playlists.items():
                jobs.append(await attempt(client, text.encode(), name, format="wav"))
    assert not visits
    assert not any(job.status == "done" for job in jobs)
    for job in jobs:
        refused(job, "not a playlist")


def with_ffmpeg(tmp_path, script):
    """Overrides that put a script in ffmpeg's place. The real one is $FFMPEG in it."""
    (program := tmp_path / "ffmpeg").write_text(f"#!/bin/bash\n{script}\n")
    program.chmod(0o755)
    env = f'PATH = "{tmp_path}:{os.environ["PATH"]}", FFMPEG = "{shutil.which("ffmpeg")}"'
    return overrides(tmp_path, f"sandbox = false\nbackoff = 0\nmax_attempts = 2\nenv = {{ {env} }}")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo Invalid data found >&2; kill -9 $$", "ffmpeg was killed"),
        ('exec "$FFMPEG" "${@/libmp3lame/absent}"', "lacks a codec"),
    ],
)
async def test_the_workers_trouble_is_retried(both, make, tmp_path, script, words):
    async with both(with_ffmpeg(tmp_path, script)) as client:
        job = await attempt(client, make("a.wav", TONE), format="mp3")
    assert (job.status, job.attempts) == ("failed", 2)
    assert words in job.error


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
def test_a_write_that_finds_no_space_is_a_full_disk(make, tmp_path):
    argv = [*ffmpeg.convert_command(make("a.wav", TONE), []), "-f", "mp3", "/dev/full"]
    done = subprocess.run(argv, capture_output=True, text=True)
    with pytest.raises(OSError) as raised:
        ffmpeg.check_conversion(tmp_path, SimpleNamespace(code=done.returncode, stderr=done.stderr))
    assert raised.value.errno == errno.ENOSPC


async def test_progress_shows_while_it_runs(both, make, tmp_path):
    async with both(with_ffmpeg(tmp_path, 'exec "$FFMPEG" -re "$@"')) as client:
        file = await client.upload(make("a.wav", "-f lavfi -i sine=d=20"), name="a.wav")
        job_id = await client.enqueue("media.convert", {"format": "mp3"}, files={"source": file.id})

        async def under_way():
            progress = (await client.get(job_id)).progress
            return progress and 0.02 < (progress.fraction or 0) < 0.9 and progress

        assert "s converted" in (await until(under_way)).message
