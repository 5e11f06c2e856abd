"""NVIDIA's recipe. The values here are worked out from cosmos-framework's `inference` package."""

import json

import pytest

from mstar.models import Request
from mstar.models.cosmos3 import captions
from test.support import cosmos3, modes
from test.support.cosmos3_ranks import OneRank, open_model
from test.support.modes import CLIP, DISTILLED, MODES, Mode, with_nvidias_recipe

PLAIN = {
    "text": Mode(CLIP | {"negative_prompt": "blur"}),
    "from an image": Mode(CLIP, "image"),
    "a guided policy": Mode(MODES["policy"].fields | {"guidance_scale": 3}, "image", ("video", "action")),
}
VIDEO_FACTS = "The video is 7.9 seconds long and is of 24 FPS. This video is of 720x1280 resolution."


def served(**defaults):
    return open_model(cosmos3.deployment(cosmos3.checkpoint(), request_defaults={"recipe": None} | defaults))


def caption(prompt, request, negative):
    return captions.caption(request.replace(prompt=prompt, negative_prompt=prompt), negative=negative)


def settings_of(model, kind, **params):
    files = MODES["policy"].files * (kind == "action")
    params |= {"domain_name": "av"} if files else {}
    return model.accept(Request(kind, "a kite", params, files)).request


@pytest.fixture(scope="module")
def default():
    return served()


@pytest.mark.parametrize("name", PLAIN | MODES | DISTILLED)
def test_each_mode_matches_the_pipeline_when_that_is_run_as_nvidia_would(one_rank, tmp_path, name):
    mode = with_nvidias_recipe((PLAIN | MODES | DISTILLED)[name])
    if mode.checkpoint == "distilled":
        one_rank = OneRank(cosmos3.deployment(cosmos3.checkpoint("distilled")), tmp_path)
    (session,) = one_rank.run(mode.request)
    modes.assert_matches(modes.result_in(session), mode)


def test_an_image_matches_it_too(one_rank):
    mode = Mode({"size": "80x48", "num_frames": 1, "recipe": "nvidia"})
    (session,) = one_rank.run(
        Request("image", mode.prompt, mode.params | {"output_format": "png"}, seed=modes.SEED)
    )
    cosmos3.assert_same_pixels(session.frames()[0], modes.expected(mode).frames)


@pytest.mark.parametrize(
    ("kind", "nvidia", "diffusers"),
    [
        ("video", ("1280x720", 189, 35, 6, 10), ("1024x1024", 17, 35, 6, None)),
        ("image", ("1024x1024", 1, 50, 4, 3), ("1024x1024", 1, 35, 6, None)),
        ("action", ("96x64", 17, 30, 1, 10), ("96x64", 17, 35, 6, None)),
    ],
)
def test_the_defaults_are_nvidias_unless_the_request_or_the_operator_names_diffusers(
    default, kind, nvidia, diffusers
):
    def figures(model, **params):
        its = settings_of(model, kind, **params)
        return its.resolution, its.num_frames, its.num_inference_steps, its.guidance_scale, its.flow_shift

    old = served(recipe="diffusers")
    assert figures(default) == figures(old, recipe="nvidia") == nvidia
    assert figures(old) == figures(default, recipe="diffusers") == diffusers


@pytest.mark.parametrize("recipe", ["nvidia", "diffusers"])
def test_fields_win_over_a_recipe(recipe):
    model = served(num_inference_steps=7, guidance_scale=2)
    its = settings_of(model, "video", recipe=recipe, guidance_scale=3, use_karras_sigmas=True)
    assert (its.num_inference_steps, its.guidance_scale, its.use_karras_sigmas, its.flow_shift) == (
        7,
        3,
        True,
        None,
    )


def test_a_stored_job_that_names_no_recipe_means_diffusers(default):
    request = Request("video", "a kite", {"recipe": "diffusers"})
    stored = json.loads(json.dumps(default.settings_of(job := default.accept(request))))
    del stored["recipe"]
    assert default.restore(Request("video", "a kite"), stored) == job


@pytest.mark.parametrize(
    ("prompt", "is_negative", "expected"),
    [
        (" A kite... \n", False, f"A kite. {VIDEO_FACTS}"),
        ("", True, VIDEO_FACTS),
        ('{"blur": 1}', True, f'{{"blur": 1}}. {VIDEO_FACTS}'),
        ('["a kite"]', False, f'["a kite"]. {VIDEO_FACTS}'),
        (
            '{"fps":30,"scene":"été","resolution":"4K"}',
            False,
            '{"fps": 24.0, "scene": "\\u00e9t\\u00e9", "resolution": {"H": 720, "W": 1280}, '
            '"duration": "7s", "aspect_ratio": "16,9"}',
        ),
    ],
)
def test_the_caption_of_a_video(default, prompt, is_negative, expected):
    assert caption(prompt, settings_of(default, "video"), negative=is_negative) == expected


def test_the_json_of_an_image_loses_its_length(default):
    its = settings_of(default, "image", size="544x736")
    assert caption('{"duration": "5s", "fps": 24, "a": 1}', its, negative=False) == (
        '{"a": 1, "resolution": {"H": 736, "W": 544}, "aspect_ratio": "3,4"}'
    )


def test_json_stays_as_it_is_with_the_templates_off(default):
    its = settings_of(default, "video", use_resolution_template=False, use_duration_template=False)
    assert caption('{"fps":30}', its, negative=False) == '{"fps":30}'


def test_actions_with_no_instruction_have_no_caption(default):
    assert caption(" ", settings_of(default, "action"), negative=False) == ""


def test_a_negative_prompt_without_guidance_is_pointed_out(default):
    assert "guidance_scale is 1" in settings_of(default, "action", negative_prompt="blur").notices[0]
