"""The status routes: `/status`, `/metrics`, the model list and the mesh page."""

import time
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from typing import get_args

import fastapi
from fastapi.responses import HTMLResponse
from msgspec import json
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mstar.conductor.conductor import Conductor
from mstar.conductor.status import status
from mstar.models import Refused
from mstar.protocol.hosts import Status
from mstar.protocol.ranks import PHASES
from mstar.server.intake import TheConductor
from mstar.server.jobs import TheJobs
from mstar.supervisor.states import State

router = fastapi.APIRouter(tags=["status"])

STARTED_AT = int(time.time())
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src blob: data:; media-src blob:; frame-ancestors 'none'"
)


class PresentState(Collector):
    """The gauges, read off the conductor at each scrape."""

    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        conductor = self._conductor
        health, ranks = conductor.health(), conductor.supervisor.rank_states()
        running, queued = conductor.scheduler.queue.counts()
        phases = Counter(state.phase for state in ranks)
        domains = Counter(each.state for each in conductor.supervisor.domains)
        slowest: dict[str, float] = {}
        for state in ranks:
            for phase, _, seconds in state.phase_spans(conductor.clock.now()):
                slowest[phase] = max(seconds, slowest.get(phase, 0))
        gauges: dict[str, tuple[str, str, dict[str, float]]] = {
            "state": (
                "1 for the present status.",
                "state",
                {s: s == health.status for s in get_args(Status)},
            ),
            "domains": (
                "Failure domains in each state.",
                "state",
                {state: domains[state] for state in State},
            ),
            "ranks": ("Ranks in each phase.", "phase", {phase: phases[phase] for phase in PHASES}),
            "startup_phase_seconds": ("The slowest rank's time in each phase.", "phase", slowest),
            "rank_peak_memory_bytes": (
                "Peak device memory, or on CPU peak resident memory.",
                "rank",
                {str(state.rank): state.heartbeat.peak_memory_bytes for state in ranks},
            ),
        }
        for name, (description, label, samples) in gauges.items():
            family = GaugeMetricFamily(f"mstar_{name}", description, labels=[label])
            for value, sample in samples.items():
                family.add_metric([value], float(sample))
            yield family
        yield GaugeMetricFamily("mstar_generation", "Restarts of all failure domains.", health.generation)
        yield GaugeMetricFamily("mstar_requests_running", "Requests that are running.", running)
        yield GaugeMetricFamily("mstar_queue_depth", "Requests that wait for their first step.", queued)


@router.get("/status")
async def get_status(conductor: TheConductor, jobs: TheJobs) -> fastapi.Response:
    """The health body, with every rank, group and failure domain, and the last fault."""
    return fastapi.Response(
        json.encode(status(conductor) | {"job_store": jobs.store_state}), media_type="application/json"
    )


@router.get("/metrics")
async def get_metrics(conductor: TheConductor) -> fastapi.Response:
    return fastapi.Response(generate_latest(conductor.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
@router.get("/v1/models/", include_in_schema=False)
async def list_models(conductor: TheConductor) -> dict[str, object]:
    return {"object": "list", "data": [await get_model(conductor.config.model, conductor)]}


@router.get("/v1/models/{name:path}")
async def get_model(name: str, conductor: TheConductor) -> dict[str, object]:
    if name != conductor.config.model:
        raise Refused(
            f"this server's model is {conductor.config.model}", "model", status=404, code="model_not_found"
        )
    return {"id": name, "object": "model", "created": STARTED_AT, "owned_by": "mstar"}


@router.get("/", include_in_schema=False)
async def get_page() -> HTMLResponse:
    page = resources.files("mstar.server").joinpath("page.html").read_bytes()
    return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})
