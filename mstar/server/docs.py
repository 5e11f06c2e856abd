"""`/docs` and `/openapi.json`: the routes, with the replies and errors that they really give."""

import json
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from mstar.models import Refused
from mstar.server.errors import error_body
from mstar.server.health import PROBES
from mstar.server.middleware import OPEN_ROUTES
from mstar.server.pages import Page

PAGE = Page("docs", "docs.js")
JSON = "application/json"

ERRORS = {
    "400": "A bad request, or one past the limits or the memory. `param` names the field.",
    "401": "A missing or wrong key.",
    "404": "There is no such job or model.",
    "408": "The body stopped coming.",
    "409": "The job has not completed.",
    "413": "The body is past `limits.max_body_bytes`.",
    "416": "The `Range` is malformed or outside the file.",
    "429": "The queue is full, or the server has no room. Has `Retry-After`.",
    "500": "The request's own step failed. `x-should-retry` says whether to try again.",
    "503": "Starting, recovering or draining, or the job database is away. Has `Retry-After`.",
    "504": "No answer within `--timeout`.",
    "507": "No room on disk.",
    "default": "Any other error, such as `request_quarantined` for a request that has crashed a rank twice.",
}
OF_A_BODY = ("400", "408", "413", "503", "507", "default")
OF_WAITING = (*OF_A_BODY, "500", "504")

HEALTH = {
    "status": "healthy",
    "groups_ready": True,
    "ranks_ready": 4,
    "world_size": 4,
    "generation": 0,
    "reason": "every rank is ready",
}
CREATED = 1798207000
MODEL = {"id": "cosmos3", "object": "model", "created": CREATED, "owned_by": "mstar"}
IMAGE = {"seed": 0, "output_format": "png", "size": "256x256"}
VIDEO = IMAGE | {"output_format": "mp4", "num_frames": 17, "fps": 24.0}
JOB_ID = "video_0123456789abcdef0123456789abcdef"
JOB = {
    "id": JOB_ID,
    "object": "video",
    "status": "in_progress",
    "progress": 40,
    "restarts": 0,
    "created_at": CREATED,
    "completed_at": None,
    "expires_at": None,
    "error": None,
    "checkpoint": {"name": "Cosmos3-Nano", "digest": "0123456789abcdef"},
    "metadata": {},
    "model": "cosmos3",
    "prompt": "a red fox in the snow",
    "seed": 0,
    "size": "256x256",
    "seconds": "0.708",
    "output_format": "mp4",
}
JOBS = {"object": "list", "data": [JOB], "first_id": JOB_ID, "last_id": JOB_ID, "has_more": False}
FILE = {"video/mp4": None, "application/octet-stream": None}


def _completion(prefix: str, kind: str, whole: dict[str, Any], piece: dict[str, Any]) -> dict[str, Any]:
    def body(kind: str, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        head = {"id": f"{prefix}-0123", "created": CREATED, "model": "llama", "seed": 0}
        return head | {"object": kind, "choices": [choice]}

    usage = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}
    chunk = body(f"{kind}.chunk" if "delta" in piece else kind, piece, None)
    return {
        JSON: body(kind, whole, "stop") | {"usage": usage},
        "text/event-stream": f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n",
    }


# For each route, an example of its reply in each media type, and its errors beyond those of the guard.
REPLIES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    **{f"get {path}": ({JSON: HEALTH}, ()) for path in PROBES},
    "get /metrics": ({"text/plain": 'mstar_state{state="healthy"} 1.0\n'}, ()),
    "get /v1/models": ({JSON: {"object": "list", "data": [MODEL]}}, ()),
    "get /v1/models/{name}": ({JSON: MODEL}, ("404",)),
    "post /v1/images/generations": (
        {JSON: {"created": CREATED, "data": [IMAGE | {"b64_json": "iVBORw0K..."}]}},
        OF_WAITING,
    ),
    "post /v1/videos/generations": (
        {JSON: {"created": CREATED, "data": [VIDEO | {"b64_json": "AAAAIGZ0..."}]}},
        OF_WAITING,
    ),
    "post /v1/videos/sync": (FILE, OF_WAITING),
    "post /v1/videos": ({JSON: JOB | {"status": "queued", "progress": 0}}, OF_A_BODY),
    "get /v1/videos": ({JSON: JOBS}, ("400", "404", "503")),
    "get /v1/videos/{video_id}": ({JSON: JOB}, ("404", "503")),
    "get /v1/videos/{video_id}/content": (FILE, ("400", "404", "409", "416", "503")),
    "delete /v1/videos/{video_id}": (
        {JSON: {"id": JOB_ID, "object": "video.deleted", "deleted": True}},
        ("404", "503"),
    ),
    "post /v1/chat/completions": (
        _completion(
            "chatcmpl",
            "chat.completion",
            {"message": {"role": "assistant", "content": "Paris."}},
            {"delta": {"content": "Paris"}},
        ),
        OF_WAITING,
    ),
    "post /v1/completions": (
        _completion("cmpl", "text_completion", {"text": " Paris."}, {"text": " Paris"}),
        OF_WAITING,
    ),
    "post /generate": (
        {
            "application/x-ndjson": json.dumps({"modality": "image", "metadata": IMAGE, "data": "iVBO..."}),
            JSON: {"request_id": "0123", "outputs": {"image": [{"metadata": IMAGE, "data": "iVBO..."}]}},
        },
        OF_WAITING,
    ),
}

_TEXT, _TEXT_OR_NULL = {"type": "string"}, {"type": ["string", "null"]}
_ERROR_FIELDS = {"message": _TEXT, "type": _TEXT, "param": _TEXT_OR_NULL, "code": _TEXT_OR_NULL}
ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": [*_ERROR_FIELDS], "properties": _ERROR_FIELDS}},
    "examples": [error_body(Refused("prompt is required", "prompt"))],
}


def add_docs(app: FastAPI) -> None:
    """After the last route."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        return app.openapi_schema or _correct(generate())

    app.openapi = openapi  # type: ignore[method-assign]  # FastAPI's own way

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        sections: dict[str, list[dict[str, Any]]] = {}
        for path, operations in openapi()["paths"].items():
            for method, operation in operations.items():
                route = operation | {"method": method.upper(), "path": path}
                sections.setdefault(operation["tags"][0], []).append(route)
        return PAGE.response(
            version=app.version, sections=sections, error=ERROR_SCHEMA["examples"], as_text=_as_text
        )


def _correct(schema: dict[str, Any]) -> dict[str, Any]:
    """In place. FastAPI assumes JSON replies, and validation errors that `handle_errors` replaces."""
    schema["components"] = {
        "schemas": {"Error": ERROR_SCHEMA},
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    error = {JSON: {"schema": {"$ref": "#/components/schemas/Error"}}}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            examples, statuses = REPLIES.get(f"{method} {path}", ({JSON: None}, ()))
            content = {kind: {"example": each} if each else {} for kind, each in examples.items()}
            responses = operation["responses"] = {"200": {"description": "Success.", "content": content}}
            if path in PROBES:
                responses["503"] = {
                    "description": "It is not so. The body is the same.",
                    "content": {JSON: {}},
                }
            if path not in OPEN_ROUTES:
                operation["security"], statuses = [{"key": []}], (*statuses, "401", "429")
            responses |= {each: {"description": ERRORS[each], "content": error} for each in sorted(statuses)}
    return schema


def _as_text(example: object) -> str:
    return example if isinstance(example, str) else json.dumps(example, indent=2)
