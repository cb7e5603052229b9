"""From a file of raw samples to timed text, in bounded memory. Needs the extra `transcribe`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from faster_whisper import WhisperModel
from faster_whisper.vad import VadOptions, get_speech_timestamps
from numpy.typing import NDArray

Samples = NDArray[np.float32]
RATE = 16_000
# The engine takes about 3 GB for each hour that it is given at once.
_WINDOW_S = 300
# Whisper invents words for silence, so it hears only speech. A stretch is at most half a window,
# so that the one that is left for the next window never starts where this one did.
_SPEECH = VadOptions(min_speech_duration_ms=100, max_speech_duration_s=_WINDOW_S / 2)


@dataclass
class Segment:
    start: float
    end: float
    text: str


def transcribe(
    model: WhisperModel, file: Path, language: str | None, reached: Callable[[float], None]
) -> tuple[str | None, list[Segment]]:
    """`file` has mono 16-bit samples. A segment's text starts with a space where one belongs."""
    segments = []
    for stretches in _speech_by_window(file):
        if stretches and not language:
            language = _language(model, np.concatenate([samples for _, samples in stretches]))
        for offset, samples in stretches:
            # Given its earlier text, Whisper can repeat one mistake for minutes.
            found, _ = model.transcribe(samples, language, condition_on_previous_text=False)
            for segment in found:
                start, end = (
                    round(offset + min(time, len(samples) / RATE), 2)
                    for time in (segment.start, segment.end)
                )
                if segment.text.strip():
                    segments.append(Segment(start, end, segment.text))
                reached(end)
    return language, segments


def _language(model: WhisperModel, speech: Samples) -> str:
    if not model.model.is_multilingual:
        return "en"
    return str(model.detect_language(speech, language_detection_segments=3)[0])


def _speech_by_window(file: Path) -> Iterator[list[tuple[float, Samples]]]:
    """Each stretch of speech, with its start in seconds."""
    position, total = 0, file.stat().st_size // 2
    while position < total:
        window = np.fromfile(file, "<i2", _WINDOW_S * RATE, offset=position * 2) / np.float32(2**15)
        spans = get_speech_timestamps(window, _SPEECH)
        step = len(window)
        if spans and position + step < total and spans[-1]["end"] > step - RATE:
            step = spans.pop()["start"] or step  # The window's edge may be inside a word.
        yield [((position + s["start"]) / RATE, window[s["start"] : s["end"]]) for s in spans]
        position += step
