"""What the programs of types with report_output have printed, until it is sent.

A program is never slowed. What it prints faster than it can be sent gives way to what comes later.
"""

import asyncio
import codecs
from collections.abc import Callable

from app.protocol import MAX_PRINTED_CHARACTERS, AttemptId, Printed

UNSENT_CHARACTERS = 256 * 1024  # Of each attempt.
# As ended attempts pile up, each further one keeps only its last lines, and then nothing.
_CROWDED_CHARACTERS, _FULL_CHARACTERS = 1024 * 1024, 4 * 1024 * 1024
_LAST_LINES_CHARACTERS = 2048
_OVERHEAD_CHARACTERS = 128


class Transcript:
    """One attempt's."""

    def __init__(self, attempt: AttemptId, on_news: Callable[[Transcript], None]) -> None:
        self.attempt, self._on_news = attempt, on_news
        self.unsent = ""
        self.ended = False
        self._pieces = self._left_out = 0

    def stream(self) -> Callable[[bytes], None]:
        """Takes one stream's chunks, which may end within a character, and then b""."""
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

        def add(chunk: bytes) -> None:
            if not self.ended and (text := decode(chunk, not chunk)):
                self.unsent += text
                self.keep_last(UNSENT_CHARACTERS)
                self._on_news(self)

        return add

    def keep_last(self, characters: int) -> None:
        if (excess := len(self.unsent) - characters) > 0:
            self._left_out += excess
            self.unsent = self.unsent[excess:]

    def take(self, characters: int) -> Printed:
        text, self.unsent = self.unsent[:characters], self.unsent[characters:]
        left_out, self._left_out = self._left_out, 0
        self._pieces += 1
        return Printed(*self.attempt, self._pieces, text, left_out, self.ended and not self.unsent)


class OutputBoard:
    def __init__(self) -> None:
        self.open: dict[AttemptId, Transcript] = {}
        self._in_turn: dict[AttemptId, Transcript] = {}
        self._ended: dict[AttemptId, int] = {}  # What each was charged, until all of it is taken.
        self._charged = 0
        self.news = asyncio.Event()  # Set while there is anything to take.

    def of(self, attempt: AttemptId) -> Transcript:
        return self.open.setdefault(attempt, Transcript(attempt, self._line_up))

    def end(self, attempt: AttemptId) -> None:
        if not (transcript := self.open.pop(attempt, None)):
            return
        transcript.ended = True
        if self._charged > _FULL_CHARACTERS:
            self._in_turn.pop(attempt, None)
            return
        if self._charged > _CROWDED_CHARACTERS:
            transcript.keep_last(_LAST_LINES_CHARACTERS)
        self._ended[attempt] = charge = len(transcript.unsent) + _OVERHEAD_CHARACTERS
        self._charged += charge
        self._line_up(transcript)

    def take(self) -> list[Printed]:
        """As much as one request may hold. An attempt that has more goes to the back."""
        pieces, room = [], MAX_PRINTED_CHARACTERS
        for attempt in list(self._in_turn):
            if room <= 0:
                break
            transcript = self._in_turn.pop(attempt)
            pieces.append(piece := transcript.take(room))
            room -= len(piece.text) + _OVERHEAD_CHARACTERS
            if transcript.unsent:
                self._line_up(transcript)
            else:
                self._charged -= self._ended.pop(attempt, 0)
        if not self._in_turn:
            self.news.clear()
        return pieces

    def _line_up(self, transcript: Transcript) -> None:
        self._in_turn[transcript.attempt] = transcript
        self.news.set()
