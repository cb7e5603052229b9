"""Keys: where files are in the store. They are the same in a folder and in a bucket."""

import re
from uuid import UUID

OUR_FOLDER = "towline"
_MAX_BYTES, _MAX_SEGMENT_BYTES = 1024, 255


def our_key(file_id: UUID) -> str:
    return f"{OUR_FOLDER}/files/{file_id.hex[:2]}/{file_id}"


def why_not_a_key(key: str) -> str | None:
    """What is wrong with a user's key, as the end of the sentence "it must ..."."""
    segments = key.split("/")
    if re.search(r"[\x00-\x1f\x7f\\]", key) or {"", ".", ".."} & set(segments):
        return "be a plain path such as docs/7.pdf, with no .. or \\, and no / at either end"
    sizes = [len(segment.encode(errors="replace")) for segment in segments]
    if sum(sizes) + len(sizes) - 1 > _MAX_BYTES or max(sizes) > _MAX_SEGMENT_BYTES:
        return f"be at most {_MAX_BYTES} bytes, and {_MAX_SEGMENT_BYTES} between slashes"
    if segments[0].casefold() == OUR_FOLDER:
        return f"be outside {OUR_FOLDER}/, which is Towline's own"
    return None
