"""media.convert: any audio or video file to one of five formats, with ffmpeg."""

from pathlib import PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from app.jobs import Context, JobError, job

_Seconds = Annotated[float, Meta(ge=0, le=1e6, description="seconds, from 0 to 1,000,000")]

# Fixed arguments, then the option that sets quality, and its values for low, medium and high.
_AUDIO = {
    "mp3": ("-c:a libmp3lame -q:a", "7", "4", "0"),
    "ogg": ("-c:a libvorbis -q:a", "1", "4", "7"),
    "wav": ("-rf64 auto -c:a", "pcm_s16le", "pcm_s16le", "pcm_s24le"),
    "mp4": ("-movflags +faststart -c:a aac -b:a", "64k", "128k", "192k"),
    "webm": ("-c:a libopus -b:a", "48k", "96k", "160k"),
}
_VIDEO = {
    "mp4": ("-c:v libx264 -preset veryfast -crf", "28", "23", "18"),
    "webm": ("-c:v libvpx-vp9 -row-mt 1 -cpu-used 4 -b:v 0 -crf", "40", "33", "24"),
}


class Conversion(Struct, forbid_unknown_fields=True):
    format: Annotated[
        Literal["mp3", "wav", "ogg", "mp4", "webm"],
        Meta(description="mp3, wav, ogg, mp4 or webm"),
    ]
    quality: Annotated[
        Literal["low", "medium", "high"], Meta(description="low, medium or high")
    ] = "medium"
    start: _Seconds = 0
    end: _Seconds | None = None
    max_height: (
        Annotated[int, Meta(ge=16, le=8192, description="pixels, from 16 to 8192")] | None
    ) = None
    channels: Annotated[Literal[1, 2], Meta(description="1 or 2")] | None = None
    sample_rate: (
        Annotated[
            Literal[8000, 16000, 22050, 24000, 32000, 44100, 48000],
            Meta(description="8000, 16000, 22050, 24000, 32000, 44100 or 48000"),
        ]
        | None
    ) = None

    def __post_init__(self) -> None:
        if self.end is not None and self.end < self.start + 0.01:
            raise ValueError("end must be later than start")
        if self.max_height and self.format not in _VIDEO:
            raise ValueError("max_height is for mp4 and webm; remove it")
        if self.sample_rate and self.format == "webm":
            raise ValueError("sample_rate is always 48000 in webm; remove it")


@job(
    "media.convert",
    requires=["ffmpeg", "ffprobe"],
    inputs=["source"],
    outputs={"media": "media"},
    payload=Conversion,
    sandbox=True,
    timeout=6 * 3600,
)
async def convert(ctx: Context, payload: Conversion) -> dict[str, Any]:
    from app.jobs import ffmpeg  # Here, so that an idle worker does not hold it.

    source = ffmpeg.prepare(await ctx.input("source"))
    media = ffmpeg.read_probe(
        ctx.scratch, await ctx.run(*ffmpeg.probe_command(source), check=False)
    )
    video = media.track("video") if payload.format in _VIDEO else None
    audio = media.track("audio") if video else media.sound()
    tracks = [track for track in (video, audio) if track]
    stated = media.seconds(tracks)
    if stated and payload.start >= stated and not media.length_is_guessed:
        raise JobError(f"start must be before the source's end, at {stated:.1f} s", fatal=True)
    expected = min(filter(None, (stated, payload.end)), default=0) - payload.start

    def show_progress(line: str) -> None:
        key, _, value = line.strip().partition("=")
        if key == "out_time_us" and value.isdigit():
            seconds = int(value) / 1e6
            fraction = min(seconds / expected, 1) if expected > 0 else None
            ctx.progress(fraction, f"{seconds:.0f} s converted")

    output = ctx.output("media", f"{PurePath(ctx.input_names['source']).stem}.{payload.format}")
    threads = ("-threads", str(ctx.cores))
    seek = ("-ss", f"{payload.start:f}") if payload.start else ()
    length = ("-t", f"{payload.end - payload.start:f}") if payload.end else ()
    done = await ctx.run(
        *ffmpeg.convert_command(source, tracks, *threads, *seek, *length),
        *length,
        *(_video_options(payload) if video else ()),
        *_audio_options(payload, audio.channels if audio else 0),
        *(("-af", ffmpeg.FILL_GAPS) if audio else ()),
        # A song keeps its title. A phone's video would give away where it was filmed.
        *("-map_metadata", "-1" if media.has_video else "0", "-map_chapters", "-1"),
        *(*threads, "-progress", "pipe:1", "-f", payload.format, output),
        check=False,
        on_line=show_progress,
    )
    ffmpeg.check_conversion(ctx.scratch, done)

    made = ffmpeg.read_probe(ctx.scratch, await ctx.run(*ffmpeg.probe_command(output), check=False))
    duration, picture = made.format.duration or 0, made.track("video")
    media.check_length(done, tracks, payload.start, payload.end, duration)
    if audio:
        media.check_sound(done, source, payload.start, payload.end, duration)
    ctx.progress(1)
    return {
        "duration": round(duration, 3),
        "width": picture and picture.width,
        "height": picture and picture.height,
        "damaged": ffmpeg.found_damage(done),
    }


def _encoder(row: tuple[str, str, str, str], quality: str) -> list[str]:
    arguments, low, medium, high = row
    return [*arguments.split(), {"low": low, "medium": medium, "high": high}[quality]]


def _audio_options(payload: Conversion, source_channels: int) -> list[str]:
    channels = payload.channels or (min(source_channels, 2) if payload.format != "wav" else 0)
    return [
        *_encoder(_AUDIO[payload.format], payload.quality),
        *(("-ac", str(channels)) if channels else ()),
        *(("-ar", str(payload.sample_rate)) if payload.sample_rate else ()),
    ]


def _video_options(payload: Conversion) -> list[str]:
    # Browsers want 8-bit 4:2:0, which needs even sides. ffmpeg has turned the picture upright.
    height = f"min(ih,{payload.max_height})" if payload.max_height else "ih"
    size = f"w='max(2,trunc({height}*dar/2+0.01)*2)':h='max(2,trunc({height}/2)*2)'"
    return [
        *("-vf", f"yadif=deint=interlaced,scale={size}:out_range=tv,setsar=1,format=yuv420p"),
        # A browser's recording claims 1,000 frames a second, which a constant rate would fill.
        *("-fps_mode", "vfr"),
        *_encoder(_VIDEO[payload.format], payload.quality),
    ]
