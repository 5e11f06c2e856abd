"""What the modes accept and refuse, the published requests, and defaults for each kind."""

import json

import pytest

from mstar.config import ConfigError
from mstar.models import Refused, Request
from mstar.models.cosmos3.actions import DOMAINS
from mstar.scheduler.queue import MUCH_CHEAPER
from test.support import clips, cosmos3
from test.support.cosmos3_ranks import open_model
from test.support.modes import ACTIONS, MODES

PICTURE, CLIP = MODES["policy"].files, MODES["video-to-video"].files
POLICY = {"action_mode": "policy", "domain_name": "pusht"}
ROLL_OUT = {"action_mode": "forward_dynamics", "domain_name": "droid_lerobot"}


def accept(model, files=(), outputs="video", **params):
    first, *also = outputs.split(",")
    return model.accept(Request(first, "a kite", params, files, 0, tuple(also)))


def variant(name="plain", **fields):
    return open_model(cosmos3.deployment(cosmos3.checkpoint(name), **fields))


@pytest.mark.parametrize(
    ("files", "params", "param", "cause"),
    [
        (CLIP, {"condition_frame_indexes_vision": [5]}, "condition_frame_indexes_vision", "0 to 4"),
        (CLIP, {"condition_frame_indexes_vision": []}, "condition_frame_indexes_vision", "one or more"),
        (CLIP, {"condition_frame_indexes_vision": [-1]}, "condition_frame_indexes_vision", "greater"),
        (CLIP, {"condition_frame_indexes_vision": [4]}, "video", "has 15 frames, and this request needs 17"),
        (CLIP, {"condition_video_keep": "middle"}, "condition_video_keep", "'first' or 'last'"),
        (CLIP, {"num_frames": 1}, "video", "5 frames or more"),
        (CLIP + PICTURE, {}, "image", "one image or one video"),
        (PICTURE, {"condition_video_keep": "last"}, "condition_video_keep", "only to video-to-video"),
        ((), {"video": "https://example.org/a.mp4"}, "video", "fetches no URL"),
        ((), {"sound_duration": 2}, "sound_duration", "needs generate_sound"),
        ((), {"sound_gen": "true", "fps": 0.1}, "generate_sound", "170 s .* limits.max_sound_s"),
        ((), {"outputs": "image", "enable_sound": True}, "generate_sound", "an image has no sound"),
        ((), {"outputs": "video,audio", "enable_sound": False}, "generate_sound", "has audio"),
        ((), POLICY, "image", "send an image or a video"),
        ((), {"domain_name": "av"}, "domain_name", "needs action_mode"),
        ((), {"format_prompt_as_json": True}, "format_prompt_as_json", "needs action_mode"),
        (PICTURE, {"action_mode": "dance"}, "action_mode", "'policy'"),
        (PICTURE, {"outputs": "action"}, "domain_name", "name the robot"),
        (PICTURE, POLICY | {"domain_name": "r2d2"}, "domain_name", "droid_lerobot.*r2d2"),
        (PICTURE, POLICY | {"domain_name": "libero"}, "raw_action_dim", "no usual width"),
        (PICTURE, POLICY | {"domain_name": "libero", "raw_action_dim": 65}, "domain_name", "up to 64"),
        (PICTURE, POLICY | {"raw_action_dim": 3}, "raw_action_dim", "width of 2, not 3"),
        (PICTURE, POLICY | {"action_chunk_size": 0}, "action_chunk_size", "greater"),
        (PICTURE, POLICY | {"action_chunk_size": 5000}, "action_chunk_size", "limits.max_frames"),
        (PICTURE, POLICY | {"action_chunk_size": 8, "num_frames": 17}, "num_frames", "make 9 frames"),
        (PICTURE, POLICY | {"resolution_tier": 360}, "resolution_tier", "256, 480, 704, 720"),
        (PICTURE, POLICY | {"view_point": "above"}, "view_point", "'ego_view'"),
        (PICTURE, POLICY | {"action": [[0, 0]]}, "action", "only forward_dynamics"),
        (PICTURE, POLICY | {"action_mode": "inverse_dynamics"}, "video", "send one"),
        (CLIP, POLICY | {"action_mode": "inverse_dynamics"}, "video", "too short"),
        ((cosmos3.encoded(cosmos3.photo(90, 9)),), POLICY, "image", "less than 16"),
        (PICTURE, ROLL_OUT, "action", "needs it"),
        (PICTURE, ROLL_OUT | {"action": [[0] * 10, [0] * 7]}, "action", "row 1 has a width of 7, but .* 10"),
        (
            PICTURE,
            ROLL_OUT | {"action": "[[0, NaN]]"},
            "action",
            r"\[0\]\[1\] should be a finite number, but is NaN",
        ),
        (PICTURE, ROLL_OUT | {"action": [[1e39] * 10]}, "action", "float32"),
        (PICTURE, ROLL_OUT | {"action": [0.5] * 10}, "action", "a row of numbers"),
        (PICTURE, ROLL_OUT | {"action": [[0] * 10], "outputs": "action"}, "action_mode", "gives no actions"),
        (PICTURE, ROLL_OUT | {"action": [[0] * 10], "num_frames": 5, "recipe": "nvidia"}, "action", "1 rows"),
        (PICTURE, ROLL_OUT | {"action_path": "/data/a.json"}, "action_path", "reads no path"),
        (PICTURE, POLICY | {"size": "1280x720"}, "size", "here to 96x64"),
        (PICTURE, POLICY | {"domain_id": 1}, "domain_id", "pusht is domain 4"),
        (
            PICTURE,
            {"action_mode": "policy", "domain_id": 31},
            "raw_action_dim",
            "domain 31 has no usual width",
        ),
        (PICTURE, {"action_mode": "policy", "domain_id": 32, "raw_action_dim": 2}, "domain_id", "32 domains"),
        (PICTURE, POLICY | {"robot_state": [0] * 8}, "robot_state", "model: cosmos3_droid"),
        (PICTURE, POLICY | {"use_duration_template": False}, "use_duration_template", "recipe diffusers"),
        (PICTURE, POLICY | {"image_size": 256, "resolution_tier": 480}, "image_size", "only one"),
        ((), {"image_size": 256}, "image_size", "needs action_mode"),
        ((), {"recipe": "best"}, "recipe", "'nvidia' or 'diffusers'"),
        ((), {"flow_shift": 5, "use_karras_sigmas": True}, "flow_shift", "Karras sigmas have no shift"),
        ((), {"guidance_interval": [2000, 3000]}, "guidance_interval", "from 0 to 1000"),
        ((), {"extra_params": "[1]"}, "extra_params", "JSON object"),
        ((), {"extra_args": {"seed": 1}}, "extra_args", "send seed beside it"),
        ((), {"extra_params": {"depth": True}}, "depth", "send it in control_videos"),
        ((), {"max_sequence_length": 9}, "prompt", "the 9 of max_sequence_length"),
    ],
)
def test_a_refusal_names_its_field_and_its_cause(model, files, params, param, cause):
    with pytest.raises(Refused, match=f"^{param}: .*{cause}") as caught:
        accept(model, files, **params)
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.parametrize(
    ("checkpoint", "kwargs", "params", "cause"),
    [
        ("plain", {"enable_sound": False}, {"generate_sound": True}, "model_kwargs.enable_sound is false"),
        ("other", {}, {"generate_sound": True}, "no sound_tokenizer"),
        ("other", {}, POLICY, "this checkpoint has 2 domains"),
        ("eight_kv", {}, {"generate_sound": True}, "not trained with sound_gen"),
        ("eight_kv", {}, POLICY, "not trained with action_gen"),
        ("distilled", {}, {"generate_sound": True}, "distilled"),
        ("distilled", {}, POLICY, "distilled"),
        ("distilled", {}, {"num_inference_steps": 35}, "runs 4 steps"),
        ("distilled", {}, {"guidance_scale": 6}, "without guidance"),
    ],
)
def test_a_mode_that_the_deployment_lacks_is_named(checkpoint, kwargs, params, cause):
    with pytest.raises(Refused, match=cause):
        accept(variant(checkpoint, model_kwargs=kwargs), PICTURE, **params)


