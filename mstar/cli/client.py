"""The HTTP side of `mstar generate`. A `make_` function writes a file, and returns its metadata."""

import base64
import contextlib
import json
import struct
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from mstar.addresses import is_this_machine

if TYPE_CHECKING:
    import httpx

POLL_S = 0.25
POLL_TIMEOUT_S = 30
NOT_NOW = (429, 503)
POLL_RETRIES = 5  # a second apart

Show = Callable[[str, float | None], None]  # what is happening, and the percentage done


class Failure(Exception):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def connect(url: str, api_key: str | None) -> "httpx.Client":
    import httpx

    # With a transport of its own it ignores http_proxy. A proxy would see the key, and has its own loopback.
    direct = httpx.HTTPTransport() if is_this_machine(httpx.URL(url).host) else None
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return httpx.Client(
        base_url=url, headers=headers, timeout=httpx.Timeout(None, connect=10), transport=direct
    )


def make_image(
    client: "httpx.Client", body: dict[str, Any], file: Path, wait_s: float, show: Show
) -> dict[str, Any]:
    picture: dict[str, Any] = _submit(client, "/v1/images/generations", body, wait_s, show)["data"][0]
    file.write_bytes(base64.b64decode(picture["b64_json"]))
    return picture


def make_sound(
    client: "httpx.Client", body: dict[str, Any], file: Path, wait_s: float, show: Show
) -> dict[str, Any]:
    pcm, metadata = _generate("audio", client, body, wait_s, show)
    with wave.open(str(file), "wb") as sound:
        sound.setparams((metadata["num_channels"], 2, metadata["sample_rate"], 0, "NONE", ""))
        sound.writeframes(pcm)
    return metadata


def make_actions(
    client: "httpx.Client", body: dict[str, Any], file: Path, wait_s: float, show: Show
) -> dict[str, Any]:
    data, metadata = _generate("action", client, body, wait_s, show)
    rows = struct.iter_unpack(f"<{metadata['shape'][1]}f", data)
    file.write_text(json.dumps([row[: metadata["raw_action_dim"]] for row in rows]))
    return metadata


def _generate(
    modality: str, client: "httpx.Client", body: dict[str, Any], wait_s: float, show: Show
) -> tuple[bytes, dict[str, Any]]:
    fields = {name: value for name, value in body.items() if name != "prompt"}
    form = {"text": body["prompt"], "output_modalities": modality, "streaming": False, "model_kwargs": fields}
    output = _submit(client, "/generate", form, wait_s, show)["outputs"][modality][0]
    return base64.b64decode(output["data"]), output["metadata"]


def make_video(
    client: "httpx.Client", body: dict[str, Any], file: Path, wait_s: float, show: Show
) -> dict[str, Any]:
    import httpx

    job = _submit(client, "/v1/videos", body, wait_s, show)
    route = f"/v1/videos/{job['id']}"
    is_worth_keeping = False
    try:
        while job["status"] in ("queued", "in_progress"):
            show("queued" if job["status"] == "queued" else "generating", job["progress"])
            time.sleep(POLL_S)
            job = _poll(client, route)
        if job["status"] != "completed":
            raise Failure(f"the job failed: {(job.get('error') or {}).get('message')}")
        show("downloading", 100)
        is_worth_keeping = True  # if the download fails, the video can still be fetched by hand
        with client.stream("GET", f"{route}/content") as reply, file.open("wb") as content:
            content.writelines(_checked(reply).iter_bytes())
        is_worth_keeping = False
    finally:
        if not is_worth_keeping:  # after Ctrl-C, this cancels the work
            with contextlib.suppress(httpx.HTTPError):
                client.delete(route, timeout=5)
    return dict(job)


def _poll(client: "httpx.Client", route: str) -> Any:
    """A dropped connection or a proxy's 502 should not cancel minutes of work."""
    import httpx

    for _ in range(POLL_RETRIES):
        with contextlib.suppress(httpx.TransportError):
            if not (reply := client.get(route, timeout=POLL_TIMEOUT_S)).is_server_error:
                return _checked(reply).json()
        time.sleep(1)
    return _checked(client.get(route, timeout=POLL_TIMEOUT_S)).json()


def _submit(client: "httpx.Client", route: str, body: dict[str, Any], wait_s: float, show: Show) -> Any:
    deadline = time.monotonic() + wait_s
    while True:
        show("sending" if route == "/v1/videos" else "generating", None)
        reply = client.post(route, json=body)
        if reply.status_code not in NOT_NOW or time.monotonic() >= deadline:
            return _checked(reply).json()
        show(f"waiting: {_message(reply)}", None)
        time.sleep(1)


def _checked(reply: "httpx.Response") -> "httpx.Response":
    if reply.is_success:
        return reply
    reply.read()
    hint = " (give the key with --api-key or MSTAR_API_KEY)" if reply.status_code == 401 else ""
    is_our_mistake = reply.status_code in (400, 413, 422)
    raise Failure(
        f"the server answered {reply.status_code}: {_message(reply)}{hint}", 2 if is_our_mistake else 1
    )


def _message(reply: "httpx.Response") -> str:
    try:
        return str(reply.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return reply.reason_phrase


def explain(error: Exception, url: str, output: Path) -> Failure:
    import httpx

    match error:
        case Failure():
            return error
        case httpx.ConnectError() | httpx.ConnectTimeout():
            return Failure(f"no server answers at {url}; start one with `mstar serve`, or name it with --url")
        case httpx.InvalidURL() | httpx.UnsupportedProtocol():
            return Failure(f"--url: cannot use {url}: {error}", 2)
        case OSError():
            return Failure(f"cannot write {output}: {error.strerror}")
    return Failure(f"the request to {url} failed: {error}")


@contextlib.contextmanager
def showing_progress() -> Iterator[Show]:
    """A bar on a terminal, and otherwise a line for each change."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, lines = bar.add_task("", total=None), set()

        def show(doing: str, percent: float | None) -> None:
            bar.update(task, description=doing, completed=percent, total=None if percent is None else 100)
            line = doing if percent is None else f"{doing} {percent:.0f}%"
            if not console.is_terminal and line not in lines:
                lines.add(line)
                typer.echo(line, err=True)

        yield show
