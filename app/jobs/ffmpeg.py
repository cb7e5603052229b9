"""How to have ffmpeg read an untrusted file, and what its complaints mean.

Nothing here runs a program, so `async def` and plain `def` handlers can both use it.
"""

import math
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from app.jobs import Finished, JobError
from app.jobs.worker_faults import check_machine

# Only formats that hold their own data: a playlist or a manifest names other files and hosts.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dv,eac3,flac,flv,gif,matroska,mov,mp3,mpeg,"
    "mpegts,mxf,ogg,rm,w64,wav,wv"
)
_READ = ("-v", "level+warning", "-protocol_whitelist", "file", "-format_whitelist", _FORMATS)
# Keeps times true where the sound starts late or has gaps.
FILL_GAPS = "aresample=async=1:first_pts=0"

# Sound files and broadcasts often have a bad packet or two, so only a share of them fails a job.
_MAX_LOSS = 0.05
_EXIT_TOO_MANY_ERRORS = 69
_PADDING_S = 0.5  # Codecs and headers disagree a little about a whole file's length.
_HEARD_RATE = 1000
# In these a whole recording can have gaps, such as where a caller was muted.
_MAY_PAUSE = ("matroska", "mov", "flv", "ogg", "asf", "rm")
_OGG_MAX_PAGE_BYTES = 65_307
_RIFF_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write to a pipe claim this much or more.
_CUT_SHORT = "source is cut short: {}; upload the whole file"
_WORKER_TROUBLES = {
    "Cannot allocate memory": "ffmpeg ran out of memory on the worker",
    "Unknown encoder|Unrecognized option|No such filter|Decoder .* not found|no decoder found": (
        "the worker's ffmpeg lacks a codec or an option that this job needs; "
        "install a full build of ffmpeg 5.1 or later"
    ),
}


class Stream(Struct):
    index: int
    codec_type: str = ""
    codec_name: str = "unknown"
    codec_tag_string: str = ""
    start_time: float = 0
    duration: float | None = None
    channels: int = 0
    width: int = 0
    height: int = 0
    disposition: dict[str, int] = {}
    tags: dict[str, str] = {}

    def __post_init__(self) -> None:
        # Matroska gives a track's own length only as a tag.
        clock = re.fullmatch(r"(\d{1,4}):(\d\d):(\d\d\.\d+)", self.tags.get("DURATION", ""))
        if clock and self.duration is None:
            self.duration = int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])

    @property
    def kind(self) -> str:
        return "cover" if self.disposition.get("attached_pic") else self.codec_type


class _Container(Struct):
    format_name: str
    start_time: float = 0
    duration: float | None = None


class Media(Struct):
    """What ffprobe found in a file."""

    format: _Container
    streams: list[Stream] = []
    length_is_guessed: bool = False
    has_only_bit_rate: bool = False

    @property
    def has_video(self) -> bool:
        return any(stream.kind == "video" for stream in self.streams)

    def track(self, kind: str) -> Stream | None:
        """The "audio" or "video" that a player would choose."""
        tracks = [stream for stream in self.streams if stream.kind == kind]
        known = [stream for stream in tracks if stream.codec_name != "unknown"]
        if tracks and not known:
            raise JobError(
                f"source has {kind} in a codec that ffmpeg does not know; export it again "
                "in a common format",
                fatal=True,
            )
        return max(known, key=lambda stream: stream.disposition.get("default", 0), default=None)

    def sound(self) -> Stream:
        if track := self.track("audio"):
            return track
        raise JobError("source has no sound; send a file with an audio track", fatal=True)

    def seconds(self, tracks: list[Stream]) -> float:
        """How long these tracks should be; 0 if the file does not say."""
        whole = (self.format.duration or 0) - max(self.format.start_time, 0)
        return max(0, *(min(track.duration or whole, whole or math.inf) for track in tracks))

    def check_length(
        self, done: Finished, tracks: list[Stream], start: float, end: float | None, got: float
    ) -> None:
        """ffmpeg succeeds on half a file. `got` is how many seconds it gave from `start` on."""
        stated = self.seconds(tracks)
        wanted = min(stated, end or stated) - start
        # In a video, one track may simply end before the others.
        suspect = found_damage(done) or not self.has_video
        if suspect and not self.length_is_guessed and got < wanted - _PADDING_S:
            facts = f"it should last {stated:.1f} s, but ends at {start + got:.1f} s"
            raise JobError(_CUT_SHORT.format(facts), fatal=True)

    def check_sound(
        self, done: Finished, file: Path, start: float, end: float | None, got: float
    ) -> None:
        """ffmpeg skips what it cannot find packets in, often with no word, and reads on."""
        sound, kind = self.sound(), self.format.format_name
        # A seek may land late, which would look like a loss.
        if not found_damage(done) and (start or kind.startswith(_MAY_PAUSE)):
            return
        if self.has_only_bit_rate:
            return
        stated, late = self.seconds([sound]), sound.start_time - self.format.start_time
        wanted = min(stated, end or stated) - max(start, late)
        if kind.startswith("mpeg"):  # Its timestamps may jump, and ffmpeg closes such a gap.
            wanted = min(wanted, got)
        lost = wanted - file.with_name("heard").stat().st_size / _HEARD_RATE
        if lost > max(wanted * _MAX_LOSS, _PADDING_S):
            facts = f"{lost:.1f} s of its {wanted:.1f} s of sound cannot be read"
            raise JobError(f"source is damaged: {facts}; send another copy", fatal=True)


