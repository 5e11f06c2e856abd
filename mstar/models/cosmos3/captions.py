"""The text that the model reads: a prompt with the facts of its video, in the words of its training."""

import contextlib
import json
from typing import Any

from mstar import bounded_json
from mstar.models.cosmos3 import droid
from mstar.models.cosmos3.actions import FRAMINGS
from mstar.models.cosmos3.settings import Settings

ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


def caption(prompt: str, settings: Settings, *, negative: bool) -> str:
    if settings.canvas:
        return prompt if negative else _action_caption(prompt, settings, settings.canvas)
    size, seconds = (settings.width, settings.height), settings.num_frames / settings.fps
    if settings.recipe == "diffusers":
        facts = _sentences(settings, size, seconds, "is not" if negative else "is")
        return ". ".join(filter(None, [prompt.rstrip("."), *facts])) + "." if facts else prompt
    facts = _sentences(settings, size, seconds)
    if not negative and (described := _json_object(prompt)) is not None:
        return _updated(described, settings, size) or prompt
    text = ". ".join([prompt.strip().rstrip("."), *facts]) + "." if facts else prompt.strip()
    return text.lstrip(".").strip() if negative else text


def _action_caption(instruction: str, settings: Settings, canvas: tuple[int, int]) -> str:
    text, seconds = instruction.strip(), settings.num_frames / settings.fps
    if not text and settings.recipe == "nvidia":
        return ""
    framing = f"This video {FRAMINGS[settings.view_point]}."
    if settings.robot_state and settings.view_point == "concat_view":
        framing += f" {droid.CAMERAS}"
    if not settings.format_prompt_as_json:
        facts = [f"{each}." for each in _sentences(settings, canvas, int(seconds))]
        return " ".join([text.removesuffix(".") + ".", framing, *facts])
    text += "." if text and text[-1] not in ".!?" else ""
    action = {"time": "0:00-{}:{:02}".format(*divmod(round(seconds), 60)), "description": text}
    return json.dumps(
        {"cinematography": {"framing": framing}, "actions": [action], **_keys(settings, canvas)}
    )


def _sentences(settings: Settings, size: tuple[int, int], seconds: float, verb: str = "is") -> list[str]:
    """Without their full stops."""
    facts = []
    if settings.use_duration_template and settings.num_frames > 1:
        facts.append(f"The video {verb} {seconds:.1f} seconds long and {verb} of {settings.fps:.0f} FPS")
    if settings.use_resolution_template:
        facts.append(f"This {settings.medium} {verb} of {size[1]}x{size[0]} resolution")
    return facts


def _keys(settings: Settings, size: tuple[int, int]) -> dict[str, Any]:
    """The same facts, for a JSON caption."""
    keys: dict[str, Any] = {}
    # diffusers heeds neither switch in the caption of actions, the only JSON that it writes.
    if settings.num_frames > 1 and (settings.use_duration_template or settings.recipe == "diffusers"):
        keys |= {"duration": f"{int(settings.num_frames / settings.fps)}s", "fps": float(settings.fps)}
    if settings.use_resolution_template or settings.recipe == "diffusers":
        width, height = size
        ratio = min(ASPECT_RATIOS, key=lambda each: abs(each[0] / each[1] - width / height))
        keys |= {"resolution": {"H": height, "W": width}, "aspect_ratio": "{},{}".format(*ratio)}
    return keys


def _updated(described: dict[str, Any], settings: Settings, size: tuple[int, int]) -> str | None:
    """None where both templates are off, and the prompt is to stay as it was written."""
    if settings.use_duration_template and settings.num_frames == 1:
        described = {key: value for key, value in described.items() if key not in ("duration", "fps")}
    is_wanted = settings.use_duration_template or settings.use_resolution_template
    return json.dumps(described | _keys(settings, size)) if is_wanted else None


def _json_object(prompt: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(value := bounded_json.loads(prompt), dict):
            return value
    return None
