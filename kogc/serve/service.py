"""What the endpoints share: the model once it has loaded, and the right to use it."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from kogc.api.engine import Engine
from kogc.serve.errors import ApiError
from kogc.serve.metrics import Metrics
from kogc.serve.prompts import Prompts, Task
from kogc.serve.requests import Request, read_request
from kogc.serve.worker import Worker


class Service:
    def __init__(self, name: str, api_key: str | None, queue: int) -> None:
        """`queue` is how many requests may wait behind those that are running."""
        self.name, self.created, self.metrics = name, int(time.time()), Metrics()
        self._api_key, self._places, self._admitted = api_key, queue + 1, 0
        self._loaded: tuple[Prompts, Worker] | None = None
        self._preparer = ThreadPoolExecutor(1, "kogc-prompts")  # one thread, so that requests keep their order
        self.metrics.ready.set_function(lambda: self.refusal() is None)

    def start(self, engine: Engine, prompts: Prompts) -> None:
        engine.eos_tokens = prompts.reader.eos_tokens(engine.eos_tokens)
        self._places += engine.parallel - 1
        self._loaded = prompts, Worker(engine, self.metrics)

    def close(self) -> None:
        """Requests get errors from now on, and the engine is idle."""
        if self._loaded:
            self._loaded[1].close()
        self._preparer.shutdown()

    def refusal(self) -> ApiError | None:
        """Why no request can be served now. Its code is the status that /health gives."""
        if self._loaded is None:
            return ApiError("the model is still loading", code="loading", status=503)
        found = self._loaded[1].refusal
        return found and ApiError(str(found), code=found.code, status=found.status)  # a raised one gathers frames

    def worker(self) -> Worker:
        if refusal := self.refusal():
            raise refusal
        assert self._loaded
        return self._loaded[1]

    def is_key(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        if self._api_key is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(key.strip().encode(), self._api_key.encode())

    def check_key(self, authorization: str) -> None:
        if self._api_key is not None and not self.is_key(authorization):
            cause = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
            raise ApiError(cause, code="invalid_api_key", status=401)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Held from before a body is read until its reply is sent, so the places bound the server's memory."""
        if self._admitted >= self._places:
            raise ApiError("the queue is full; try again shortly", code="queue_full", status=429)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def prepare(self, kind: type[Request], body: bytes) -> tuple[Request, Task]:
        def work() -> tuple[Request, Task]:
            engine, request = self.worker().engine, read_request(kind, body)
            assert self._loaded
            return request, self._loaded[0].task(request, engine)

        self.worker()  # the preparer takes no work after `close`
        return await asyncio.get_running_loop().run_in_executor(self._preparer, work)
