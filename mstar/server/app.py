"""Which routes a host serves."""

from collections.abc import Callable

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CollectorRegistry

from mstar import __version__
from mstar.cluster.follower import Follower
from mstar.cluster.host_process import HostProcess
from mstar.conductor.conductor import Conductor
from mstar.config import Limits
from mstar.jobs.service import JobService
from mstar.refusal import Refused
from mstar.server import docs, generate, health, jobs, media, robot, status, text
from mstar.server.budget import BodyBudget
from mstar.server.errors import handle_errors
from mstar.server.lanes import CHECKED_AT_ONCE, PARSED_AT_ONCE, Lanes
from mstar.server.metrics import PresentState
from mstar.server.middleware import RequestGuard
from mstar.server.recorder import Recorder
from mstar.server.settings import HttpSettings, ModelNames
from mstar.tracing import Tracer

EXPOSED_HEADERS = (
    "Content-Disposition",
    "Content-Range",
    "Retry-After",
    "X-Notice",
    "X-Request-Id",
    "X-Seed",
    "X-Should-Retry",
)


def leader_app(
    conductor: Conductor,
    job_service: JobService | None,
    settings: HttpSettings,
    is_crowded: Callable[[], bool],
) -> Recorder:
    app = _app_with_probes(conductor, settings, is_crowded)
    app.state.conductor, app.state.jobs, app.state.robots = conductor, job_service, set()
    app.state.parsing, app.state.checking = Lanes("parsed", PARSED_AT_ONCE), Lanes("checked", CHECKED_AT_ONCE)
    app.state.model_names = ModelNames(conductor.config.model, settings.model_names)
    conductor.registry.register(PresentState(conductor))
    routers = [each.router for each in (status, media, jobs, text, generate, robot, docs)]
    for router in routers:
        app.include_router(router)
    return Recorder(app, [health.router, *routers], conductor.registry, conductor.tracer)


def follower_app(follower: Follower, settings: HttpSettings, is_crowded: Callable[[], bool]) -> Recorder:
    app = _app_with_probes(follower, settings, is_crowded)

    @app.api_route("/{path:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def elsewhere() -> None:
        message = f"this is a follower; the API is on host 0, the leader, at {follower.endpoint.leader}"
        raise Refused(message, status=503, code="not_the_leader", retry=False)

    return Recorder(app, [health.router], CollectorRegistry(), Tracer())


def _app_with_probes(process: HostProcess, settings: HttpSettings, is_crowded: Callable[[], bool]) -> FastAPI:
    def limits() -> Limits:
        return process.config.limits

    app = FastAPI(
        title="mstar",
        version=__version__,
        openapi_url=None,  # `docs.py` serves it
        responses=docs.ERRORS,
        servers=[{"url": settings.root_path}] if settings.root_path else None,
    )
    app.state.process, app.state.budget = process, BodyBudget(limits)
    app.state.root_path = settings.root_path
    app.add_middleware(RequestGuard, settings, limits, app.state.budget, is_crowded)
    if settings.allowed_origins:  # outside the guard, since a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
    app.include_router(health.router)
    handle_errors(app)
    return app
