"""Each field of a request and each switch of a checkpoint does what it does in diffusers."""

import numpy as np
import pytest

from mstar.models import Refused, Request
from test.support.cosmos3 import assert_same_pixels, checkpoint, deployment, edited_checkpoint, reference
from test.support.cosmos3_ranks import OneRank, video

CLIP = {"size": "80x48", "num_frames": 5, "num_inference_steps": 3}
TINY = {"size": "32x32", "num_frames": 5, "num_inference_steps": 1}


def frames(one_rank, prompt="a kite", **params):
    return one_rank.run(video(prompt, 7, **CLIP | params))[0].frames()[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"fps": 10.5}, None),
        ({"guidance_scale": 1}, None),
        ({"guidance_scale": 0.5, "negative_prompt": "a far longer negative prompt than the prompt..."}, None),
        ({"num_inference_steps": 1}, None),
        ({"num_frames": 1}, None),
        ({"use_system_prompt": False}, None),
        (
            {"use_resolution_template": False, "use_duration_template": False},
            {"add_resolution_template": False, "add_duration_template": False},
        ),
        (
            {"flow_shift": 5},
            {"scheduler": {"use_karras_sigmas": False, "flow_shift": 5.0}},
        ),
        ({"guidance_interval": [0, 1000]}, {}),
        ({"guidance_interval": [2, 3]}, {"guidance_scale": 1.0}),
    ],
    ids=str,
)
def test_a_field_matches_diffusers(one_rank, ours, theirs):
    expected = reference(checkpoint(), "a kite", seed=7, **CLIP | (ours if theirs is None else theirs))
    assert_same_pixels(frames(one_rank, **ours), expected)


@pytest.fixture
def batches(one_rank, monkeypatch):
    """It gains the number of passes in each batch."""
    transformer, sizes = one_rank.nodes["dit"].transformer, []
    forward = transformer.forward
    monkeypatch.setattr(transformer, "forward", lambda *args: sizes.append(len(args[1])) or forward(*args))
    return sizes


def test_a_guidance_interval_guides_only_its_own_steps(one_rank, batches):
    frames(one_rank, guidance_interval=[400, 1000])  # the timesteps are 995, 930 and 128
    assert batches == [2, 2, 1]


def test_only_a_small_requests_passes_are_one_batch_and_the_pixels_are_the_same(
    one_rank, batches, monkeypatch
):
    together = frames(one_rank)
    monkeypatch.setattr("mstar.models.diffusion.denoiser.BATCHED_TOKENS", 1)
    assert_same_pixels(frames(one_rank), together)
    assert batches == [2] * 3 + [1] * 6


def test_the_switches_of_a_checkpoint_are_followed(tmp_path):
    folder = edited_checkpoint(
        tmp_path / "checkpoint",
        {
            "model_index.json": {"default_use_system_prompt": False, "use_native_flow_schedule": True},
            "scheduler/scheduler_config.json": {"use_karras_sigmas": False, "flow_shift": 3.0},
            "transformer/config.json": {
                "enable_fps_modulation": False,
                "unified_3d_mrope_reset_spatial_ids": False,
                "unified_3d_mrope_temporal_modality_margin": 50,
                "rope_axes_dim": None,
                "rope_scaling": {"mrope_section": [4, 3, 1]},
            },
        },
    )
    ours = frames(OneRank(deployment(folder), tmp_path), fps=12)
    assert_same_pixels(ours, reference(folder, "a kite", seed=7, fps=12, **CLIP))


def test_image_i_uses_seed_plus_i_and_the_prompts_are_read_once(one_rank, monkeypatch):
    transformer, prompts = one_rank.nodes["dit"].transformer, []
    read = transformer.encode_prompt
    monkeypatch.setattr(transformer, "encode_prompt", lambda *args: prompts.append(1) or read(*args))
    small = {"size": "48x32", "num_inference_steps": 2}
    seed = 2**63 - 1
    [session] = one_rank.run(Request("image", "a kite", {"n": 2, **small}, seed=seed))
    assert [output.metadata["seed"] for output in session.outputs] == [seed, seed + 1]
    assert_same_pixels(session.frames()[1], reference(checkpoint(), "a kite", seed=seed + 1, **small))
    assert len(prompts) == 2
    assert session.progress == sorted(set(session.progress))
    assert 0 < session.progress[0] < 0.3 and 0.95 < session.progress[-2] < session.progress[-1] == 1


def test_requests_that_take_turns_do_not_disturb_each_other(one_rank):
    requests = [video(prompt, len(prompt), **CLIP | {"num_frames": 13}) for prompt in ("a kite", "rain")]
    for together, request in zip(one_rank.run(*requests), requests, strict=True):
        np.testing.assert_array_equal(together.frames(), one_rank.run(request)[0].frames())
        assert together.calls.count(("vae_decoder", "decode")) == 4


def test_a_schedule_whose_first_timesteps_are_equal_runs_to_its_end(one_rank):
    steep = {"use_karras_sigmas": False, "flow_shift": 100, "num_inference_steps": 16, "guidance_scale": 1}
    assert frames(one_rank, size="32x32", num_frames=1, **steep).std() > 20


def test_the_operators_flow_shift_takes_effect_as_a_requests_does(one_rank, tmp_path):
    shifted = OneRank(deployment(checkpoint(), request_defaults={"flow_shift": 5}), tmp_path)
    np.testing.assert_array_equal(frames(shifted), frames(one_rank, flow_shift=5))


@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_latents_that_overflow_are_refused_and_not_drawn_flat(one_rank, monkeypatch):
    transformer = one_rank.nodes["dit"].transformer
    monkeypatch.setattr(transformer.norm, "forward", lambda x: x * float("inf"))
    with pytest.raises(Refused, match="overflowed"):
        frames(one_rank)


def test_a_seed_that_repeats_a_lower_one_says_so(one_rank):
    low, high = one_rank.run(*(video("a kite", seed, **TINY) for seed in (7, 7 + 2**32)))
    np.testing.assert_array_equal(low.frames(), high.frames())
    assert "seed 7 gives the same" in high.outputs[0].metadata["notice"]
    assert "notice" not in low.outputs[0].metadata


def test_each_output_names_the_seed_that_it_repeats(one_rank):
    [run] = one_rank.run(video("a kite", 2**32 - 1, n=2, **TINY))
    last_of_its_own, repeat = (each.metadata.get("notice") for each in run.outputs)
    assert last_of_its_own is None and "seed 0 gives the same" in repeat
