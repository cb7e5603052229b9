"""Reading requests and writing answers. Handlers return data or raise ApiError."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Any

import msgspec
from aiohttp import StreamReader, http_exceptions, web

from app.json_slips import with_slip
from app.limits import MIB
from app.validation import explain
from app.wire import ErrorBody, Problem

ENVELOPE_BYTES = 64 * 1024  # Room around a payload or a result for the fields beside it.
BODY_SILENCE_S = 120
_BROKEN_BODY = (web.RequestPayloadError, http_exceptions.HttpProcessingError, ConnectionError)
_encode = msgspec.json.Encoder().encode
_LONE_SURROGATE = re.compile(r"\\ud[89ab]..(?!\\ud[c-f])", re.IGNORECASE)
_JSON = {"Content-Type": "application/json"}
_decode_floats_as_ints = msgspec.json.Decoder(
    float_hook=lambda text: int(number) if (number := float(text)).is_integer() else number
).decode


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    def response(self) -> web.Response:
        response = answer(ErrorBody(Problem(self.code, str(self))), self.status)
        response.headers.update(self.headers or {})
        return response


def invalid(message: str) -> ApiError:
    return ApiError(422, "invalid", message)


def answer(body: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode(body), status=status, headers=_JSON)


class LateAnswer:
    """A 200 whose headers may go ahead, so both ends have less to do once its body is known."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._stream = web.StreamResponse(headers=_JSON)

    async def send_headers(self) -> None:
        if self._request.version >= (1, 1):  # Before chunks, only a close could end the body.
            await self._stream.prepare(self._request)

    async def of(self, body: Awaitable[object]) -> web.StreamResponse:
        try:
            value = await body
        except Exception:
            # It is too late for an error's status. A broken answer tells the client as much.
            if self._stream.prepared and self._request.transport:
                self._request.transport.close()
            raise
        if not self._stream.prepared:
            return answer(value)
        with contextlib.suppress(ConnectionError):
            await self._stream.write_eof(_encode(value))
        return self._stream


async def _next_chunk(body: StreamReader) -> bytes:
    try:
        if body.is_eof():  # It has all come, as most do with their headers.
            return body.read_nowait()
        async with asyncio.timeout(BODY_SILENCE_S):
            return await body.readany()
    except (*_BROKEN_BODY, TimeoutError):
        message = "the body is cut short, or is not what its Content-Encoding says; send it again"
        raise ApiError(400, "bad_body", message) from None


async def body_chunks(request: web.Request) -> AsyncIterator[bytes]:
    """The body as it comes, decompressed."""
    while not request.content.at_eof():
        yield await _next_chunk(request.content)


async def read_body(request: web.Request, max_bytes: int = MIB, setting: str = "") -> bytes:
    """The body, decompressed. Stops reading as soon as it is known to be too large."""
    chunks, size, body = [], 0, request.content
    too_large = (request.content_length or 0) > max_bytes
    while not too_large and not body.at_eof():
        chunks.append(await _next_chunk(body))
        too_large = (size := size + len(chunks[-1])) > max_bytes
    if too_large:
        fix = f"send less, or raise {setting} on the web" if setting else "send less"
        raise ApiError(413, "too_large", f"the body is over {max_bytes:,} bytes; {fix}")
    return b"".join(chunks)


async def read_text(request: web.Request, max_bytes: int = MIB, setting: str = "") -> str:
    try:
        return (await read_body(request, max_bytes, setting)).decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        message = f"the body is not UTF-8 (at byte {error.start}); encode the JSON as UTF-8"
        raise ApiError(400, "bad_json", message) from None


class Shape[T]:
    """The type that a body or a query must have."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._decode = msgspec.json.Decoder(kind).decode

    def of_json(self, text: str) -> T:
        try:
            return self._decode_whole_floats_too(text)
        except msgspec.ValidationError as error:
            raise invalid(explain(error, self._kind, whole="the body")) from None
        except msgspec.DecodeError as error:
            problem = str(error).removeprefix("JSON is malformed: ") if text else "it is empty"
            problem = with_slip(problem, text)
            if _LONE_SURROGATE.search(text):  # msgspec may call this "truncated".
                problem = "it escapes half of a surrogate pair; cut text between characters"
            raise ApiError(400, "bad_json", f"the body is not valid JSON: {problem}") from None
        except RecursionError:
            message = "the body is nested far too deep; flatten it to within MAX_JSON_DEPTH levels"
            raise ApiError(422, "too_deep", message) from None

    def _decode_whole_floats_too(self, text: str) -> T:
        """In JSON 5.0 is a whole number. msgspec takes it only together with "5", which is not."""
        try:
            return self._decode(text)
        except msgspec.ValidationError as error:
            if "got `float`" not in str(error):
                raise
        self._decode(_encode(_decode_floats_as_ints(text)))
        return msgspec.json.decode(text, type=self._kind, strict=False)

    def of_query(self, request: web.Request) -> T:
        """An empty parameter counts as absent, as in a submitted form."""
        given: dict[str, Any] = {}
        for name, value in request.query.items():
            if name in given:
                raise invalid(f"{name} is in the query twice; give it once")
            if value:
                given[name] = value
        try:
            query = msgspec.convert(given, self._kind, strict=False)
            if nulls := [name for name in given if getattr(query, name, "") is None]:
                msgspec.convert({name: given[name] for name in nulls}, self._kind)  # Raises.
            return query
        except msgspec.ValidationError as error:
            raise invalid(explain(error, self._kind, whole="the query")) from None
        except UnicodeError:
            raise invalid("the query is not UTF-8; percent-encode it as UTF-8") from None
