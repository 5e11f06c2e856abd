"""The status routes: `/status`, `/metrics`, the model list and the mesh page."""

import time

import fastapi
from fastapi.responses import HTMLResponse
from msgspec import json
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from mstar.conductor.status import status
from mstar.server.intake import TheConductor
from mstar.server.page import render_page
from mstar.server.replies import Listing, ServedModel

router = fastapi.APIRouter(tags=["status"])

STARTED_AT = int(time.time())


@router.get("/status")
async def get_status(http: fastapi.Request, conductor: TheConductor) -> fastapi.Response:
    """The health body, with every rank, group and failure domain, and the recent faults."""
    ours = {
        "job_store": jobs.store_state if (jobs := http.app.state.jobs) else "ok",
        "started_at": STARTED_AT,
        "served_model_names": http.app.state.model_names.served,
    }
    return fastapi.Response(json.encode(status(conductor) | ours), media_type="application/json")


@router.get("/metrics", response_class=fastapi.responses.PlainTextResponse)
async def get_metrics(conductor: TheConductor) -> fastapi.Response:
    return fastapi.Response(generate_latest(conductor.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models", response_model=Listing[ServedModel])
@router.get("/v1/models/", include_in_schema=False)
async def list_models(http: fastapi.Request) -> dict[str, object]:
    return {
        "object": "list",
        "data": [await get_model(name, http) for name in http.app.state.model_names.listed],
    }


@router.get("/v1/models/{name:path}", response_model=ServedModel)
async def get_model(name: str, http: fastapi.Request) -> dict[str, object]:
    http.app.state.model_names.check_listed(name)
    return {"id": name, "object": "model", "created": STARTED_AT, "owned_by": "mstar"}


@router.get("/", include_in_schema=False)
async def get_page() -> HTMLResponse:
    return render_page()
