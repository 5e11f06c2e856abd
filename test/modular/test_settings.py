"""A result's `settings`, posted to a server with other defaults, make the same request."""

import json

import pytest

from mstar.models import Request
from mstar.scheduler.intake import accept_request
from test.support import clips, controls, cosmos3, pipelines
from test.support.cosmos3_ranks import open_model

PICTURE = {"image": cosmos3.data_uri(cosmos3.encoded(cosmos3.photo()))}
CLIP = {"video": cosmos3.data_uri(clips.encode(clips.moving(17)), "video/mp4")}
ROBOT = {"domain_name": "pusht", "resolution_tier": 256}
OTHER_DEFAULTS = {"num_inference_steps": 7, "guidance_scale": 2, "negative_prompt": "blur", "n": 2}
CASES = [
    ("cosmos3", "image", {"output_format": "jpeg", "output_compression": 50, "n": 3}, {}),
    ("cosmos3", "video", {"recipe": "nvidia", "seconds": 1, "generate_sound": True, "step_cache": True}, {}),
    ("cosmos3", "video", {"use_karras_sigmas": True, "guidance_interval": [400, 1000]}, PICTURE),
    ("cosmos3", "video", {"condition_video_keep": "last"}, CLIP),
    ("cosmos3", "video", {"action_mode": "policy", **ROBOT}, PICTURE),
    ("cosmos3", "video", {"action_mode": "forward_dynamics", "action": [[0.5, 1]] * 6, **ROBOT}, PICTURE),
    ("cosmos3", "action", {"action_mode": "inverse_dynamics", "recipe": "nvidia", **ROBOT}, CLIP),
    ("cosmos3", "video", {"recipe": "nvidia"}, {"control_videos": controls.uris(7, "depth"), **PICTURE}),
    ("cosmos3_droid", "action", {"robot_state": [0.1] * 8}, PICTURE),
    ("wan", "video", {"guidance_scale_2": 2.5}, PICTURE),
    ("diffusers", "image", {"size": "48x32", "true_cfg_scale": 2}, {}),
]


@pytest.mark.parametrize(("name", "modality", "fields", "uploads"), CASES)
def test_they_make_the_same_request(name, modality, fields, uploads):
    def opened(defaults):
        if name.startswith("cosmos3"):
            return open_model(cosmos3.deployment(cosmos3.checkpoint(), model=name, request_defaults=defaults))
        folder = pipelines.checkpoint("flux" if name == "diffusers" else "wan_experts_image")
        return open_model(pipelines.deployment(folder, name, request_defaults=defaults))

    first = accept_request(opened({}), Request(modality, "a kite", fields | uploads))
    settings = json.loads(json.dumps(first.settings()))
    assert "base64" not in str(settings)
    again = accept_request(
        opened(OTHER_DEFAULTS), Request(modality, settings.pop("prompt"), settings | uploads)
    )
    apart = {"n", "seconds", "notices"} | ({"negative_prompt"} if name == "diffusers" else set())
    assert again.job.request.model_dump(exclude=apart) == first.job.request.model_dump(exclude=apart)
    assert again.job.request.n == 1
