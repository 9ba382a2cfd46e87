"""One request for a completion, from its first byte to its reply's last, with a client that may leave or stall."""

from __future__ import annotations

import asyncio
import json
import time
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kogc.serve.errors import ApiError
from kogc.serve.replies import Reply
from kogc.serve.requests import Request
from kogc.serve.service import Service
from kogc.serve.worker import Job

STALL_SECONDS = 30  # for a client to send its body, or to take more of its reply
KEEP_ALIVE_SECONDS = 10  # proxies close a stream that is silent for long
CHUNK_SECONDS = 0.005  # between chunks: one for each token of a fast kernel would cost both sides more than the token
_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 1 << 20, 64
_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Any, status: int = 200) -> Response:
    """In ASCII, since a model's JSON can spell half a character, which UTF-8 cannot."""
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


class Endpoint:
    """An ASGI application. Starlette's responses would not notice a client that leaves before it is written to."""

    def __init__(self, service: Service, name: str, kind: type[Request]) -> None:
        self._service, self._name, self._kind = service, name, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, status = HttpRequest(scope, receive), 500

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        try:
            status = await self._exchange(http, send_in_time)
        except (ClientDisconnect, TimeoutError):
            status = _LEFT
        finally:
            self._service.metrics.requests.labels(self._name, status).inc()

    async def _exchange(self, http: HttpRequest, send: Send) -> int:
        service = self._service
        try:
            service.check_key(http.headers.get("authorization", ""))
            context = service.worker().engine.context
            with service.place():
                body = await _read_body(http, _BODY_BYTES + _BODY_BYTES_PER_TOKEN * context)
                answering = asyncio.create_task(self._answer(body, http, send))
                leaving = asyncio.ensure_future(http.receive())  # after the body, only a disconnection can come
                try:
                    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                    return answering.result() if answering.done() else _LEFT
                finally:
                    answering.cancel()
                    leaving.cancel()
        except ApiError as error:
            return await _refuse(error.with_traceback(None), http, send)  # its frames hold the body, in a cycle

    async def _answer(self, body: bytes, http: HttpRequest, send: Send) -> int:
        arrived = time.monotonic()
        request, task = await self._service.prepare(self._kind, body)
        worker, job, reply = self._service.worker(), Job(task, arrived), Reply(request, self._service.name)
        worker.submit(job)
        try:
            return await (_stream(job, reply, http, send) if reply.streamed else _whole(job, reply, http, send))
        finally:
            worker.cancel(job)


async def _read_body(http: HttpRequest, most: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > most:
                    cause = f"the request is over the limit of {most:,} bytes, far more than fits the context"
                    raise ApiError(cause, code="request_too_large", status=413)
    except TimeoutError:
        raise ApiError(f"the request took over {STALL_SECONDS} seconds to arrive", code="timeout", status=408) from None
    return bytes(body)


async def _whole(job: Job, reply: Reply, http: HttpRequest, send: Send) -> int:
    pieces, outcome = await job.take_all()
    if isinstance(outcome, ApiError):
        return await _refuse(outcome, http, send)
    await json_response(reply.whole(pieces, outcome))(http.scope, http.receive, send)
    return 200


async def _refuse(error: ApiError, http: HttpRequest, send: Send) -> int:
    await json_response(error.body(), error.status)(http.scope, http.receive, send)
    return error.status


async def _stream(job: Job, reply: Reply, http: HttpRequest, send: Send) -> int:
    """The status waits for the first text, so that a load balancer can retry a request that fails in the queue."""
    pieces, outcome = await job.take(KEEP_ALIVE_SECONDS)
    if isinstance(outcome, ApiError) and not pieces:
        return await _refuse(outcome, http, send)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while True:
        if isinstance(outcome, ApiError):
            events = [*map(json.dumps, reply.chunks(pieces, None)), json.dumps(outcome.body())]
        else:
            events = [*map(json.dumps, reply.chunks(pieces, outcome)), *["[DONE]"] * bool(outcome)]
        text = "".join(f"data: {event}\n\n" for event in events) or ": waiting\n\n"
        await send({"type": "http.response.body", "body": text.encode(), "more_body": outcome is None})
        if outcome:
            return outcome.status if isinstance(outcome, ApiError) else 200
        await asyncio.sleep(CHUNK_SECONDS)
        pieces, outcome = await job.take(KEEP_ALIVE_SECONDS)
