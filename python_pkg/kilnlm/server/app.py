"""The routes, as an ASGI application."""

import time

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route

from kilnlm.server.access import Access, Gate
from kilnlm.server.chat import ChatOrder
from kilnlm.server.completions import CompletionOrder
from kilnlm.server.errors import ApiError, json_response
from kilnlm.server.page import Page
from kilnlm.server.service import Endpoint, Service


def create_app(service: Service, access: Access) -> Starlette:
    listing = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kilnlm",
        "max_model_len": service.model.context_length,
    }

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [listing]})

    async def one_model(request: Request) -> Response:
        if request.path_params["name"] == service.name:
            return json_response(listing)
        return ApiError(404, f"The only model here is {service.name}.", "model_not_found", "model").response()

    async def health(request: Request) -> Response:
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        encoder, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encoder(service.metrics.registry), headers={"Content-Type": content_type})

    keyed = [Middleware(Gate, access.check_key)]
    api = [Route(kind.path, Endpoint(service, kind), methods=["POST"]) for kind in (ChatOrder, CompletionOrder)]
    routes = [
        Mount(
            "/v1", routes=[*api, Route("/models", models), Route("/models/{name:path}", one_model)], middleware=keyed
        ),
        Route("/metrics", metrics, middleware=keyed),
        Route("/health", health),
        Route("/{path:path}", Page(service.model.artifact, private=bool(access.api_key))),
    ]
    middleware = [Middleware(Gate, access.check_caller)]
    if access.origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
        middleware.append(cors)
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}. The API is under /v1."
    return json_response(ApiError(error.status_code, message).body, error.status_code, dict(error.headers or {}))
