"""JSON as people type or save it. It is sent as it was written, so that no number changes."""

import json
import os
import re
import sys
from pathlib import Path

from app.commands.base import Exit, Failure
from app.json_slips import CURLY_QUOTES, slip_at

MAX_BYTES = 256 * 2**20  # The most that MAX_PAYLOAD_BYTES can be.


def read_json(given: str, option: str) -> bytes:
    """`given` is the JSON itself, or @FILE, or - for stdin."""
    try:
        text = _text_of(given)
        value = json.loads(
            text,
            parse_int=len,
            parse_float=len,
            parse_constant=_no_constant,
            object_pairs_hook=_once,
        )
        json.dumps(value, ensure_ascii=False).encode()
        return text.strip().encode()
    except OSError as error:
        problem = f"{error.filename or 'stdin'}: {error.strerror}"
    except UnicodeDecodeError as error:
        problem = f"it is not UTF-8 (at byte {error.start}); save it as UTF-8"
    except UnicodeEncodeError:
        problem = "it has half of a surrogate pair; cut text between characters"
    except json.JSONDecodeError as error:
        problem = _explain(error, given)
    except RecursionError:
        problem = "it is nested far too deep; flatten it"
    except ValueError as error:
        problem = str(error)
    raise Failure(f"{option}: {problem}", Exit.USAGE)


def _text_of(given: str) -> str:
    if given == "-":
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    elif given.startswith("@"):
        with Path(os.path.expanduser(given[1:])).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    else:
        data = os.fsencode(given)
    if len(data) > MAX_BYTES:
        raise ValueError("it is far too large for a payload; send it with --file")
    return data.decode(json.detect_encoding(data))


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number; write null, or a text")


def _once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f'"{name}" is in one object twice; keep one')
        members[name] = value
    return members


def _explain(error: json.JSONDecodeError, given: str) -> str:
    if not error.doc.strip():
        return "it is empty; give JSON, such as {}"
    if os.path.isfile(given):
        return f"this is not JSON; to read the file, write @{given}"
    rest = error.doc[error.pos :]
    line = rest.partition("\n")[0]
    cause = slip_at(rest)
    if error.msg == "Extra data" and rest[0] in '{["':
        cause = "there is more than one value; a job takes one"
    elif not rest.strip():
        cause = "it ends too soon; close each { and ["
    elif not cause and re.search("[\u201c-\u201f]", line):
        cause = CURLY_QUOTES
    cause = cause or error.msg.lower().removesuffix(" at").removesuffix(" starting")
    return f"line {error.lineno}, column {error.colno}, at `{line[:20].strip()}`: {cause}"