def prepare(source: Path) -> Path:
    """Checks what ffmpeg does not, and gives the file a name with no extension to mislead it."""
    if not source.stat().st_size:
        raise JobError("source is empty; upload the file again", fatal=True)
    if missing := _missing_bytes(source):
        raise JobError(_CUT_SHORT.format(f"it lacks {missing:,} bytes or more"), fatal=True)
    plain = source.with_name("media")
    plain.symlink_to(source.name)
    return plain


def _missing_bytes(source: Path) -> int:
    """ffmpeg takes what is left of a WAV, an AVI or an Ogg for all of it."""
    size = source.stat().st_size
    with source.open("rb") as file:
        head = file.read(8)
        file.seek(max(size - _OGG_MAX_PAGE_BYTES, 0))
        tail = file.read()
    if head.startswith(b"RIFF"):
        stated = int.from_bytes(head[4:], "little")  # Some writers count these eight bytes too.
        return stated + 8 - size if size < stated < _RIFF_UNKNOWN_SIZE else 0
    if head.startswith(b"OggS") and (at := tail.rfind(b"OggS\0")) >= 0:
        # A page is 26 bytes, a count, that many lengths, then the data.
        count = int.from_bytes(tail[at + 26 : at + 27])
        return max(at + 27 + count + sum(tail[at + 27 : at + 27 + count]) - len(tail), 0)
    return 0


def probe_command(file: Path) -> list[str]:
    entries = (
        f"format={','.join(_Container.__struct_fields__)}"
        f":stream={','.join(Stream.__struct_fields__)}:stream_tags=DURATION"
        ":stream_disposition=default,attached_pic:packet_side_data=side_data_type"
    )
    first_packets = ("-read_intervals", "%+#16")  # They show whether it is encrypted.
    return ["ffprobe", *_READ, *first_packets, "-show_entries", entries, "-of", "json", str(file)]


def read_probe(scratch: Path, done: Finished) -> Media:
    if done.code > 0 and "moov atom not found" in done.stderr:
        raise JobError(_CUT_SHORT.format("its index is missing"), fatal=True)
    _check_exit(
        scratch,
        done,
        "source is not an audio or video file in a known format, or is damaged; "
        "send the recording itself, not a playlist, a picture or a document",
    )
    media = msgspec.json.decode(done.stdout, type=Media, strict=False)
    if (
        '"Encryption info"' in done.stdout
        or "DRM protected" in done.stderr
        or any(stream.codec_tag_string in ("drms", "drmi", "aavd") for stream in media.streams)
    ):
        raise JobError("source is encrypted (DRM); send a copy without protection", fatal=True)
    # These three have only timestamps, which may jump.
    has_no_header = media.format.format_name in ("mpeg", "mpegts", "ogg")
    media.has_only_bit_rate = "Estimating duration" in done.stderr
    media.length_is_guessed = has_no_header or media.has_only_bit_rate
    return media


def convert_command(file: Path, tracks: list[Stream], *input_options: str) -> list[str]:
    """Output options and the output file go after it."""
    # A byte for each millisecond that was really decoded, for `check_sound`.
    count = ("-ac", "1", "-ar", str(_HEARD_RATE), "-f", "u8", str(file.with_name("heard")))
    sound = [track for track in tracks if track.kind == "audio"]
    return [
        *("ffmpeg", "-y", "-nostdin", "-nostats", "-max_error_rate", str(_MAX_LOSS)),
        *("-abort_on", "empty_output", *_READ, *input_options, "-i", str(file)),
        *(("-map", f"0:{sound[0].index}", *count) if sound else ()),
        *(part for track in tracks for part in ("-map", f"0:{track.index}")),
    ]


def check_conversion(scratch: Path, done: Finished) -> None:
    if done.code > 0 and "Empty output" in done.stderr and not found_damage(done):
        raise JobError("source has nothing to play, or ends before `start`", fatal=True)
    _check_exit(
        scratch, done, "source is damaged: too much of it cannot be decoded; send another copy"
    )


def found_damage(done: Finished) -> bool:
    # A WAV of unknown size always ends in a "corrupt" packet.
    pattern = r"\[error\]" if "[wav @" in done.stderr else r"\[error\]|Packet corrupt|corrupt dec"
    return bool(re.search(pattern, done.stderr))


def _check_exit(scratch: Path, done: Finished, if_bad_file: str) -> None:
    """Blames the file only on evidence, since that ends the job for good."""
    for pattern, trouble in _WORKER_TROUBLES.items():
        if done.code and re.search(pattern, done.stderr):
            raise JobError(trouble) from RuntimeError(done.stderr)
    evidence = (
        "Invalid data found|not on whitelist|End of file|partial file|ended prematurely"
        "|[Cc]ould not find codec parameters"
        "|/media: (Invalid argument|Operation not permitted)"  # What some demuxers say instead.
    )
    ended_itself = 0 < done.code < 255  # ffmpeg catches SIGTERM, and exits with 255.
    bad_file = done.code == _EXIT_TOO_MANY_ERRORS or (
        ended_itself and re.search(evidence, done.stderr)
    )
    check_machine(scratch, "ffmpeg", done, failed=done.code != 0 and not bad_file)
    if bad_file:
        raise JobError(if_bad_file, fatal=True) from RuntimeError(done.stderr)
