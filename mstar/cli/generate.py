"""`mstar generate`: a small client that saves one image, video, sound or chunk of actions."""

import contextlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from mstar.addresses import with_port
from mstar.cli import client, options
from mstar.logs import printable

# By suffix: what makes it, and the `output_format` to ask for.
OUTPUTS = {
    ".png": (client.make_image, "png"),
    ".jpg": (client.make_image, "jpeg"),
    ".jpeg": (client.make_image, "jpeg"),
    ".webp": (client.make_image, "webp"),
    ".mp4": (client.make_video, "mp4"),
    ".npy": (client.make_video, "npy"),
    ".wav": (client.make_sound, None),
    ".json": (client.make_actions, None),
}


def generate(
    context: typer.Context,
    prompt: Annotated[
        str | None, typer.Argument(help="What to generate, if the model takes a prompt.")
    ] = None,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="An image (.png, .jpg, .webp), a video (.mp4, .npy), sound (.wav) or actions (.json).",
        ),
    ] = Path("out.mp4"),
    image: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The video's first frame.")
    ] = None,
    last_image: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The video's last frame.")
    ] = None,
    video: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A clip to go on from, or to find actions in."),
    ] = None,
    control: Annotated[
        list[str] | None,
        typer.Option(metavar="HINT=FILE", help="A control video: edge, blur, depth, seg or wsm."),
    ] = None,
    keep: Annotated[str | None, typer.Option(metavar="first|last", help="The clip's end to use.")] = None,
    condition_frames: Annotated[
        str | None, typer.Option(metavar="0,1", help="The latent frames that the clip gives.")
    ] = None,
    sound: Annotated[bool, typer.Option("--sound", help="Give the video sound.")] = False,
    action_mode: Annotated[
        str | None, typer.Option(help="policy, forward_dynamics or inverse_dynamics.")
    ] = None,
    domain: Annotated[str | None, typer.Option(help="The robot, such as droid_lerobot.")] = None,
    chunk: Annotated[int | None, typer.Option(help="How many actions.")] = None,
    actions: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="JSON rows of actions to roll out.")
    ] = None,
    robot_state: Annotated[
        str | None, typer.Option(metavar="J1,...,J7,GRIPPER", help="Where a DROID robot is now.")
    ] = None,
    save_actions: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Where to save the actions that come with a video.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="In multiples of 16.")] = None,
    frames: Annotated[int | None, typer.Option("--frames", "--num-frames", help="4k+1.")] = None,
    seconds: Annotated[float | None, typer.Option(help="The length, in place of --frames.")] = None,
    fps: Annotated[float | None, typer.Option(help="Frames per second.")] = None,
    steps: Annotated[int | None, typer.Option(help="Denoising steps.")] = None,
    guidance: Annotated[float | None, typer.Option(help="1 turns guidance off.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(help="What to avoid.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default, or with -1, the server picks one.")] = None,
    priority: Annotated[int | None, typer.Option(help="The lower goes first. By default 0.")] = None,
    param: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Any other field of the request.")
    ] = None,
    host: Annotated[str, typer.Option(help="The server's host.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The server's port.")] = 8000,
    url: Annotated[
        str | None, typer.Option(help="In place of --host and --port. With none of them, MSTAR_URL.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="MSTAR_API_KEY", help="The server's key.")] = None,
    wait: Annotated[
        float, typer.Option(help="Seconds to wait for a server that is starting, full or away.")
    ] = 600,
) -> None:
    """Ask a running server for an image, a video, sound or actions, and save that."""
    from mstar.client import MStarClient, MStarError

    if any(options.is_given(context, name) for name in ("host", "port")):
        if url:
            raise typer.BadParameter("give either it, or --host and --port", param_hint="--url")
        url = with_port(host, port)
    if output.suffix.lower() not in OUTPUTS or output.is_dir():
        raise typer.BadParameter(f"name a file that ends in {', '.join(OUTPUTS)}", param_hint="--output")
    if save_actions and not os.access(save_actions.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write in {save_actions.parent}", param_hint="--save-actions")
    make, output_format = OUTPUTS[output.suffix.lower()]
    if save_actions and make is not client.make_video:
        raise typer.BadParameter(
            "it needs a video; for actions alone use -o FILE.json", param_hint="--save-actions"
        )
    if save_actions and (actions or action_mode == "forward_dynamics"):
        raise typer.BadParameter(
            "forward_dynamics takes actions, and makes none", param_hint="--save-actions"
        )
    implied_mode = (
        "forward_dynamics" if actions else "policy" if save_actions or domain or robot_state else None
    )
    given = {
        "prompt": prompt or "",
        "output_format": output_format,
        "size": size,
        "num_frames": frames,
        "seconds": seconds,
        "fps": fps,
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "negative_prompt": negative_prompt,
        "seed": seed,
        "image": image,
        "last_image": last_image,
        "video": video,
        "control_videos": _read_controls(control) if control else None,
        "priority": priority,
        "condition_video_keep": keep,
        "condition_frame_indexes_vision": condition_frames,
        "generate_sound": sound or None,
        "action_mode": action_mode or implied_mode,
        "domain_name": domain,
        "action_chunk_size": chunk,
        "action": _read_actions(actions) if actions else None,
        "robot_state": robot_state,
        "n": 1,  # whatever the server's request_defaults say
    }
    body = {key: value for key, value in given.items() if value is not None} | dict(map(_field, param or []))
    if body["n"] != 1:
        raise typer.BadParameter("one file is written, so run it again for each seed", param_hint="--param n")
    partial = output.with_name(f".{output.name}.partial")
    try:
        partial.touch()  # an unwritable folder shows now, and not after minutes of work
        with client.showing_progress() as show:
            progress = client.Progress(show)
            with MStarClient(
                url or None, None, api_key, retry_for=max(0, wait), on_retry=progress.on_retry
            ) as server:
                said = make(server, str(body.pop("prompt")), body, partial, progress)
        partial.replace(output)
        _save_actions(said, save_actions)
    except (MStarError, OSError, TypeError, ValueError) as error:
        message, exit_code = client.explain(error, output)
        typer.echo(f"error: {printable(message)}", err=True)
        raise typer.Exit(exit_code) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    if notice := said.get("notice"):
        typer.echo(f"notice: {notice}", err=True)
    typer.echo(f"wrote {output}" + (f" (seed {said['seed']})" if "seed" in said else ""))


def _read_actions(file: Path) -> object:
    try:
        return json.dumps(json.loads(file.read_bytes()))  # as text, so that the server can name a NaN in it
    except ValueError as error:
        raise typer.BadParameter(f"{file} is not JSON: {error}", param_hint="--actions") from None


def _read_controls(assignments: list[str]) -> dict[str, Path]:
    files = {hint: Path(file).expanduser() for hint, _, file in (each.partition("=") for each in assignments)}
    if len(files) < len(assignments):
        raise typer.BadParameter("give each hint once", param_hint="--control")
    for hint in (hint for hint, file in files.items() if not file.is_file()):
        raise typer.BadParameter(f"{hint} names no file; write it as depth=FILE", param_hint="--control")
    return files


def _save_actions(said: dict[str, Any], file: Path | None) -> None:
    if "action" in said and file:
        file.write_text(json.dumps(said["action"]["data"]))
    elif "action" in said or file:
        why = "--save-actions would keep its actions" if not file else f"it made no actions to save in {file}"
        typer.echo(f"notice: {why}", err=True)


def _field(assignment: str) -> tuple[str, object]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise typer.BadParameter(f"{assignment!r} is not KEY=VALUE", param_hint="--param")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
