"""Which routes a host serves."""

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

from mstar import __version__
from mstar.cluster.follower import Follower
from mstar.cluster.host_process import HostProcess
from mstar.conductor.conductor import Conductor
from mstar.jobs.service import JobService
from mstar.scheduler.errors import Unserved
from mstar.server import generate, health, jobs, media, status, text
from mstar.server.errors import handle_errors
from mstar.server.middleware import RequestGuard


def leader_app(conductor: Conductor, job_service: JobService, api_key: str | None) -> FastAPI:
    app = _app_with_probes(conductor, api_key)
    app.state.conductor, app.state.jobs = conductor, job_service
    conductor.registry.register(status.PresentState(conductor))
    for routes in (status, media, jobs, text, generate):
        app.include_router(routes.router)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        # The page carries its schema, since a browser would fetch /openapi.json without the key.
        schema = app.openapi()
        schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
        return get_swagger_ui_html(openapi_url="", title="mstar", swagger_ui_parameters={"spec": schema})

    return app


def follower_app(follower: Follower, api_key: str | None) -> FastAPI:
    app = _app_with_probes(follower, api_key)

    @app.api_route("/{path:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def elsewhere() -> None:
        message = f"this is a follower; the API is on host 0, the leader, at {follower.endpoint.leader}"
        raise Unserved(message, 503, "not_the_leader", retry=False)

    return app


def _app_with_probes(process: HostProcess, api_key: str | None) -> FastAPI:
    app = FastAPI(title="mstar", version=__version__, docs_url=None, redoc_url=None)
    app.state.process = process
    app.add_middleware(
        RequestGuard, api_key=api_key, max_body_bytes=lambda: process.config.limits.max_body_bytes
    )
    app.include_router(health.router)
    handle_errors(app)
    return app
