"""Bodies that would otherwise be waited for, or parsed, without end."""

import asyncio

import fastapi
import httpx

from mstar.server import middleware
from mstar.server.errors import handle_errors
from mstar.server.parsing import LARGEST_URL_ENCODED, read_form_or_json


def post(content, content_type):
    app = fastapi.FastAPI()
    app.add_middleware(middleware.RequestGuard, api_key=None, max_body_bytes=lambda: 2**25)
    handle_errors(app)

    @app.post("/echo")
    async def echo(http: fastapi.Request):
        return (await read_form_or_json(http, "files"))[0]

    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://server") as client:
            return await client.post("/echo", content=content, headers={"content-type": content_type})

    return asyncio.run(send())


def test_a_body_that_stops_coming_gets_a_408(monkeypatch):
    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(middleware, "BODY_SILENCE_S", 0.05)
    assert post(stalled(), "application/json").status_code == 408


def test_a_client_that_stops_reading_is_cut_off(monkeypatch, caplog):
    async def app(scope, receive, send):
        await send({"type": "http.response.body"})
        raise AssertionError("the reply went on")

    monkeypatch.setattr(middleware, "BODY_SILENCE_S", 0.05)
    scope = {"type": "http", "path": "/health", "headers": []}
    with caplog.at_level("WARNING", "mstar"):
        asyncio.run(
            middleware.RequestGuard(app, None, lambda: 1)(scope, None, lambda _: asyncio.Event().wait())
        )
    assert "cut off" in caplog.text


def test_a_huge_url_encoded_form_is_refused_but_json_with_curls_label_is_read():
    form = "application/x-www-form-urlencoded"
    assert post(b"text=" + b"%41" * LARGEST_URL_ENCODED, form).status_code == 413
    assert post(b' {"text": "a", "seed": null}', form).json() == {"text": "a"}