def test_a_distilled_checkpoint_overrides_the_defaults_and_has_a_canary():
    model = variant("distilled", request_defaults={"num_inference_steps": 9, "guidance_scale": 3})
    for job in (accept(model), model.accept(model.canary())):
        assert (job.request.num_inference_steps, len(job.prompt_ids)) == (4, 1)


def test_every_domain_is_served(model):
    for name, domain in DOMAINS.items():
        width = {} if domain.width else {"raw_action_dim": 7}
        assert accept(model, PICTURE, "action", domain_name=name, **width).request.raw_action_dim == (
            domain.width or 7
        )


def test_idle_values_of_the_modes_change_nothing(model):
    idle = {
        "generate_sound": "false",
        "enable_sound": 0,
        "sound_duration": 0,
        "action_mode": "",
        "action": [],
    }
    idle |= {"action_chunk_size": 0, "domain_name": "", "video": "", "condition_video_keep": ""}
    assert accept(model, **idle) == accept(model)


def test_extras_win_under_any_name_for_sound(model):
    assert not accept(model, enable_sound=True, extra_params={"generate_sound": False}).request.generate_sound
    assert not accept(model, generate_sound=True, extra_params={"sound_gen": False}).request.generate_sound


def test_a_chunk_that_fills_no_latent_frame_gives_a_shorter_video(model):
    job = accept(model, PICTURE, action_mode="policy", domain_name="av", action_chunk_size=6, fps=10)
    assert model.describe(job)["seconds"] == "0.5"


