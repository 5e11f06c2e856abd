"""Fields that clients of other servers send. Each asks for nothing, or is refused with the cure."""

import contextlib
import json
from collections.abc import Collection, Mapping

from mstar.config.errors import did_you_mean
from mstar.refusal import refuse, refuse_unserved

# Fields of vllm-omni, diffusers and OpenAI, with the one value that asks for nothing.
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
    "true_cfg_scale": 1,
    "vae_use_slicing": False,
    "vae_use_tiling": False,
}
# These are accepted with any value: notes, and the settings of a feature that cannot be turned on.
IGNORED = {"frame_interpolation_exp", "frame_interpolation_scale", "metadata", "request_id"}
# Why fields are not served. They are accepted where they are false, 0 or empty.
UNSERVED = {
    "there is no such parameter; send `video` as a data URI": "input_video",
    "this server reads no path and fetches no URL, so send `image` as a data URI": "image_path image_url",
    "this server reads no path and fetches no URL, so send `video` as a data URI": "video_path video_url",
    "the noise comes from `seed`": "latents generator",
    "partial images are not served, so poll a video job for progress": "stream partial_images",
    "animated and vector images are not served": "frame_count frame_duration_ms complexity svg",
    "the model has no styles, so describe one in the prompt": "style",
}
GUARDRAIL_FIELDS = ("enable_guardrail", "enable_safety_check", "enable_safety_checker")
# These names are spelt too differently from ours for `did_you_mean`.
SYNONYMS = {
    "steps": "num_inference_steps",
    "num_steps": "num_inference_steps",
    "shift": "flow_shift",
    "cfg": "guidance_scale",
    "cfg_scale": "guidance_scale",
    "resolution": "size",
    "duration": "seconds",
    "frame_rate": "fps",
}


def is_set(value: object) -> bool:
    """Clients that fill in every field send false, 0 or nothing for what they do not use."""
    return bool(value) and value not in ("false", "False", "0")


def check_foreign(name: str, value: object, own_fields: Collection[str], unserved: Mapping[str, str]) -> None:
    """Refuse a field that is not one of `own_fields`, unless it asks for nothing."""
    if name in GUARDRAIL_FIELDS:
        refuse_unserved(name, "only the operator sets the guardrail")
    elif reason := next((why for why, names in unserved.items() if name in names.split()), None):
        if is_set(value):
            refuse_unserved(name, reason)
    elif name in NEUTRAL:
        _require_neutral(name, value)
    elif name not in IGNORED:
        name = ascii(name[:80])[1:-1]
        if name in SYNONYMS:
            hint = did_you_mean(name, [SYNONYMS[name]], cutoff=0)
        else:
            hint = did_you_mean(name, [*own_fields, "prompt", "seed", "priority", "image", "video", "model"])
        refuse(name, f"there is no such parameter{hint}", "unknown_parameter")


def _require_neutral(name: str, value: object) -> None:
    if isinstance(value, str) and len(value) < 20:  # as a form sends it
        with contextlib.suppress(ValueError):
            value = json.loads(value.lower())
    if value != NEUTRAL[name]:
        hint = ", and ask for several with n" if name.endswith("_per_prompt") else ""
        refuse_unserved(name, f"it is not served; leave it out or send {json.dumps(NEUTRAL[name])}{hint}")
