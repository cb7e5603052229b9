"""/openapi.json, made from the route table and the types that the handlers themselves use."""

import re
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web

from app.access import SECRET_HEADER
from app.web.gate import Route
from app.web.http import answer
from app.web.operations import OPERATIONS, PATH_PARAMETERS, Operation
from app.wire import IDEMPOTENCY_HEADER, ErrorBody

Json = dict[str, Any]
_PARAMETER = re.compile(r"\{(\w+)\}")
_SCHEMES = {
    "API_TOKEN": "The web's API_TOKEN, or a named producer's token",
    "WORKER_TOKEN": "The web's WORKER_TOKEN, or a named worker's token",
    "ADMIN_TOKEN": "The web's ADMIN_TOKEN",
    "READ_TOKEN": "A named reader's token",
}
_ABOUT = (
    "Bodies are UTF-8 JSON, and durations are seconds. During maintenance a producer's request "
    f"that changes anything gets 503, unless it has the secret in {SECRET_HEADER}. "
    f"A post of jobs that has an {IDEMPOTENCY_HEADER} header is safe to repeat."
)


def openapi_route(routes: Sequence[Route]) -> Route:
    """Reads `routes` at the first request, so they may by then have this one too."""
    made: Json = {}

    async def serve(request: web.Request) -> web.Response:
        if not made:
            made.update(document(routes))
        return answer(made)

    return Route("GET", "/openapi.json", serve, None)


def name_of(route: Route) -> str:
    """Its key in OPERATIONS."""
    return f"{route.method} {web.DynamicResource(route.path).canonical}"


def document(routes: Sequence[Route]) -> Json:
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    for route in routes:
        if operation := OPERATIONS.get(name_of(route)):
            method, path = name_of(route).split()
            paths.setdefault(path, {})[method.lower()] = _describe(route, path, operation, schemas)
    schemes = {
        name: {"type": "http", "scheme": "bearer", "description": text}
        for name, text in _SCHEMES.items()
    }
    whole: Json = _portable(
        {
            "openapi": "3.1.0",
            "info": {"title": "Towline", "version": version("towline"), "description": _ABOUT},
            "paths": paths,
            "components": {"schemas": schemas.components, "securitySchemes": schemes},
        }
    )
    return whole


class _Schemas:
    def __init__(self) -> None:
        self.components: Json = {}

    def of(self, kind: Any) -> Json:
        (schema,), found = msgspec.json.schema_components(
            [kind], ref_template="#/components/schemas/{name}"
        )
        for name, component in found.items():
            known = self.components.setdefault(name, component)
            assert known == component, f"two types are named {name}"
        return schema

    def content(self, kind: Any) -> Json:
        """`bytes` stands for a file, and `str` for plain text."""
        if kind is bytes:
            return {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        return {"text/plain" if kind is str else "application/json": {"schema": self.of(kind)}}


def _describe(route: Route, path: str, operation: Operation, schemas: _Schemas) -> Json:
    described: Json = {
        "operationId": operation.name,
        "summary": operation.summary,
        "tags": [route.admits[0].removesuffix("_TOKEN").lower() if route.admits else "open"],
        "security": [{kind: []} for kind in route.admits or ()],
        "parameters": list(_parameters(path, operation, schemas)),
        "responses": {},
    }
    if operation.body is not None:
        content = schemas.content(operation.body)
        described["requestBody"] = {"required": operation.needs_body, "content": content}
    given = operation.answers
    answers = given if isinstance(given, Mapping) else {200: given}
    errors = dict.fromkeys(_errors(route, path, operation), ErrorBody)
    for status, kind in sorted({**errors, **answers}.items()):
        response: Json = {"description": HTTPStatus(status).phrase}
        if kind is not None:
            response["content"] = schemas.content(kind)
        if status == 503:
            response["headers"] = {"Retry-After": {"required": True, "schema": schemas.of(int)}}
        described["responses"][str(status)] = response
    return described


def _errors(route: Route, path: str, operation: Operation) -> Iterator[int]:
    yield from operation.errors
    if route.admits:
        yield from (401, 403, 426, 503)
    if "{" in path:
        yield from (404, 422)
    if operation.query:
        yield 422
    if operation.body is not None:
        yield from (400, 413, 422)


def _parameters(path: str, operation: Operation, schemas: _Schemas) -> Iterator[Json]:
    for found in _PARAMETER.finditer(path):
        kind = PATH_PARAMETERS["/".join(path[: found.end()].split("/")[-2:])]
        yield {"name": found[1], "in": "path", "required": True, "schema": schemas.of(kind)}
    for field in msgspec.structs.fields(operation.query) if operation.query else ():
        schema = _never_null(schemas.of(field.type))
        if not field.required:  # As in a submitted form, an empty one counts as absent.
            schema = {"anyOf": [schema, {"const": ""}]}
        yield {"name": field.name, "in": "query", "required": field.required, "schema": schema}


def _never_null(schema: Json) -> Json:
    """A query has no way to say null."""
    if "anyOf" not in schema:
        return schema
    (kept,) = (option for option in schema["anyOf"] if option != {"type": "null"})
    return {key: value for key, value in schema.items() if key != "anyOf"} | dict(kept)


def _portable(part: Any) -> Any:
    """JSON Schema's patterns are JavaScript's, which spell Python's anchors another way."""
    if isinstance(part, list):
        return [_portable(one) for one in part]
    if not isinstance(part, dict):
        return part
    if isinstance(pattern := part.get("pattern"), str):
        part = part | {"pattern": pattern.replace(r"\A", "^").replace(r"\Z", "$")}
    return {key: _portable(value) for key, value in part.items()}