def test_extras_and_references_come_as_objects_or_as_a_forms_text(model):
    fields = ROLL_OUT | {"action": ACTIONS.tolist(), "use_system_prompt": False}
    reference = {"image_url": cosmos3.data_uri(PICTURE[0])}
    expected = accept(model, PICTURE, **fields)
    assert accept(model, extra_args=fields, image_reference=reference) == expected
    assert accept(model, extra_params=json.dumps(fields), image_reference=json.dumps(reference)) == expected
    clip = {"video_url": cosmos3.data_uri(CLIP[0], "video/mp4")}
    assert accept(
        model, video_reference=clip, condition_frame_indexes_vision="1, 0"
    ).request.clean_frames == (0, 1)


def test_a_requests_flow_shift_wins_over_karras_sigmas_by_default():
    model = variant(request_defaults={"use_karras_sigmas": True})
    assert accept(model, flow_shift=10).request.use_karras_sigmas is False
    assert accept(model).request.use_karras_sigmas is True


def test_each_kind_has_its_own_defaults():
    image = {"num_inference_steps": 50, "guidance_interval": [400, 1000]}
    sections = {"image": image, "video": {"size": "64x32", "generate_sound": True}, "action": {"fps": 15}}
    model = variant(request_defaults={"num_inference_steps": 7, "domain_name": "umi", **sections})
    image, video, action = (accept(model, PICTURE * (kind == "action"), kind).request for kind in sections)
    assert (image.num_inference_steps, image.guidance_interval, image.resolution) == (
        50,
        (400, 1000),
        "1024x1024",
    )
    assert (video.num_inference_steps, video.guidance_interval, video.resolution) == (7, None, "64x32")
    assert (video.generate_sound, action.generate_sound, video.fps, action.fps) == (True, False, 24, 15)
    assert (action.action_mode, action.domain_name, video.action_mode) == ("policy", "umi", None)


