"""What `accept` takes and refuses, before any work."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mstar.models import Refused, Request
from mstar.models.cosmos3.request import Cosmos3Request
from test.support.cosmos3 import checkpoint, deployment
from test.support.cosmos3_ranks import open_model


def refusal(model, modality="video", prompt="a kite", **params):
    with pytest.raises(Refused) as caught:
        model.accept(Request(modality, prompt, params))
    assert caught.value.status == 400
    return caught.value


def accepted(model, modality="video", **params):
    return model.accept(Request(modality, "a kite", params)).request


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("size", "100x100", "96x96"),
        ("size", "0x16", "multiples of 16"),
        ("size", "large", "WIDTHxHEIGHT"),
        ("size", 512, "WIDTHxHEIGHT"),
        ("size", "32768x16", "longer than"),
        ("size", "8192x8192", "limits.max_pixels"),
        ("width", 100, "96"),
        ("num_frames", 16, "13 or 17"),
        ("num_frames", 0, "greater than"),
        ("num_frames", 1005, "limits.max_frames"),
        ("num_frames", 1001, "limits.max_video_pixels"),
        ("seconds", 600, "limits.max_frames"),
        ("num_inference_steps", 0, "greater than"),
        ("num_inference_steps", 2.5, "integer"),
        ("num_inference_steps", True, "number"),
        ("num_inference_steps", 201, "limits.max_steps"),
        ("n", 11, "limits.max_n"),
        ("guidance_scale", float("nan"), "finite"),
        ("guidance_scale", "inf", "finite"),
        ("fps", 0, "greater than"),
        ("guidance_interval", [0.4, 1.0], "timesteps"),
        ("guidance_interval", [900, 100], "low, high"),
        ("guidance_interval", 5, "two timesteps"),
        ("negative_prompt", ["a"], "string"),
        ("negative_prompt", "\ud800", "negative_prompt"),
        ("negative_prompt", "x" * 9000, "max_seq_len"),
        ("output_format", "png", "mp4 or npy"),
        ("output_compression", 50, "jpeg"),
        ("response_format", "url", "b64_json"),
        ("quality", "hd", "num_inference_steps"),
        ("sound", "data:audio/wav;base64,AAAA", "sound as an input is not served"),
        ("edge", {"control_path": "x"}, "send it in control_videos"),
        ("video", "data:video/mp4;base64,AAAA", "not an mp4, mov or webm"),
        ("enable_safety_check", False, "only the operator"),
        ("enable_guardrail", False, "only the operator"),
        ("num_inference_step", 3, "did you mean num_inference_steps?"),
        ("steps", 3, "did you mean num_inference_steps?"),
        ("lora", {"name": "mine"}, "not served"),
        ("enable_frame_interpolation", "true", "send false"),
        ("num_outputs_per_prompt", 2, "with n"),
        ("guidance_scal", 0, "did you mean guidance_scale?"),
        ("sead", 3, "did you mean seed?"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_field_is_refused_by_name(model, name, value, words):
    refused = refusal(model, **{name: value})
    assert refused.param == name
    assert refused.message.startswith(name) and words in refused.message


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (" \n", "empty"),
        ("\udc80", "surrogate"),
        ("x" * 9000, "max_seq_len"),
        ("x" * 200_001, "max_prompt_chars"),
    ],
    ids=["blank", "surrogate", "tokens", "characters"],
)
def test_a_bad_prompt_is_refused(model, prompt, words):
    refused = refusal(model, prompt=prompt)
    assert refused.param == "prompt" and words in refused.message


def test_fields_that_contradict_each_other_are_refused(model):
    assert "contradicts" in refusal(model, size="64x64", width=32).message
    assert "97 frames" in refusal(model, seconds=4, num_frames=9).message
    assert refusal(model, "image", num_frames=5).param == "num_frames"
    assert "text reasoner is not served" in refusal(model, "text").message


def test_the_defaults_are_those_of_m_star(model):
    clip = accepted(model)
    assert (clip.resolution, clip.num_frames, clip.fps) == ("1024x1024", 17, 24)
    assert (clip.num_inference_steps, clip.guidance_scale, clip.output_format) == (35, 6, "mp4")
    assert (accepted(model, "image").num_frames, accepted(model, "image").output_format) == (1, "png")


def test_the_strings_of_a_form_mean_the_same_as_json(model):
    values = {"n": 2, "fps": 12.5, "use_system_prompt": False, "guidance_interval": [400, 1000], "width": 64}
    assert accepted(model, **{key: str(value).lower() for key, value in values.items()}) == accepted(
        model, **values
    )


def test_fields_that_ask_for_nothing_new_pass(model):
    harmless = {"size": "auto", "quality": "auto", "user": "me", "stream": False, "enable_sound": "false"}
    assert accepted(model, response_format="b64_json", **harmless) == accepted(model)


def test_other_servers_fields_pass_where_they_ask_for_nothing(model):
    idle = {"lora": {}, "num_outputs_per_prompt": 1, "true_cfg_scale": 1.0, "vae_use_tiling": False}
    idle |= {"generator_device": "cpu", "frame_interpolation_exp": 1, "extra_params": ""}
    as_a_form = {name: str(value) for name, value in idle.items()}
    assert accepted(model, **idle) == accepted(model, **as_a_form) == accepted(model)
    assert accepted(model, enable_safety_check=True) == accepted(model, guardrails=True)


def test_seconds_become_the_nearest_number_of_frames(model):
    job = model.accept(Request("video", "a kite", {"seconds": "4", "size": "1280x720"}))
    assert job.request.num_frames == 97
    assert model.describe(job) == {
        "size": "1280x720",
        "seconds": "4",
        "output_format": "mp4",
        "seed": job.request.seed,
    }
    assert model.describe(model.accept(Request("video", "a kite", {"num_frames": 189})))["seconds"] == "7.875"


def test_a_request_overrides_a_default_however_each_spells_it():
    defaults = {"size": "64x32", "seconds": 1, "output_format": "npy", "guidance_scale": 2, "n": 2}
    model = open_model(deployment(checkpoint(), request_defaults=defaults))
    assert (accepted(model).num_frames, accepted(model).output_format) == (25, "npy")
    assert accepted(model, fps=8).num_frames == 9
    assert accepted(model, num_frames=5).num_frames == 5
    assert accepted(model, width=96).resolution == "96x32"
    assert accepted(model, guidance_scale=0).guidance_scale == 0
    image = accepted(model, "image")
    assert (image.resolution, image.num_frames, image.output_format) == ("64x32", 1, "png")
    assert (image.n, accepted(model).n) == (2, 1)  # a video job has room for one output


def test_limits_also_hold_for_what_a_request_leaves_out():
    model = open_model(deployment(checkpoint(), limits={"max_steps": 10}))
    assert refusal(model).param == "num_inference_steps"
    assert accepted(model, num_inference_steps=10)


TEXT = st.text(st.characters(), max_size=12) | st.sampled_from(
    ["16x16", "[1,", "[a]", "1e999", "data:;base64,"]
)
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
NAMES = st.sampled_from([*Cosmos3Request.model_fields, "image", "input_reference"]) | st.sampled_from(
    " ".join(Cosmos3Request.unserved.values()).split()
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.dictionaries(NAMES | TEXT, VALUES, max_size=2))
def test_any_json_is_accepted_or_refused_and_never_a_crash(model, params):
    try:
        job = model.accept(Request("video", "a kite", params))
    except Refused as refused:
        assert refused.status == 400 and refused.message.encode().startswith(f"{refused.param}: ".encode())
    else:
        assert model.restore(Request("video", "a kite", params), model.settings_of(job)) == job
