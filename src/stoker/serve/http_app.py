"""The protocol's HTTP endpoints, as an ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.serve import http_body
from stoker.serve.auth import Guard
from stoker.serve.errors import Cause, RequestError
from stoker.serve.http_body import Piece
from stoker.serve.models import NO_MODEL_CONTROL, SERVER_METADATA, Model, Repository

Endpoint = Callable[[Request], Awaitable[Response]]

_ERROR_HEADERS = {Cause.UNAUTHENTICATED: {"www-authenticate": "Bearer"}, Cause.OVERLOADED: {"retry-after": "1"}}
# Many clients offer compression unasked, and for a small reply it costs more than it saves.
_SMALLEST_COMPRESSED_REPLY = 16 * 2**10
_SMALL_REPLY = 64 * 2**10
_SENT_AT_A_TIME = 2**20


class Delegated(Response):
    """Hands the rest of an exchange to an ASGI application."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def create_app(repository: Repository, guard: Guard) -> Starlette:
    async def infer(request: Request) -> Response:
        return Delegated(partial(_infer, repository, repository.find(*_model_key(request)), request))

    async def model_ready(request: Request) -> Response:
        return JSONResponse({"name": repository.find(*_model_key(request)).name, "ready": True})

    async def metrics(_: Request) -> Response:
        return Response(repository.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def model_control(_: Request) -> Response:
        raise RequestError(NO_MODEL_CONTROL)

    def guarded(path: str, endpoint: Endpoint, method: str = "GET") -> Route:
        async def check_then_answer(request: Request) -> Response:
            guard.check(request.headers.get("authorization", ""))
            return await endpoint(request)

        return Route(path, endpoint if guard.is_open else check_then_answer, methods=[method])

    def model_routes(prefix: str) -> list[Route]:
        return [
            guarded(f"{prefix}/infer", infer, "POST"),
            guarded(f"{prefix}/ready", model_ready),
            guarded(f"{prefix}/config", _json(lambda request: repository.find(*_model_key(request)).config())),
            guarded(prefix, _json(lambda request: repository.metadata(*_model_key(request)))),
        ]

    routes = [
        *model_routes("/v2/models/{name}"),
        *model_routes("/v2/models/{name}/versions/{version}"),
        # Probes seldom carry a token, and these two reveal nothing.
        Route("/v2/health/live", _json(lambda _: {"live": True})),
        # The protocol's text names this field "live"; other servers answer with "ready".
        Route("/v2/health/ready", _json(lambda _: {"live": True, "ready": True})),
        guarded("/v2", _json(lambda _: SERVER_METADATA)),
        guarded("/v2/repository/index", _json(lambda _: repository.index()), "POST"),
        guarded("/v2/repository/models/{action:path}", model_control, "POST"),
        guarded("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={RequestError: _refuse, HTTPException: _refuse})


def _json(describe: Callable[[Request], object]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return JSONResponse(describe(request))

    return endpoint


def _model_key(request: Request) -> tuple[str, str]:
    return request.path_params["name"], request.path_params.get("version", "")


async def _infer(
    repository: Repository, model: Model, request: Request, _: Scope, receive: Receive, send: Send
) -> None:
    has_started = False

    async def answer() -> None:
        nonlocal has_started
        pieces, headers = await _reply_to(request, repository, model)
        has_started = True
        await _send(pieces, headers, send)

    try:
        # The place is taken before the body is read, and kept until the client has taken the reply.
        async with model.admit():
            return await answer()
    except RequestError:
        if not has_started:
            raise
    # It is too late to say so. The connection is overdue, and is about to be cut off.
    while (await receive())["type"] != "http.disconnect":
        pass


async def _reply_to(request: Request, repository: Repository, model: Model) -> tuple[list[Piece], dict[str, str]]:
    body = await _read_body(request, repository.limits.max_request_bytes)
    header = request.headers.get(http_body.JSON_LENGTH_HEADER)
    length = http_body.json_length(body, header)
    if header is not None and length == 0:
        parsed = http_body.parse_raw_request(model.interface, body)
    else:
        parsed = await repository.decoders.run(length, http_body.parse_request, model.interface, body, length)
    del body
    pieces, headers = await http_body.render_reply(model, parsed, await model.infer(parsed.inference))
    if sum(map(len, pieces)) >= _SMALLEST_COMPRESSED_REPLY and (
        encoding := http_body.choose_encoding(request.headers.get("accept-encoding", ""))
    ):
        pieces = await asyncio.to_thread(http_body.compress, pieces, encoding)
        headers["content-encoding"] = encoding
    return pieces, headers


async def _send(pieces: list[Piece], headers: dict[str, str], send: Send) -> None:
    """`send` waits until the client has taken what went before, so little of a reply is ever beyond its reach."""
    size = sum(map(len, pieces))
    raw_headers = [(name.encode(), str(value).encode()) for name, value in {**headers, "content-length": size}.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
    if size > _SMALL_REPLY:
        for piece in pieces:
            for start in range(0, len(piece), _SENT_AT_A_TIME):
                part = bytes(piece[start : start + _SENT_AT_A_TIME])
                await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body", "body": b"" if size > _SMALL_REPLY else b"".join(pieces)})


async def _read_body(request: Request, limit: int) -> bytes:
    if http_body.parse_length("content-length", request.headers.get("content-length", "0")) > limit:
        raise http_body.too_large(limit)
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > limit:
                raise http_body.too_large(limit)
            chunks.append(chunk)
    except ClientDisconnect:
        raise RequestError("The client hung up.", Cause.CANCELLED) from None
    body = b"".join(chunks)
    encoding = request.headers.get("content-encoding", "identity").lower()
    return body if encoding == "identity" else await asyncio.to_thread(http_body.decompress, body, encoding, limit)


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    assert isinstance(error, RequestError)
    return JSONResponse({"error": str(error)}, error.cause.http_status, _ERROR_HEADERS.get(error.cause))
