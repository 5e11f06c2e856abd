"""`mstar generate`: a small client that saves one image or video."""

import base64
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    import httpx

IMAGE_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
VIDEO_FORMATS = {".mp4": "mp4", ".npy": "npy"}
POLL_S = 0.25
POLL_TIMEOUT_S = 30
NOT_NOW = (429, 503)
POLL_RETRIES = 5  # a second apart

Show = Callable[[str, float | None], None]  # what is happening, and the percentage done


class Failure(Exception):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def generate(
    prompt: Annotated[str, typer.Argument(help="What to generate.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An image (.png, .jpg, .webp) or a video (.mp4, .npy).")
    ] = Path("out.mp4"),
    image: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The video's first frame.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="In multiples of 16.")] = None,
    frames: Annotated[int | None, typer.Option("--frames", "--num-frames", help="4k+1.")] = None,
    seconds: Annotated[float | None, typer.Option(help="The length, in place of --frames.")] = None,
    fps: Annotated[float | None, typer.Option(help="Frames per second.")] = None,
    steps: Annotated[int | None, typer.Option(help="Denoising steps.")] = None,
    guidance: Annotated[float | None, typer.Option(help="1 turns guidance off.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(help="What to avoid.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default the server picks one.")] = None,
    param: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Any other field of the request.")
    ] = None,
    host: Annotated[str, typer.Option(help="The server's host.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The server's port.")] = 8000,
    url: Annotated[
        str | None, typer.Option(envvar="MSTAR_URL", help="In place of --host and --port.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="MSTAR_API_KEY", help="The server's key.")] = None,
    wait: Annotated[float, typer.Option(help="Seconds to wait for a server that is starting or full.")] = 600,
) -> None:
    """Ask a running server for an image or a video, and save it."""
    import httpx

    url = (url or f"http://{f'[{host}]' if ':' in host else host}:{port}").rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    given = {
        "prompt": prompt,
        "output_format": _format_of(output),
        "size": size,
        "num_frames": frames,
        "seconds": seconds,
        "fps": fps,
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "negative_prompt": negative_prompt,
        "seed": seed,
        "image": _data_uri(image) if image else None,
        "n": 1,  # whatever the server's request_defaults say
    }
    body = {key: value for key, value in given.items() if value is not None} | dict(map(_field, param or []))
    make = _make_image if output.suffix.lower() in IMAGE_FORMATS else _make_video
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    partial = output.with_name(f".{output.name}.partial")
    try:
        partial.touch()  # an unwritable folder shows now, and not after minutes of work
        timeout = httpx.Timeout(None, connect=10)
        with httpx.Client(base_url=url, headers=headers, timeout=timeout) as client, _progress() as show:
            used_seed = make(client, body, partial, wait, show)
        partial.replace(output)
    except (Failure, httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        failure = _explain(error, url, output)
        typer.echo(f"error: {failure}", err=True)
        raise typer.Exit(failure.exit_code) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    typer.echo(f"wrote {output}" + ("" if used_seed is None else f" (seed {used_seed})"))


def _format_of(output: Path) -> str:
    formats = IMAGE_FORMATS | VIDEO_FORMATS
    if output.suffix.lower() not in formats or output.is_dir():
        raise typer.BadParameter(f"name a file that ends in {', '.join(formats)}", param_hint="--output")
    return formats[output.suffix.lower()]


def _data_uri(image: Path) -> str:
    """The server tells the format from the bytes."""
    return f"data:application/octet-stream;base64,{base64.b64encode(image.read_bytes()).decode()}"


def _field(assignment: str) -> tuple[str, object]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise typer.BadParameter(f"{assignment!r} is not KEY=VALUE", param_hint="--param")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _make_image(
    client: "httpx.Client", body: dict[str, Any], file: Path, wait_s: float, show: Show
) -> object:
    picture = _submit(client, "/v1/images/generations", body, wait_s, show)["data"][0]
    file.write_bytes(base64.b64decode(picture["b64_json"]))
    return picture.get("seed")


def _make_video(
    client: "httpx.Client", body: dict[str, Any], file: Path, wait_s: float, show: Show
) -> object:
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
    return job.get("seed")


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
        show("generating" if "images" in route else "sending", None)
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


def _explain(error: Exception, url: str, output: Path) -> Failure:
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
def _progress() -> Iterator[Show]:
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
