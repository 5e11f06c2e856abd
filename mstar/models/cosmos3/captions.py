"""The text that the model reads: a prompt with the facts of its video, in the words of its training."""

import contextlib
import json
from typing import Any

from mstar import bounded_json
from mstar.models.cosmos3.actions import DROID_CAMERAS, FRAMINGS
from mstar.models.cosmos3.request import Cosmos3Request

ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))
EMPHASIS = (
    "Follow the {hints} control video precisely: shape, contour, silhouette, position, and motion of every "
    "visible structure must align with the {hints} signal at every frame."
)


def caption(request: Cosmos3Request, *, negative: bool) -> str:
    prompt = request.negative_prompt if negative else request.prompt
    if request.canvas:
        return prompt if negative else _action_caption(prompt, request, request.canvas)
    if not request.hints:
        return _video_caption(prompt, request, negative=negative)
    if request.recipe == "nvidia":  # diffusers adds no facts here
        prompt = _video_caption(
            prompt, request.chunk(0).replace(fps=round(request.fps) or 1), negative=negative
        )
    if negative or not request.emphasize_control_in_prompt:
        return prompt
    return f"{prompt.rstrip()} {EMPHASIS.format(hints=', '.join(request.hints))}"


def _video_caption(prompt: str, request: Cosmos3Request, *, negative: bool) -> str:
    size, seconds = (request.width, request.height), request.num_frames / request.fps
    if request.recipe == "diffusers":
        facts = _sentences(request, size, seconds, "is not" if negative else "is")
        return ". ".join(filter(None, [prompt.rstrip("."), *facts])) + "." if facts else prompt
    facts = _sentences(request, size, seconds)
    if not negative and (described := _json_object(prompt)) is not None:
        return _updated(described, request, size) or prompt
    text = ". ".join([prompt.strip().rstrip("."), *facts]) + "." if facts else prompt.strip()
    return text.lstrip(".").strip() if negative else text


def _action_caption(instruction: str, request: Cosmos3Request, canvas: tuple[int, int]) -> str:
    text, seconds = instruction.strip(), request.num_frames / request.fps
    if not text and request.recipe == "nvidia":
        return ""
    framing = f"This video {FRAMINGS[request.view_point]}."
    if request.robot_state and request.view_point == "concat_view":
        framing += f" {DROID_CAMERAS}"
    if not request.format_prompt_as_json:
        facts = [f"{each}." for each in _sentences(request, canvas, int(seconds))]
        return " ".join([text.removesuffix(".") + ".", framing, *facts])
    text += "." if text and text[-1] not in ".!?" else ""
    action = {"time": "0:00-{}:{:02}".format(*divmod(round(seconds), 60)), "description": text}
    return json.dumps({"cinematography": {"framing": framing}, "actions": [action], **_keys(request, canvas)})


def _sentences(request: Cosmos3Request, size: tuple[int, int], seconds: float, verb: str = "is") -> list[str]:
    """State the length and the size, without full stops."""
    facts = []
    if request.use_duration_template and request.num_frames > 1:
        facts.append(f"The video {verb} {seconds:.1f} seconds long and {verb} of {request.fps:.0f} FPS")
    if request.use_resolution_template:
        facts.append(f"This {request.medium} {verb} of {size[1]}x{size[0]} resolution")
    return facts


def _keys(request: Cosmos3Request, size: tuple[int, int]) -> dict[str, Any]:
    """State the same facts, for a JSON caption."""
    keys: dict[str, Any] = {}
    # diffusers heeds neither switch in the caption of actions, the only JSON that it writes.
    if request.num_frames > 1 and (request.use_duration_template or request.recipe == "diffusers"):
        keys |= {"duration": f"{int(request.num_frames / request.fps)}s", "fps": float(request.fps)}
    if request.use_resolution_template or request.recipe == "diffusers":
        width, height = size
        ratio = min(ASPECT_RATIOS, key=lambda each: abs(each[0] / each[1] - width / height))
        keys |= {"resolution": {"H": height, "W": width}, "aspect_ratio": "{},{}".format(*ratio)}
    return keys


def _updated(described: dict[str, Any], request: Cosmos3Request, size: tuple[int, int]) -> str | None:
    """Returns None where both templates are off, and the prompt is to stay as it was written."""
    if request.use_duration_template and request.num_frames == 1:
        described = {key: value for key, value in described.items() if key not in ("duration", "fps")}
    is_wanted = request.use_duration_template or request.use_resolution_template
    return json.dumps(described | _keys(request, size)) if is_wanted else None


def _json_object(prompt: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(value := bounded_json.loads(prompt), dict):
            return value
    return None
