"""The routes."""

from __future__ import annotations

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kogc.serve.errors import ApiError
from kogc.serve.exchange import Endpoint, json_response
from kogc.serve.requests import ChatRequest, CompletionRequest
from kogc.serve.service import Service


def make_app(service: Service) -> Starlette:
    async def models(request: Request) -> Response:
        service.check_key(request.headers.get("authorization", ""))
        model = {"id": service.name, "object": "model", "created": service.created, "owned_by": "kogc"}
        described = {**model, "max_model_len": service.worker().engine.context}
        if (name := request.path_params.get("name")) is None:
            return json_response({"object": "list", "data": [described]})
        if name != service.name:
            raise ApiError(f"the only model here is `{service.name}`", "model", "model_not_found", 404)
        return json_response(described)

    async def health(request: Request) -> Response:
        refusal = service.refusal()
        return json_response({"status": refusal.code}, 503) if refusal else json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/chat/completions", Endpoint(service, "chat", ChatRequest), methods=["POST"]),
        Route("/v1/completions", Endpoint(service, "completions", CompletionRequest), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error))


async def _error(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        known = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models, GET /health and GET /metrics"
        headers = dict(error.headers or {})
        error = ApiError(f"{error.detail}: this server has {known}", code="unknown_url", status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("a fault in kogc; please report it with the server's log", status=500)
    response = json_response(error.body(), error.status)
    response.headers.update(headers)
    return response
