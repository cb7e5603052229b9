"""audio.transcribe: the words in an audio or video file, with Whisper."""

import os
from pathlib import PurePath
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from app.jobs import BlockingContext, Finished, JobError, job

_RATE = 16_000
# What the model hub's client reads to find its way, and the caches.
_HUB_VARIABLES = """
    HF_ENDPOINT HF_HOME HF_TOKEN HF_HUB_CACHE HF_HUB_OFFLINE HF_HUB_DISABLE_XET
    HF_HUB_DOWNLOAD_TIMEOUT HF_HUB_ETAG_TIMEOUT XDG_CACHE_HOME
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE
"""


class Transcription(Struct, forbid_unknown_fields=True):
    language: (
        Annotated[str, Meta(pattern=r"\A[a-z]{2,3}\Z", description='a code such as "en" or "th"')]
        | None
    ) = None


# A plain `def`, so that the model stays loaded in the handler's process between jobs.
@job(
    "audio.transcribe",
    requires=["ffmpeg", "ffprobe"],
    imports=["faster_whisper", "safetensors"],
    inputs=["source"],
    outputs={"srt": "transcript.srt"},
    payload=Transcription,
    sandbox=True,
    concurrency=1,
    timeout=6 * 3600,
    env={"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    pass_env=["WHISPER_MODEL", "WORKER_CORES", *_HUB_VARIABLES.split()],
)
def transcribe(ctx: BlockingContext, payload: Transcription) -> dict[str, Any]:
    from app.jobs import ffmpeg  # Here, so that an idle worker does not hold it.

    ctx.progress(0, "reading the sound")
    # Only ffmpeg is confined, so only ffmpeg decodes the producer's file.
    source, samples = ffmpeg.prepare(ctx.input("source")), ctx.scratch / "samples"
    media = ffmpeg.read_probe(ctx.scratch, ctx.run(*ffmpeg.probe_command(source), check=False))
    tracks = [media.sound()]

    def decode(filters: str) -> Finished:
        raw = ("-af", filters, "-ac", "1", "-ar", str(_RATE), "-f", "s16le", samples)
        done = ctx.run(*ffmpeg.convert_command(source, tracks), *raw, check=False)
        ffmpeg.check_conversion(ctx.scratch, done)
        return done

    done = decode(ffmpeg.FILL_GAPS)
    duration = samples.stat().st_size / 2 / _RATE
    media.check_length(done, tracks, 0, None, duration)
    media.check_sound(done, source, 0, None, duration)

    ctx.progress(0, "loading the model")
    from app.jobs import whisper_model, whisper_speech  # Too heavy for the roles' own processes.

    model = whisper_model.load(os.environ["WHISPER_MODEL"], int(os.environ["WORKER_CORES"]))
    if payload.language and payload.language not in model.supported_languages:
        known = ", ".join(sorted(model.supported_languages))
        raise JobError(f"language must be one that the worker's model knows: {known}", fatal=True)

    def reached(seconds: float) -> None:
        ctx.progress(min(seconds / duration, 1), f"{seconds:.0f} of {duration:.0f} s transcribed")

    reached(0)
    language, found = whisper_speech.transcribe(model, samples, payload.language, reached)
    if not found and tracks[0].channels == 2:  # With a miswired microphone, the two cancel out.
        decode(f"{ffmpeg.FILL_GAPS},pan=mono|c0=c0")
        language, found = whisper_speech.transcribe(model, samples, payload.language, reached)
    reached(duration)

    segments = [{"start": s.start, "end": s.end, "text": " ".join(s.text.split())} for s in found]
    srt = ctx.output("srt", f"{PurePath(ctx.input_names['source']).stem}.srt")
    srt.write_text(as_srt(segments), encoding="utf-8")
    result = {
        "text": "".join(segment.text for segment in found).strip(),
        "language": language,
        "duration": round(duration, 3),
        "segments": segments,
        "damaged": ffmpeg.found_damage(done),
    }
    return fitted(result, ctx.max_result_bytes)


def fitted(result: dict[str, Any], max_bytes: int) -> dict[str, Any]:
    """Leaves out, and names, what does not fit. The subtitles have all of it."""
    for field in ("segments", "text"):
        if len(msgspec.json.encode(result)) > max_bytes:
            note = "too large for a result; download the output `srt`"
            result = result | {field: None, f"{field}_omitted": note}
    return result


def as_srt(segments: list[dict[str, Any]]) -> str:
    return "".join(
        f"{number}\n{_clock(segment['start'])} --> {_clock(segment['end'])}\n{segment['text']}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def _clock(seconds: float) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"