@pytest.mark.parametrize(
    ("defaults", "cause"),
    [
        ({"image": {"num_frames": 9}}, "request_defaults.image.num_frames: an image has one frame"),
        ({"video": {"steps": 9}}, "request_defaults.video.steps: .*num_inference_steps"),
        ({"video": {"num_inference_steps": 999}}, "request_defaults.video.num_inference_steps: .*max_steps"),
        ({"image": "fox.png"}, "request_defaults.image: .*mapping"),
        ({"action": {"size": "64x64"}}, "request_defaults.action.size: the input and resolution_tier"),
        ({"action_mode": "policy"}, "under request_defaults.action"),
    ],
)
def test_a_bad_default_is_named(defaults, cause):
    with pytest.raises(ConfigError, match=cause):
        variant(request_defaults=defaults)


def test_a_request_to_turn_the_guardrail_off_runs_with_it_and_says_so():
    model = variant(model_kwargs={"guardrail_checker": "test.support.cosmos3:Checker"})
    assert "the guardrail is on" in model.describe(accept(model, guardrails=False))["notice"]


@pytest.mark.parametrize(
    ("params", "domain", "width"),
    [
        ({"domain_id": 31, "raw_action_dim": 5}, 31, 5),
        ({"domain_id": 8}, 8, 10),
        ({"domain_id": 8, "domain_name": "droid_lerobot", "raw_action_dim": 7}, 8, 7),
        ({"domain_id": "0", "action_mode": "forward_dynamics", "action": [[0] * 3]}, 0, 3),
    ],
)
def test_domain_id_names_any_domain_over_the_default_one(params, domain, width):
    model = variant(request_defaults={"domain_name": "av"})
    settings = accept(model, PICTURE, **{"action_mode": "policy"} | params).request
    assert (settings.domain, settings.raw_action_dim) == (domain, width)


@pytest.mark.parametrize(
    "params",
    [
        {"size": "101x75"},
        {"size": "96x64"},
        {"num_frames": 16, "action_chunk_size": 16},
        {"image_size": "480"},
    ],
)
def test_other_ways_to_say_the_same_of_actions_change_nothing(model, params):
    assert accept(model, PICTURE, **POLICY | params) == accept(model, PICTURE, **POLICY)


def test_the_default_length_of_actions_sets_their_chunk():
    model = variant(request_defaults={"num_frames": 5, "action": {"num_frames": 9}})
    assert accept(model, PICTURE, **POLICY).request.action_chunk_size == 8


def test_actions_alone_are_cheap_enough_to_overtake_a_video_of_their_own_size(model):
    alone, with_video = (model.cost(accept(model, PICTURE, kind, **POLICY)) for kind in ("action", "video"))
    assert MUCH_CHEAPER * alone <= with_video


def test_an_edit_cannot_move_sound_to_a_node_of_its_own(model):
    groups = [{"node_names": ["dit", "vae_decoder", "audio_decoder"], "ranks": [0]}]
    with pytest.raises(ConfigError, match="audio_decoder takes a restart"):
        variant(node_groups=groups).inherit(model)


@pytest.mark.parametrize(("domain", "width"), [("libero", 7), ("hand_pose", 21)])
def test_a_domain_whose_data_sets_differ_takes_its_width_from_the_rows(model, domain, width):
    fields = {"action_mode": "forward_dynamics", "domain_name": domain, "action": [[0] * width] * 4}
    assert accept(model, PICTURE, **fields).request.raw_action_dim == width


def test_a_clip_that_sets_a_rate_outside_nvidias_advice_says_so(model):
    files = (clips.encode(clips.moving(12), rate=60),)
    assert accept(model, files).request.notices == ("NVIDIA advises 10 to 30 fps, and this has 60; set fps",)
    assert accept(model, files, fps=30).request.notices == ()


def test_a_view_point_without_a_prompt_says_that_it_has_no_weight(model):
    request = Request("video", "", POLICY | {"view_point": "wrist_view", "recipe": "nvidia"}, PICTURE)
    assert "view_point has no weight" in model.accept(request).request.notices[0]


def test_a_negative_prompt_that_is_an_object_is_dumped_as_nvidia_does():
    its = variant(request_defaults={"video": {"negative_prompt": {"subjects": [{"pose": "Stiff"}]}}})
    assert accept(its).request.negative_prompt == '{"subjects": [{"pose": "Stiff"}]}'
