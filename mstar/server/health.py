"""The three probes. They share one body, and every host answers them."""

from collections.abc import Awaitable, Callable

import fastapi
from msgspec import json

from mstar.protocol.hosts import SERVING_STATUSES, Health
from mstar.server.errors import RETRY_AFTER_S

router = fastapi.APIRouter(tags=["health"])


def _probe(passes: Callable[[Health], bool]) -> Callable[[fastapi.Request], Awaitable[fastapi.Response]]:
    async def answer(http: fastapi.Request) -> fastapi.Response:
        health = http.app.state.process.health()
        status, headers = (200, {}) if passes(health) else (503, {"Retry-After": str(RETRY_AFTER_S)})
        return fastapi.Response(json.encode(health), status, headers, "application/json")

    return answer


PROBES: dict[str, tuple[str, Callable[[Health], bool]]] = {
    "/health": (
        "Requests are served: by every rank, or if degraded by an instance of every needed node",
        lambda it: it.status in SERVING_STATUSES,
    ),
    "/health/groups": ("The groups are up on every rank", lambda it: it.groups_ready),
    "/health/live": ("The server has not failed for good", lambda it: it.status != "failed"),
}
for path, (summary, passes) in PROBES.items():
    router.get(
        path, summary=summary, responses={503: {"description": "It is not so. The body is the same."}}
    )(_probe(passes))
    router.head(path, include_in_schema=False)(_probe(passes))
