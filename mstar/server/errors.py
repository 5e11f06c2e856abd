"""Every error in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from mstar.refusal import CLIENT_CLOSED, Refused
from mstar.scheduler.request_log import Outcome

RETRY_AFTER_S = 2
MOST_MESSAGE_CHARS = 1500
MOST_PARAM_CHARS = 100
TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: Refused) -> dict[str, Any]:
    kind = TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    message, param = (
        _shortened(error.message, MOST_MESSAGE_CHARS),
        error.param and _shortened(error.param, MOST_PARAM_CHARS),
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": error.code}}


def _shortened(text: str, most: int) -> str:
    """Keep both ends of a message, which may quote a client at length and with half a surrogate pair."""
    short = text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"
    return short.encode(errors="replace").decode()


def error_response(error: Refused) -> JSONResponse:
    headers = {}
    if error.retry is not None:
        headers["x-should-retry"] = "true" if error.retry else "false"  # OpenAI's clients handle it
    if error.status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_S)
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error_body(error), error.status, headers)


def refusal_response(scope: Scope, error: Refused) -> JSONResponse:
    """Answer with the error, and note its code in the request's log."""
    scope["request_log"].outcome = Outcome(error.status, error.code)
    return error_response(error)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(Refused)
    async def refused(http: Request, error: Refused) -> JSONResponse:
        # The frames hold the body, often in a cycle that would keep it long after its room is released.
        error.__traceback__ = error.__context__ = None
        return refusal_response(http.scope, error)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> JSONResponse:
        response = error_response(Refused(error.detail, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def bad_query(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return error_response(Refused(f"{first['loc'][-1]}: {first['msg']}", str(first["loc"][-1])))

    @app.exception_handler(ClientDisconnect)
    async def hung_up(_: Request, error: ClientDisconnect) -> JSONResponse:
        return error_response(Refused("the client hung up", status=CLIENT_CLOSED))

    @app.exception_handler(Exception)
    async def bug(_: Request, error: Exception) -> JSONResponse:
        return error_response(
            Refused(f"the server raised {type(error).__name__}; its log says more", status=500)
        )
