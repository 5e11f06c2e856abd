"""Fields of vllm-omni, diffusers and OpenAI that are not served, and the one value that asks for nothing."""

import contextlib
import json

from mstar.refusal import Refused

NEUTRAL: dict[str, object] = {
    "enable_frame_interpolation": False,
    "eta": 0,
    "generator_device": "cpu",
    "guidance_rescale": 0,
    "input_fidelity": "low",
    "lora": {},
    "num_images_per_prompt": 1,
    "num_outputs_per_prompt": 1,
    "num_videos_per_prompt": 1,
    "priority": 0,
    "true_cfg_scale": 1,
    "vae_use_slicing": False,
    "vae_use_tiling": False,
}
# Accepted with any value: notes, and the settings of a feature that cannot be turned on.
IGNORED = {"frame_interpolation_exp", "frame_interpolation_scale", "metadata", "request_id"}


def require_neutral(name: str, value: object) -> None:
    neutral = NEUTRAL[name]
    if isinstance(value, str) and len(value) < 20:  # as a form sends it
        with contextlib.suppress(ValueError):
            value = json.loads(value.lower())
    if value != neutral:
        hint = ", and ask for several with n" if name.endswith("_per_prompt") else ""
        message = f"{name}: it is not served; leave it out or send {json.dumps(neutral)}{hint}"
        raise Refused(message, name, code="unsupported_parameter")
