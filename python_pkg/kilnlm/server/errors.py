"""Failures in OpenAI's shape."""

import json
import logging
import traceback
from typing import Any

from starlette.responses import Response

from kilnlm.errors import ContextLengthError, KilnError

Json = dict[str, Any]

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
# ASCII, since a request can hold lone surrogates, and some clients end a line at U+2028.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class ApiError(KilnError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, HEADERS.get(self.status))


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}.", param=param)


def refusal(error: KilnError, body: Json) -> ApiError:
    """For a request that the model turned down. Its complaints about an option start with the option's name."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextLengthError):
        return ApiError(400, str(error), "context_length_exceeded", "messages" if "messages" in body else "prompt")
    subject = str(error).partition(" ")[0]
    return ApiError(400, str(error), param=subject if subject in body else None)


def failure(error: Exception) -> ApiError:
    """For a request that was sound. An exception's text may quote the prompt, so only its place is logged."""
    if isinstance(error, ApiError):
        return error
    name, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("kilnlm").error("A request failed with %s:\n%s", name, place)
    return ApiError(500, str(error) if isinstance(error, KilnError) else f"The server failed with {name}.")
