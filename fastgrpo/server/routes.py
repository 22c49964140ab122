"""The Starlette application."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.responses import Response as HttpResponse
from starlette.routing import Route

from fastgrpo.server.calls import ApiError, Event, Outcome, Pending, Responder
from fastgrpo.server.chat_completions import ChatCompletion
from fastgrpo.server.keys import Keys
from fastgrpo.server.responses import Response

LARGEST_BODY = 4 * 2**20  # bytes
_MOST_DROPPED = 16 * LARGEST_BODY
_ROUTES = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
_GONE = ApiError("The client has gone.", status=499)

Exchange = ChatCompletion | Response


def application(keys: Keys) -> Starlette:
    routes = [
        Route("/v1/chat/completions", partial(_complete, keys, ChatCompletion), methods=["POST"]),
        Route("/v1/responses", partial(_complete, keys, Response), methods=["POST"]),
        Route("/v1/models", partial(_list_models, keys)),
        Route("/v1/models/{name}", partial(_describe_model, keys)),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _refuse)
    return Starlette(routes=routes, exception_handlers=handlers)


async def _refuse(request: Request, error: Exception) -> HttpResponse:
    if isinstance(error, HTTPException):
        error = ApiError(f"This server has only {_ROUTES}.", status=error.status_code)
    refusal = error if isinstance(error, ApiError) else _GONE
    return JSONResponse(refusal.body(), refusal.status)


def _responder(keys: Keys, request: Request) -> Responder:
    _, _, key = request.headers.get("authorization", "").partition(" ")
    return keys.responder(key.strip(), request.headers.get("host", ""))


async def _list_models(keys: Keys, request: Request) -> HttpResponse:
    models = [_model(name) for name in _responder(keys, request).models]
    return JSONResponse({"object": "list", "data": models})


async def _describe_model(keys: Keys, request: Request) -> HttpResponse:
    name = request.path_params["name"]
    _check_model(name, _responder(keys, request))
    return JSONResponse(_model(name))


def _model(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "fastgrpo"}


def _check_model(name: str, responder: Responder) -> None:
    if name not in responder.models:
        message = f"There is no model {name!r:.80} here. Ask for {responder.models[0]!r}."
        raise ApiError(message, status=404, param="model", code="model_not_found")


async def _complete(
    keys: Keys, protocol: Callable[[bytes], Exchange], request: Request
) -> HttpResponse:
    responder = _responder(keys, request)
    exchange = protocol(await _body(request))
    _check_model(exchange.call.model, responder)

    events: asyncio.Queue[Event] = asyncio.Queue()
    pending = Pending(exchange.call, partial(_put, asyncio.get_running_loop(), events))
    responder.submit(pending)
    watcher = asyncio.create_task(_watch_the_client(request, pending, responder))
    first = await events.get()
    if isinstance(first, str):
        stream = _stream(exchange, events, watcher)
        return StreamingResponse(stream, media_type="text/event-stream")
    watcher.cancel()
    if isinstance(first, ApiError):
        return await _refuse(request, first)
    return JSONResponse(exchange.whole(first))


async def _body(request: Request) -> bytes:
    """A client reads the refusal only once it has sent all, so some more is read and dropped."""
    body = bytearray()
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= LARGEST_BODY:
            body += chunk
        elif size > _MOST_DROPPED:
            break
    if size > LARGEST_BODY:
        raise ApiError(f"The body is over {LARGEST_BODY >> 20} MiB. Send less.", status=413)
    return bytes(body)


def _put(loop: asyncio.AbstractEventLoop, events: asyncio.Queue[Event], event: Event) -> None:
    with suppress(RuntimeError):  # The server has stopped.
        loop.call_soon_threadsafe(events.put_nowait, event)


async def _watch_the_client(request: Request, pending: Pending, responder: Responder) -> None:
    await request.receive()  # After the body, only a disconnection can come.
    pending.is_dropped = True
    pending.send(_GONE)
    responder.wake()


async def _stream(
    exchange: Exchange, events: asyncio.Queue[Event], watcher: asyncio.Task[None]
) -> AsyncIterator[str]:
    yield "".join(exchange.opening())
    event = await events.get()
    while isinstance(event, str):
        yield "".join(exchange.text(event))
        event = await events.get()
    watcher.cancel()
    if isinstance(event, Outcome):
        yield "".join(exchange.ending(event))
    else:
        yield "".join(exchange.failure(event))
