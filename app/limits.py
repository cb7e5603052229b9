"""How large and how deep JSON may be. Both roles check, so the check stands here."""

import itertools

from msgspec import Raw, Struct

MIB = 2**20
GIB = 2**30
MAX_ERROR_CHARACTERS = 4000
MAX_PROGRESS_CHARACTERS = 500
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_AS_STEPS = bytes.maketrans(b"[]", b"\x01\xff")
_QUICK_ROUNDS = 4


class Limits(Struct, frozen=True):
    payload_bytes: int = 8 * MIB  # For a payload, a result or a job's meta.
    json_depth: int = 64
    batch_jobs: int = 10_000
    batch_bytes: int = 32 * MIB
    file_bytes: int = 50 * GIB

    def check_file(self, size: int) -> None:
        if size > self.file_bytes:
            raise TooLarge(
                f"the file is over the limit of {self.file_bytes:,} bytes; "
                "make it smaller, or raise MAX_FILE_BYTES on the web"
            )

    def check(self, value: Raw, what: str) -> None:
        """Raises OverLimit, naming `what`, for a valid JSON text that is too large or too deep."""
        size = len(value)
        if size > self.payload_bytes:
            raise TooLarge.for_payload(what, size, self)
        if size > 2 * self.json_depth and _deeper_than(bytes(value), self.json_depth):
            raise TooDeep.for_json(what, self)


class OverLimit(Exception):
    """Its text holds sizes and names only, so it may be shown to anyone."""


class TooLarge(OverLimit):
    @classmethod
    def for_payload(cls, what: str, size: int, limits: Limits) -> TooLarge:
        return cls(
            f"{what} is {size:,} bytes, over the limit of {limits.payload_bytes:,}; "
            "make it smaller, or raise MAX_PAYLOAD_BYTES on the web"
        )


class TooDeep(OverLimit):
    @classmethod
    def for_json(cls, what: str, limits: Limits) -> TooDeep:
        return cls(
            f"{what} is nested more than {limits.json_depth} levels deep; "
            "flatten it, or raise MAX_JSON_DEPTH on the web"
        )


def _deeper_than(json: bytes, levels: int) -> bool:
    """Measures without parsing: a parse would build every value only to throw it away."""
    if json.count(b"[") + json.count(b"{") <= levels:
        return False
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping pairs of quotes first leaves few pieces to split into, and changes no bracket's side.
    structure = unescaped.translate(_AS_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = b"".join(structure.split(b'"')[::2])
    # Each round takes away the innermost level everywhere, leaving little of most JSON to walk.
    for _ in range(rounds := min(levels, _QUICK_ROUNDS)):
        steps = steps.replace(b"[]", b"")
    depths = itertools.accumulate(memoryview(steps.translate(_AS_STEPS)).cast("b"), initial=0)
    return max(depths) > levels - rounds


def excerpt(text: str, characters: int = MAX_ERROR_CHARACTERS) -> str:
    """The head and tail of a text, with nothing in it that UTF-8 or Postgres would refuse."""
    if len(text) > characters:
        gap = "\n[... truncated ...]\n"
        half = (characters - len(gap)) // 2
        text = text[:half] + gap + text[-half:]
    return text.encode(errors="replace").decode().replace("\0", "\N{REPLACEMENT CHARACTER}")
