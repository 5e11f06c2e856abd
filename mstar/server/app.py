"""Which routes a host serves."""

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

from mstar import __version__
from mstar.conductor.conductor import Conductor
from mstar.conductor.errors import Unserved
from mstar.conductor.hosts.follower import Follower
from mstar.conductor.member import Member
from mstar.server import generate, health, jobs, media, observe, text
from mstar.server.errors import handle_errors
from mstar.server.gate import Gate
from mstar.server.job_store import JobStore


def leader_app(conductor: Conductor, store: JobStore, api_key: str | None) -> FastAPI:
    app = _app_with_probes(conductor, api_key)
    app.state.conductor, app.state.jobs = conductor, store
    conductor.metrics.registry.register(observe.PresentState(conductor))
    for routes in (observe, media, jobs, text, generate):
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
        message = f"this is a follower; the API is on host 0, the leader, at {follower.cluster.leader}"
        raise Unserved(message, 503, "not_the_leader", retry=False)

    return app


def _app_with_probes(member: Member, api_key: str | None) -> FastAPI:
    app = FastAPI(title="mstar", version=__version__, docs_url=None, redoc_url=None)
    app.state.member = member
    app.add_middleware(Gate, api_key=api_key, max_body_bytes=member.config.limits.max_body_bytes)
    app.include_router(health.router)
    handle_errors(app)
    return app
