"""The DROID policy. The values here are worked out from NVIDIA's `action_policy_server_robolab.py`."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition

from mstar.models import Refused, Request
from mstar.models.cosmos3.captions import caption
from mstar.models.cosmos3.codecs import fit_for_droid
from mstar.models.cosmos3.segments import Actions
from test.support import clips, cosmos3, recipes
from test.support.cosmos3_ranks import OneRank, open_model

STATE = [0.1, -0.6, 0.2, -2.1, 0.3, 1.6, -0.4, 0.25]
IN_THE_MODELS_TERMS = [*STATE[:7], 0.75]
PICTURE = cosmos3.photo(640, 540)
VIEWS = (
    "This video contains concatenated views from multiple camera perspectives. The top row is from the "
    "wrist-mounted camera. The bottom row contains two horizontally concatenated third-person perspective "
    "views of the scene from opposite sides, with the robot visible."
)


def request(outputs=("action",), picture=None, **params):
    files = (picture or cosmos3.encoded(PICTURE),)
    return Request(outputs[0], "open the drawer", {"robot_state": STATE} | params, files, 3, outputs[1:])


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    return OneRank(
        cosmos3.deployment(cosmos3.checkpoint(), model="cosmos3_droid"), tmp_path_factory.mktemp("droid")
    )


def test_its_settings_whatever_the_picture_or_the_clip(rank):
    for file in (cosmos3.encoded(cosmos3.photo(1280, 720)), clips.encode(clips.moving(3), rate=60)):
        its = rank.model.accept(request(picture=file)).request
        assert (its.num_inference_steps, its.guidance_scale, its.flow_shift, its.fps) == (4, 3, 5, 15)
        assert (its.num_frames, its.domain, its.canvas, its.resolution) == (33, 8, (736, 544), "640x528")


def test_its_caption_is_in_plain_words_unless_json_is_asked_for(rank):
    def caption_with(**params):
        return caption(rank.model.accept(request(**params)).request, negative=False)

    facts = "The video is 2.0 seconds long and is of 15 FPS. This video is of 544x736 resolution."
    assert caption_with() == f"open the drawer. {VIEWS} {facts}"
    assert caption_with(format_prompt_as_json=True) == json.dumps(
        {
            "cinematography": {"framing": VIEWS},
            "actions": [{"time": "0:00-0:02", "description": "open the drawer."}],
            "duration": "2s",
            "fps": 15.0,
            "resolution": {"H": 544, "W": 736},
            "aspect_ratio": "4,3",
        }
    )


def test_the_state_is_a_clean_row_at_frame_0(rank):
    actions = Actions(rank.nodes["dit"].transformer.config, rank.model.accept(request()).request)
    # 24 fps in units of 4 frames, so that a frame at 15 fps is 0.4.
    torch.testing.assert_close(actions.positions()[:, 0], 0.4 * torch.arange(33.0))
    assert actions.mask().sum(1).tolist() == [0] + [8] * 32
    assert actions.condition(torch.ones(33, 64))[0].tolist() == pytest.approx(IN_THE_MODELS_TERMS + [0] * 56)


def test_the_picture_is_padded_by_reflection_and_not_squeezed():
    levels = torch.from_numpy(np.array(PICTURE)).movedim(-1, 0) / 127.5 - 1
    torch.testing.assert_close(fit_for_droid([PICTURE], 736, 544), F.pad(levels, (0, 96, 0, 4), "reflect"))


def joint_targets_by_diffusers(steps, tier, canvas, size):
    """diffusers' transformer and scheduler, on the sequence that NVIDIA's server builds."""
    pipeline = recipes.with_even_sigmas(cosmos3.pipeline(cosmos3.checkpoint()), 5)
    text = f"open the drawer. {VIEWS} The video is 0.0 seconds long and is of 15 FPS. "
    text += f"This video is of {canvas[1]}x{canvas[0]} resolution."
    frames = fit_for_droid([PICTURE], *canvas)[None, :, None].expand(-1, -1, steps + 1, -1, -1)
    sizes = torch.tensor([canvas[1], canvas[0], size[1], size[0]], dtype=torch.float32)
    prepare_latents, prepare_segment = pipeline.prepare_latents, pipeline._prepare_action_segment

    def with_state(**arguments):
        made = list(prepare_latents(**arguments))
        noise = torch.Generator().manual_seed(3)
        torch.randn(made[0].shape, generator=noise)
        rows = torch.cat(
            [torch.tensor([IN_THE_MODELS_TERMS]), torch.randn(steps + 1, 64, generator=noise)[1:, :8]]
        )
        is_clean = (torch.arange(steps + 1) == 0)[:, None].float()
        made[2], made[7], made[10], made[11] = F.pad(rows, (0, 56)), is_clean, 8, [0]
        return made

    def from_frame_0(**arguments):
        segment = prepare_segment(**arguments)
        times = segment["action_mrope_ids"][0]
        times.copy_(torch.arange(steps + 1.0) / 15 * 6 + arguments["mrope_offset"])
        return segment

    pipeline.prepare_latents, pipeline._prepare_action_segment = with_state, from_frame_0
    pipeline._build_action_json_prompt = lambda *_, **__: text
    pipeline._prepare_action_video_conditioning = lambda *_, **__: (frames, sizes, *canvas[::-1])
    action = CosmosActionCondition("policy", steps, "droid_lerobot", resolution_tier=tier, image=PICTURE)
    arguments = {"num_inference_steps": 4, "guidance_scale": 3, "fps": 15, "use_system_prompt": False}
    made = pipeline("", action=action, generator=torch.Generator().manual_seed(3), **arguments)
    rows = made.action[0].numpy()[1:, :8]
    return np.stack(made.video), np.concatenate([rows[:, :7], 1 - rows[:, 7:]], 1)


def test_the_steps_match_diffusers_transformer(rank):
    small = {"action_chunk_size": 8, "resolution_tier": 256, "output_format": "npy"}
    (session,) = rank.run(request(("video", "action"), **small))
    video, alone = session.outputs
    frames, targets = joint_targets_by_diffusers(8, 256, (320, 256), (303, 256))
    cosmos3.assert_same_pixels(cosmos3.frames_of(video.data.read_bytes()), frames)
    assert targets.std() > 0.1 and alone.metadata["shape"] == video.metadata["action"]["shape"] == [8, 8]
    np.testing.assert_allclose(video.metadata["action"]["data"], targets, atol=0.005)
    np.testing.assert_allclose(np.frombuffer(alone.data, "<f4").reshape(8, 8), targets, atol=0.005)


def test_it_gives_32_joint_targets_and_resumes_with_the_same(rank):
    job = rank.model.accept(asked := request(resolution_tier=256))
    (whole,) = rank.run(job)
    assert whole.outputs[0].metadata["shape"] == [32, 8]
    restored = rank.model.restore(asked, json.loads(json.dumps(rank.model.settings_of(job))))
    (resumed,) = rank.run(restored, snapshot=whole.snapshots[1])
    assert resumed.outputs[0].data == whole.outputs[0].data


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"robot_state": None}, "robot_state: .* 7 joints and of its gripper"),
        ({"robot_state": STATE[:7]}, "robot_state: should be 8 numbers"),
        ({"robot_state": "1,2,3,4,5,6,7,NaN"}, "robot_state: .*finite"),
        ({"robot_state": [0, -35, 0, -120, 0, 92, 0, 0]}, "robot_state: .* in radians"),
        ({"robot_state": [*STATE[:7], 255]}, "robot_state: .* gripper from 0"),
        ({"domain_name": "umi"}, "domain_name: .* domain 8, and not on 6"),
        ({"domain_id": 3}, "domain_id: .* domain 8, and not on 3"),
        ({"raw_action_dim": 10}, "raw_action_dim: .* 8, not 10"),
        ({"recipe": "diffusers"}, "recipe: diffusers cannot run the DROID policy"),
        ({"action_mode": "inverse_dynamics"}, "action_mode: .* a policy alone"),
    ],
)
def test_what_would_give_a_robot_wrong_numbers_is_refused(rank, params, message):
    with pytest.raises(Refused, match=message):
        rank.model.accept(request(**params))


def test_the_checkpoint_is_known_by_its_name_and_mstars_keys_take_effect(tmp_path):
    folder = shutil.copytree(cosmos3.checkpoint(), tmp_path / "Cosmos3-Nano-Policy-DROID")
    kwargs = {"num_inference_steps_action": 6, "guidance_scale_action": 2.0}
    its = open_model(cosmos3.deployment(folder, model_kwargs=kwargs)).accept(request()).request
    assert (its.raw_action_dim, its.num_inference_steps, its.guidance_scale) == (8, 6, 2)
    assert (its.format_prompt_as_json, its.guidance_interval) == (False, None)


def test_edge_is_known_behind_a_link_and_has_its_own_recipe(tmp_path):
    folder = shutil.copytree(cosmos3.checkpoint(), tmp_path / "Cosmos3-Edge-Policy-DROID")
    (link := tmp_path / "current").symlink_to(folder)
    its = open_model(cosmos3.deployment(link)).accept(request()).request
    assert (its.raw_action_dim, its.format_prompt_as_json, its.guidance_interval) == (8, True, (960, 1001))
