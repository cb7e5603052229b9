"""Templates, the files that they link to, and how they put numbers and times."""

import functools
import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from aiohttp import web
from markupsafe import Markup

from app.spans import duration, roughly
from app.web.http import ApiError
from app.wire import DELIVERY_PREFIX, is_decision

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_HERE = Path(__file__).parent
_STATIC = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_TERMINAL_CODE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # A colour or a move.
    r"|\x1b\][^\a\x1b\n]*(\a|\x1b\\)"  # A title or a link.
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"
)


def as_printed(text: str) -> str:
    """Much as a terminal would show it."""
    lines = _TERMINAL_CODE.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def compact(number: float) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{unit}"
    return f"{number:.3g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ago(moment: datetime, now: datetime) -> str:
    if (seconds := abs((now - moment).total_seconds())) < 1:
        return "now"
    return f"{roughly(seconds)} ago" if moment < now else f"in {roughly(seconds)}"


def stamp(moment: datetime, text: str | None = None) -> Markup:
    """The script puts it in the reader's zone: as the text, or else as the tooltip."""
    utc = moment.astimezone(UTC)
    in_full = f"{utc:%Y-%m-%d %H:%M:%S} UTC"
    if text is None:
        return Markup('<time datetime="{}">{}</time>').format(utc.isoformat(), in_full)
    return Markup('<time datetime="{}" title="{}">{}</time>').format(utc.isoformat(), in_full, text)


def link(path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


@functools.cache
def _static(name: str) -> tuple[bytes, str]:
    body = (_HERE / "static" / name).read_bytes()
    return body, f"/static/{name}?{hashlib.sha256(body).hexdigest()[:12]}"


async def static_file(request: web.Request) -> web.Response:
    if (name := request.match_info["name"]) not in _STATIC:
        raise ApiError(404, "not_found", "there is no such file")
    body, path = _static(name)
    # During an upgrade, a page from one web may ask another for its version.
    keep = "max-age=31536000, immutable" if request.path_qs == path else "no-store"
    headers = {**HEADERS, "Cache-Control": keep}
    return web.Response(body=body, content_type=_STATIC[name], charset="utf-8", headers=headers)


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"link": link, "static": lambda name: _static(name)[1]}
_templates.globals["DELIVERY_PREFIX"] = DELIVERY_PREFIX
_templates.tests["decision"] = is_decision
_templates.tests["admitting"] = lambda names, name: names is None or name in names
_templates.filters |= {
    "ago": lambda moment, now: stamp(moment, ago(moment, now)),
    "as_printed": as_printed,
    "compact": compact,
    "counted": counted,
    "duration": duration,
    "number": "{:,}".format,
    "stamp": stamp,
    "until": lambda start, end: duration((end - start).total_seconds()),
}


def render(template: str, values: Mapping[str, Any]) -> str:
    return _templates.get_template(f"{template}.html").render(values)
