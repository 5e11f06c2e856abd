"""The demonstration model shows its prompt, so it can tell whether a shortcut keeps the meaning."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from demo.clips import COLOURS, DIRECTIONS, SHAPES
from demo.reading import words_of
from mstar.layers import fused
from mstar.models.cosmos3.demo import FOLDER
from test.support import cosmos3, recipes
from test.support.cosmos3_ranks import OneRank, video

PROMPTS = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))


def demo(folder, **keys):
    return OneRank(
        cosmos3.deployment(FOLDER, model="cosmos3_demo", **keys) | {"request_defaults": {}}, folder
    )


def share_right(rank, prompts, **fields):
    requests = [
        video("a {} {} moves {}".format(*words), seed, **fields) for seed, words in enumerate(prompts)
    ]
    return np.mean(
        [words_of(*each.frames()) == words for each, words in zip(rank.run(*requests), prompts, strict=True)]
    )


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    return demo(tmp_path_factory.mktemp("demo"))


def test_colour_shape_and_direction_are_right_for_nine_seeds_in_ten(rank):
    assert share_right(rank, PROMPTS) >= 0.9
    assert sum(each.stat().st_size for each in FOLDER.rglob("*") if each.is_file()) < 10_000_000


@pytest.mark.parametrize("shortcut", ["bfloat16", "fp8", "step cache"])
def test_a_shortcut_keeps_the_meaning(tmp_path, monkeypatch, shortcut):
    keys = {"bfloat16": {"dtype": "bfloat16"}, "fp8": {"quantization": "fp8"}}.get(shortcut, {})
    monkeypatch.setitem(fused.ACTIVE, "fp8_product", fused.PATHS["fp8_product"].faster)  # as on an H100
    assert share_right(demo(tmp_path, **keys), PROMPTS[1::3][:10], step_cache=shortcut == "step cache") >= 0.9


def test_it_starts_from_a_picture_of_any_size(rank):
    picture = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(picture).rectangle((110, 15, 190, 95), fill=(0, 60, 255))
    (session,) = rank.run(video("It goes downwards.", 0, (cosmos3.encoded(picture),)))
    assert words_of(*session.frames()) == ("blue", "square", "down")


def test_diffusers_makes_the_same_of_its_checkpoint(rank):
    fields = {"width": 64, "height": 64, "num_frames": 17, "num_inference_steps": 20, "guidance_scale": 2}
    (session,) = rank.run(video("a red circle moves up", 3))
    pipeline = recipes.with_even_sigmas(cosmos3.pipeline(FOLDER), 3)
    made = pipeline("a red circle moves up", generator=torch.Generator().manual_seed(3), **fields)
    cosmos3.assert_same_pixels(*session.frames(), np.stack(made.video))


def test_it_says_what_it_does_not_know(rank):
    notices = rank.model.accept(video("a fox in the snow", size="128x128")).request.notices
    assert "only 64x64" in notices[0] and "red | green" in notices[1]
    assert not rank.model.accept(video("A Red ball")).request.notices
