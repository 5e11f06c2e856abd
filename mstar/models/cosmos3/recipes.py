"""Cosmos3's defaults, as its makers have them, by recipe and by the kind of request."""

from mstar.models.cosmos3.actions import DROID_WIDTH
from mstar.models.cosmos3.request import Cosmos3Request

# The bare signature of diffusers' pipeline.
DIFFUSERS = {
    "image": Cosmos3Request(output_format="png"),
    "video": Cosmos3Request(num_frames=17),
    "action": Cosmos3Request(num_frames=17, action_mode="policy"),
    "control": Cosmos3Request(num_frames=17, width=1280, height=720, use_system_prompt=True),
}
_NVIDIA = Cosmos3Request(recipe="nvidia", use_karras_sigmas=False, use_system_prompt=False, flow_shift=10)
# From the `sample_args.json` files of NVIDIA's cosmos-framework.
NVIDIA = {
    "image": _NVIDIA.replace(output_format="png", num_inference_steps=50, guidance_scale=4.0, flow_shift=3.0),
    "video": _NVIDIA.replace(num_frames=189, width=1280, height=720),
    "action": _NVIDIA.replace(
        num_frames=17, action_mode="policy", num_inference_steps=30, guidance_scale=1.0
    ),
}
NVIDIA["control"] = NVIDIA["video"].replace(
    use_system_prompt=True, num_video_frames_per_chunk=93, emphasize_control_in_prompt=True
)
# From its `args.py`, for a request with that hint alone.
_HINTED = NVIDIA["control"].replace(guidance_scale=3.0, control_guidance=1.5)
NVIDIA_BY_HINT = {
    **dict.fromkeys(("edge", "blur", "depth"), _HINTED),
    "seg": _HINTED.replace(control_guidance=2.0),
    "wsm": _HINTED.replace(
        guidance_scale=1.0, control_guidance=3.0, fps=10.0, num_video_frames_per_chunk=101
    ),
}
RECIPES = {"nvidia": NVIDIA, "diffusers": DIFFUSERS}
# From its `action_policy_server_robolab.py`. diffusers cannot run this policy, so it has no other recipe.
DROID = NVIDIA["action"].replace(
    num_inference_steps=4,
    guidance_scale=3.0,
    flow_shift=5.0,
    fps=15.0,
    domain_name="droid_lerobot",
    action_chunk_size=32,
    raw_action_dim=DROID_WIDTH,
    view_point="concat_view",
    format_prompt_as_json=False,
)
# From its `action_policy_droid_server.md`.
EDGE_DROID = DROID.replace(format_prompt_as_json=True, guidance_interval=(960.0, 1001.0))
