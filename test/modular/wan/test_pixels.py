"""Wan's flow and nodes against diffusers' unmodified pipelines."""

import functools
import shutil

import numpy as np
import pytest
from PIL import Image

from mstar.models import Request
from test.support import pipelines
from test.support.cosmos3 import assert_same_pixels, data_uri, encoded, photo
from test.support.cosmos3_ranks import OneRank, generate_on_ranks, video

PROMPT = "a  red kite &amp; a gull"
FIRST, LAST = photo(), photo(60, 90).transpose(Image.Transpose.ROTATE_180)
# 45 tokens, or for the 5B 9.
CLIP = {"size": "80x48", "num_frames": 9, "num_inference_steps": 6, "guidance_scale": 4}
DENSE = CLIP | {"size": "96x32"}
# The checkpoint, the pictures and the fields.
CASES = {
    "text": ("wan", [], CLIP | {"negative_prompt": "fog"}),
    "no guidance": ("wan", [], CLIP | {"guidance_scale": 0.5}),
    "less padding": ("wan", [], CLIP | {"max_sequence_length": 40}),
    "picture with CLIP": ("wan_image", [FIRST], CLIP),
    "first and last with CLIP": ("wan_first_and_last", [FIRST, LAST], CLIP),
    "experts": ("wan_experts", [], CLIP | {"guidance_scale_2": 2}),
    "experts, with one scale": ("wan_experts", [], CLIP),
    "experts from a picture": ("wan_experts_image", [FIRST], CLIP),
    "experts between two pictures": ("wan_experts_image", [FIRST, LAST], CLIP | {"guidance_scale_2": 1}),
    "5B": ("wan_5b", [], DENSE),
    "5B from a picture": ("wan_5b", [FIRST], DENSE),
}


def request_of(case):
    _, pictures, fields = CASES[case]
    last = {"last_image": data_uri(encoded(pictures[1]))} if pictures[1:] else {}
    return video(PROMPT, 7, tuple(map(encoded, pictures[:1])), **fields, **last)


@functools.cache
def reference_of(case):
    name, pictures, fields = CASES[case]
    pipe = pipelines.stock(
        pipelines.checkpoint(name), "WanImageToVideoPipeline" if pictures else "WanPipeline"
    )
    given = dict(zip(("image", "last_image"), pictures, strict=False))
    return pipelines.reference(pipe, PROMPT, seed=7, **fields, **given)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    return functools.cache(
        lambda name: OneRank(pipelines.deployment(pipelines.checkpoint(name), "wan"), folder)
    )


@pytest.mark.parametrize("case", CASES)
def test_one_rank_gives_the_pixels_of_diffusers(alone, case):
    (session,) = alone(CASES[case][0]).run(request_of(case))
    assert_same_pixels(*session.frames(), reference_of(case))


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("experts between two pictures", {"tp": 2, "cfg": 2}),
        ("first and last with CLIP", {"tp": 2, "sp": 2}),
        ("5B from a picture", {"sp": 4}),  # the clean frame ends where the first rank's tokens do
    ],
)
def test_a_mesh_that_divides_neither_heads_nor_tokens_gives_them_too(case, mesh):
    fields = pipelines.deployment(pipelines.checkpoint(CASES[case][0]), "wan", shared_memory=False, **mesh)
    assert_same_pixels(*generate_on_ranks(fields, [request_of(case)]), reference_of(case))


@pytest.mark.parametrize("case", ["experts between two pictures", "first and last with CLIP"])
def test_it_resumes_from_each_step_on_both_sides_of_the_boundary(alone, case):
    rank = alone(CASES[case][0])
    (whole,) = rank.run(request_of(case))
    for done, snapshot in enumerate(whole.snapshots[:6], 1):
        (resumed,) = rank.run(request_of(case), snapshot=snapshot)
        assert resumed.calls.count(("dit", "denoise")) == 6 - done
        assert ("vae_encoder", "encode") not in resumed.calls
        assert np.array_equal(resumed.frames(), whole.frames())


def test_both_experts_and_their_scales_take_part():
    assert not np.array_equal(reference_of("experts"), reference_of("experts, with one scale"))
    timesteps = pipelines.stock(pipelines.checkpoint("wan_experts"), "WanPipeline").scheduler.timesteps
    assert timesteps[1] > 875 > timesteps[-2]


def test_an_image_is_a_video_of_one_frame(alone):
    fields = {"size": "64x48", "num_inference_steps": 3}
    (session,) = alone("wan").run(Request("image", PROMPT, fields, seed=2))
    pipe = pipelines.stock(pipelines.checkpoint("wan"), "WanPipeline")
    assert_same_pixels(*session.frames(), pipelines.reference(pipe, PROMPT, seed=2, num_frames=1, **fields))


@pytest.mark.parametrize("kind", ["UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"])
def test_flow_shift_stands_for_that_of_the_checkpoints_scheduler(tmp_path, kind):
    import diffusers

    word = "flow_shift" if kind.startswith("Uni") else "shift"
    folder = shutil.copytree(pipelines.checkpoint("wan"), tmp_path / "wan")
    pipe = diffusers.WanPipeline.from_pretrained(folder)
    getattr(diffusers, kind).from_config(pipe.scheduler.config).save_pretrained(folder / "scheduler")
    pipe.scheduler = getattr(diffusers, kind).from_config({**pipe.scheduler.config, word: 12.0})
    (session,) = OneRank(pipelines.deployment(folder, "wan"), tmp_path).run(
        video(PROMPT, 1, flow_shift=12, **CLIP)
    )
    assert_same_pixels(*session.frames(), pipelines.reference(pipe, PROMPT, seed=1, **CLIP))
