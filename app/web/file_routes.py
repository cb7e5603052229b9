"""The routes that move files: /v1 for producers, and /worker for an attempt's own files."""

import functools
import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web
from msgspec import Struct

from app.errors import did_you_mean
from app.protocol import AttemptId
from app.queue import attempts, files
from app.queue.database import Database
from app.queue.files import Place
from app.storage.store import Store
from app.web.attempts import attempt_id, held_again, superseded
from app.web.bearers import BEARER
from app.web.downloads import send_file, send_published
from app.web.fence import hidden_files
from app.web.gate import Route, TokenKind
from app.web.http import ApiError, Shape, answer, body_chunks, invalid, read_text
from app.web.job_files import file_id_of, key_of
from app.web.uploads import Uploads
from app.wire import FILE_ROLE, Checksum, File, FileName, JobFiles, NewUpload, Sha256

_Locate = Callable[[web.Request], Awaitable[tuple[Place, str | None]]]


class StreamQuery(Struct, forbid_unknown_fields=True):
    name: FileName | None = None
    sha256: Sha256 | None = None


_STREAM_QUERY, _NEW_UPLOAD, _CHECKSUM = Shape(StreamQuery), Shape(NewUpload), Shape(Checksum)


@dataclass
class FileRoutes:
    db: Database
    store: Store
    uploads: Uploads

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/files", self.upload, ("API_TOKEN",), keeps_limits=True),
            Route("GET", "/v1/files/{id}", self.download, ("API_TOKEN",), keeps_limits=True),
            *self._in_parts("/v1/uploads/{role}", self._producers_place, "API_TOKEN"),
            Route("GET", "/worker/{id}/files/{role}", self.get_input, ("WORKER_TOKEN",)),
            Route("PUT", "/worker/{id}/files/{role}", self.put_output, ("WORKER_TOKEN",)),
            *self._in_parts("/worker/{id}/uploads/{role}", self._outputs_place, "WORKER_TOKEN"),
        ]

    def _in_parts(self, path: str, locate: _Locate, token: TokenKind) -> list[Route]:
        steps = [
            ("POST", "", self.begin),
            ("POST", "/parts/{number:[0-9]{1,9}}", self.sign_part),
            ("PUT", "/parts/{number:[0-9]{1,9}}", self.put_part),
            ("POST", "/finish", self.finish),
        ]
        return [
            Route(method, path + end, functools.partial(step, locate), (token,), keeps_limits=True)
            for method, end, step in steps
        ]

    async def upload(self, request: web.Request) -> web.Response:
        place = Place(None, str(uuid.uuid4()))
        return answer(await self._stream(request, place, None, "file"), 201)

    async def download(self, request: web.Request) -> web.StreamResponse:
        file_id = file_id_of(request.match_info["id"])
        file = file_id and (await files.published(self.db, [file_id])).get(file_id)
        if not file or await hidden_files(self.db, request[BEARER], [file.id]):
            message = "there is no file with this id; unused uploads go after a day, and other "
            raise ApiError(404, "not_found", message + "files with their last job")
        return await send_published(request, self.db, self.store, file)

    async def get_input(self, request: web.Request) -> web.StreamResponse:
        inputs = (await self._files_of(attempt_id(request))).inputs
        role = request.match_info["role"]
        if role not in inputs:
            raise ApiError(404, "not_found", f"no such input; {did_you_mean(role, inputs)}")
        given = inputs[role]
        key = key_of(given)
        if self.store.signs:
            return web.Response(status=307, headers={"Location": await self.store.sign_read(key)})
        return await send_file(request, self.store, key, given.name, given.sha256)

    async def put_output(self, request: web.Request) -> web.Response:
        place, save_to = await self._outputs_place(request)
        return answer(await self._stream(request, place, save_to, place.role))

    async def begin(self, locate: _Locate, request: web.Request) -> web.Response:
        new = _NEW_UPLOAD.of_json(await read_text(request))
        return answer(await self.uploads.begin(*await locate(request), new))

    async def sign_part(self, locate: _Locate, request: web.Request) -> web.Response:
        (place, _), number = await locate(request), int(request.match_info["number"])
        return answer(
            await self.uploads.sign_part(place, number, _CHECKSUM.of_query(request).sha256)
        )

    async def put_part(self, locate: _Locate, request: web.Request) -> web.Response:
        (place, _), number = await locate(request), int(request.match_info["number"])
        sha256 = _CHECKSUM.of_query(request).sha256
        await self.uploads.write_part(place, number, sha256, _size(request), body_chunks(request))
        return answer({"ok": True})

    async def finish(self, locate: _Locate, request: web.Request) -> web.Response:
        place, _ = await locate(request)
        return answer(await self.uploads.finish(place, _CHECKSUM.of_query(request).sha256))

    async def _stream(
        self, request: web.Request, place: Place, save_to: str | None, default_name: str
    ) -> File:
        query = _STREAM_QUERY.of_query(request)
        if request.content_type == "multipart/form-data":
            raise invalid("send the file itself as the body, not a form: curl --data-binary @FILE")
        name, chunks = query.name or default_name, body_chunks(request)
        return await self.uploads.stream(place, save_to, name, chunks, _size(request), query.sha256)

    async def _producers_place(self, request: web.Request) -> tuple[Place, None]:
        if not (chosen := file_id_of(request.match_info["role"])):
            raise invalid("the path must end in a new random UUID, which names this upload")
        return Place(None, str(chosen)), None

    async def _outputs_place(self, request: web.Request) -> tuple[Place, str | None]:
        attempt, role = attempt_id(request), request.match_info["role"]
        if not re.fullmatch(FILE_ROLE, role):
            raise invalid("an output's name must be up to 64 letters, digits, _ and -")
        return Place(attempt, role), (await self._files_of(attempt)).save_to.get(role)

    async def _files_of(self, attempt: AttemptId) -> JobFiles:
        if job := await held_again(self.db, attempt):
            return job.files
        if (await attempts.recorded_outcomes(self.db, [attempt])).get(attempt) in (
            "done",
            "failed",
        ):
            raise ApiError(409, "already_ended", "this claim's outcome has already been recorded")
        raise superseded()


def _size(request: web.Request) -> int | None:
    """Of the file, where the headers tell it."""
    return None if "Content-Encoding" in request.headers else request.content_length
