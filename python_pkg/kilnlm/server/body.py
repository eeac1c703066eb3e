"""Reads a request's JSON, within limits."""

import asyncio
import json

from starlette.requests import Request

from kilnlm.server.errors import ApiError, Json

MAX_BYTES = 4 * 2**20
MAX_NESTING = 100
MAX_SECONDS = 60
# Parsed in less time than it takes to hand to a thread.
QUICK_BYTES = 2**14


async def read_body(request: Request) -> Json:
    too_large = ApiError(413, f"The request's body is over {MAX_BYTES // 2**20} MiB.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(MAX_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MAX_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The request's body took over {MAX_SECONDS} seconds to arrive.") from None
    return _parse(data) if len(data) < QUICK_BYTES else await asyncio.to_thread(_parse, data)


def _parse(data: bytearray) -> Json:
    too_deep = ApiError(400, f"The request's JSON is nested more than {MAX_NESTING} deep.")
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The request's body must be a JSON object.")
    level: list[Json | list[object]] = [body]
    for _ in range(MAX_NESTING):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, (dict, list))]
        if not level:
            return body
    raise too_deep


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
