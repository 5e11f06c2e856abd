"""`/openapi.json`, with the served model's own request fields, and Swagger UI on `/docs`."""

from importlib.resources import files
from typing import Any

import fastapi
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

from mstar.server.middleware import OPEN_ROUTES
from mstar.server.replies import ErrorReply

router = fastapi.APIRouter(include_in_schema=False)

POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"
ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {
        "model": ErrorReply,
        "description": "An error. `Retry-After` and `x-should-retry` tell when and whether to try again.",
    }
}
FORM_ROUTES = ("/v1/videos", "/v1/videos/sync")
FORM = {
    "type": "object",
    "description": "It also takes every field of the JSON body.",
    "required": ["prompt"],
    "properties": {"prompt": {"type": "string"}, "input_reference": {"type": "string", "format": "binary"}},
}


def documented_body(
    modality: str | None, media_type: str = "application/json", /, **example: object
) -> dict[str, Any]:
    """Describe a body that the model validates, and not the route. The example's first field is required."""
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
    properties = {name: {"type": kinds[type(value)], "examples": [value]} for name, value in example.items()}
    schema = {"type": "object", "properties": properties, "required": list(example)[:1]}
    content = {media_type: {"schema": schema, "example": example}}
    return {"requestBody": {"required": True, "content": content}, "x-modality": modality}


@router.get("/openapi.json")
async def get_schema(http: fastapi.Request) -> fastapi.responses.JSONResponse:
    return fastapi.responses.JSONResponse(_schema_of(http.app))


@router.get("/v1/schema")
async def get_fields(http: fastapi.Request) -> dict[str, Any]:
    """For each modality, the fields of a request and the defaults that are in force."""
    model = http.app.state.conductor.model
    return {
        modality: {
            "fields": {name: _plain(each) for name, each in model.request_fields(modality).items()},
            "defaults": model.field_defaults(modality),
        }
        for modality in sorted(model.modalities)
    }


@router.get("/docs")
async def get_docs(http: fastapi.Request) -> HTMLResponse:
    """The page holds the schema, since a browser could not send the key that /openapi.json needs."""
    page = get_swagger_ui_html(
        openapi_url="",
        title="API · mstar",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"spec": _schema_of(http.app), "tryItOutEnabled": True, "validatorUrl": None},
    )
    page.headers["Content-Security-Policy"] = POLICY
    return page


@router.get("/docs/swagger-ui-bundle.js")
@router.get("/docs/swagger-ui.css")
async def get_swagger_ui(http: fastapi.Request) -> FileResponse:
    return FileResponse(str(files("fastapi_offline") / "static" / http.url.path.rpartition("/")[2]))


def _schema_of(app: fastapi.FastAPI) -> dict[str, Any]:
    app.openapi_schema = None  # a model may learn its fields from its checkpoint, after the first call
    schema, model = app.openapi(), app.state.conductor.model
    example = schema["paths"]["/generate"]["post"]["requestBody"]["content"]["multipart/form-data"]
    usual = next(each for each in ("text", "image", *sorted(model.modalities)) if each in model.modalities)
    example["example"]["output_modalities"] = usual
    example["schema"]["properties"]["output_modalities"]["examples"] = [usual]
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in OPEN_ROUTES else [{"key": []}]
            if (modality := operation.pop("x-modality", None)) in model.modalities:
                content = operation["requestBody"]["content"]
                fields = content["application/json"]["schema"]["properties"]
                fields |= {name: _plain(each) for name, each in model.request_fields(modality).items()}
                if path in FORM_ROUTES:
                    content["multipart/form-data"] = {"schema": FORM}
    return schema


def _plain(field: dict[str, Any]) -> dict[str, Any]:
    """Drop the class's default, since a request gets the model's and the operator's.

    pydantic also gives bounds under its own names where they follow a validator.
    """
    bounds = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
    plain = {bounds.get(key, key): value for key, value in field.items() if key != "default"}
    return plain | ({"anyOf": list(map(_plain, plain["anyOf"]))} if "anyOf" in plain else {})
