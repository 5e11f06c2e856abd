"""Stock pipelines as steps, against the same pipelines called directly."""

import functools
import logging
import random

import numpy as np
import pytest
import torch

from mstar.config import ConfigError
from mstar.models import Refused, Request, RequestState
from mstar.models.pipeline.weights import store_in_fp8
from test.support import pipelines
from test.support.cosmos3 import assert_same_pixels, encoded, photo
from test.support.cosmos3_ranks import OneRank, generate_on_ranks, video

PROMPT = "a red kite"
# 15 tokens of the image, which no mesh here divides.
IMAGE = {"size": "80x48", "num_inference_steps": 4}
GUIDED = {"negative_prompt": "fog", "true_cfg_scale": 3, "max_sequence_length": 61}
# The fields, and the calls of the denoiser that they take.
CASES = {
    "flux": (IMAGE | GUIDED, 8),
    "qwen_image": (IMAGE | GUIDED, 8),
    "stable_diffusion": (IMAGE, 4),
    "stable_diffusion_from_image": ({"num_inference_steps": 8, "strength": 0.5}, 4),
    "wan_experts": (IMAGE | {"num_frames": 9, "guidance_scale_2": 2}, 8),
    "wan_image": (IMAGE | {"num_frames": 5}, 8),
    "ddpm": ({"num_inference_steps": 5}, 5),
}
PICTURES = {"stable_diffusion_from_image": photo(64, 48), "wan_image": photo()}


def request_of(name, seed=3, **fields):
    files = (encoded(PICTURES[name]),) if name in PICTURES else ()
    if name.startswith("wan"):
        return video(PROMPT, seed, files, **CASES[name][0])
    return Request("image", PROMPT * (name != "ddpm"), CASES[name][0] | fields, files, seed)


@functools.cache
def reference_of(name, seed=3):
    picture = {"image": PICTURES[name]} if name in PICTURES else {}
    return pipelines.reference(
        pipelines.stock(pipelines.checkpoint(name)), PROMPT, seed=seed, **CASES[name][0], **picture
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    return functools.cache(lambda name: OneRank(pipelines.deployment(pipelines.checkpoint(name)), folder))


def computed(session):
    """The last call of `advance` only decodes."""
    return session.calls.count(("pipeline", "advance")) - len(session.outputs)


def warm_up(rank):
    with torch.inference_mode():
        rank.nodes["pipeline"].warm_up()


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_same_bits_and_resumes_at_its_last_call(alone, name, caplog):
    with caplog.at_level(logging.WARNING, "mstar"):
        warm_up(alone(name))
        (whole,) = alone(name).run(request_of(name))
        assert np.array_equal(*whole.frames(), reference_of(name)) and reference_of(name).std() > 20
        calls = CASES[name][1]
        assert computed(whole) == calls
        assert whole.progress == sorted(set(whole.progress)) and 0.3 < whole.progress[calls // 2] < 0.7
        for done in 1, calls - 1, calls:
            (resumed,) = alone(name).run(request_of(name), snapshot=whole.snapshots[done - 1])
            assert computed(resumed) == calls - done
            assert np.array_equal(*resumed.frames(), reference_of(name))
    assert not [each for each in caplog.records if each.name.startswith("mstar")]


def test_requests_that_take_turns_share_no_scheduler_and_no_random_state(alone, monkeypatch):
    rank = alone("stable_diffusion")
    sessions = rank.run(request_of("stable_diffusion", 3, n=2), request_of("stable_diffusion", 4))
    for frames, seed in zip([*sessions[0].frames(), *sessions[1].frames()], (3, 4, 4), strict=True):
        assert np.array_equal(frames, reference_of("stable_diffusion", seed))
    monkeypatch.setattr(
        rank.nodes["pipeline"].interface, "takes_generator", False
    )  # it then uses torch's own
    first, _ = rank.run(request_of("stable_diffusion", 3), request_of("stable_diffusion", 4))
    assert np.array_equal(*first.frames(), reference_of("stable_diffusion", 3))


def test_a_record_of_other_noise_is_dropped(alone, caplog):
    (other,) = alone("flux").run(request_of("flux", seed=4))
    (session,) = alone("flux").run(request_of("flux"), snapshot=other.snapshots[4])
    assert np.array_equal(*session.frames(), reference_of("flux"))
    assert "call 1 of the denoiser is not what it was" in caplog.text
    assert [len(each["record"]) for each in session.snapshots[:2]] == [1, 2]


def test_a_cancelled_request_unwinds_its_pipeline(alone):
    node, state = alone("ddpm").nodes["pipeline"], RequestState()
    with torch.inference_mode():
        node.start(state, {"num_inference_steps": 9}, {}, 0, [])
        node.advance(state)
        state.cleanup.close()
    assert state["run"]._greenlet.dead and state["run"].result is None


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("flux", {"tp": 2, "sp": 2}),
        ("qwen_image", {"sp": 3}),
        ("qwen_image", {"tp": 2}),
        ("wan_experts", {"sp": 2}),
    ],
)
def test_diffusers_plans_run_on_our_groups(name, mesh):
    fields = pipelines.deployment(pipelines.checkpoint(name), shared_memory=False, **mesh)
    assert_same_pixels(*generate_on_ranks(fields, [request_of(name)]), reference_of(name))


def keeps_state(unet):
    calls = []
    unet.conv_out.register_forward_hook(lambda _, __, out: calls.append(1) or out * len(calls))


def draws_from_elsewhere(unet):
    unet.register_forward_pre_hook(lambda _, args: (args[0] + random.random() * 9, *args[1:]))


def answers_with_an_object(unet):
    forward = unet.forward.__wrapped__
    unet.forward = lambda *args: type("Answer", (), {"sample": forward(*args).sample})()


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (keeps_state, "keeps state"),
        (draws_from_elsewhere, "the same seed does not"),
        (answers_with_an_object, "answers with a"),
    ],
)
def test_one_that_cannot_be_resumed_says_so_and_keeps_no_record(tmp_path, spoil, why, caplog):
    from mstar.models.pipeline.run import pause_after_calls

    random.seed(0)
    rank = OneRank(pipelines.deployment(pipelines.checkpoint("ddpm")), tmp_path)
    spoil(unet := rank.nodes["pipeline"].pipe.unet)
    if spoil is answers_with_an_object:
        pause_after_calls(unet)
    warm_up(rank)
    assert "DDPMPipeline cannot be resumed" in caplog.text and why in caplog.text
    (session,) = rank.run(request_of("ddpm"))
    assert not any(each["record"] for each in session.snapshots) and len(session.progress) > 5


def test_one_that_cannot_run_stops_the_start(tmp_path):
    folder = pipelines.edited(
        "ddpm", tmp_path, {"scheduler/scheduler_config.json": {"prediction_type": "luck"}}
    )
    with pytest.raises(ConfigError, match=r"DDPMPipeline cannot be served.*luck"):
        warm_up(OneRank(pipelines.deployment(folder), tmp_path))


def test_the_pipelines_own_checks_and_safety_checker_refuse_a_request(alone, tmp_path):
    with pytest.raises(Refused, match=r"StableDiffusionPipeline refuses.*divisible by 8") as refused:
        alone("stable_diffusion").run(request_of("stable_diffusion", size="63x64"))
    assert refused.value.status == 400
    with pytest.raises(Refused, match="safety checker") as refused:
        alone("stable_diffusion_checked").run(request_of("stable_diffusion"))
    assert refused.value.code == "content_policy_violation"


def test_pixels_that_are_not_a_number_are_no_black_picture(alone):
    decoder = alone("stable_diffusion").nodes["pipeline"].pipe.vae.decoder
    with (
        decoder.register_forward_hook(lambda _, __, out: out * torch.nan),
        pytest.raises(Refused, match="not a number"),
    ):
        alone("stable_diffusion").run(request_of("stable_diffusion"))


def test_requests_that_take_turns_share_no_guider(alone):
    sizes, pipe = ["64x64", "32x32"], pipelines.stock(pipelines.checkpoint("hunyuan_image"))
    requests = [Request("image", PROMPT, {"size": each, "num_inference_steps": 4}, seed=3) for each in sizes]
    for size, session in zip(sizes, alone("hunyuan_image").run(*requests), strict=True):
        expected = pipelines.reference(pipe, PROMPT, seed=3, size=size, num_inference_steps=4)
        assert np.array_equal(*session.frames(), expected)


def test_a_number_of_frames_under_another_name(alone):
    fields = {"size": "32x32", "num_inference_steps": 2, "clean_caption": False}
    (session,) = alone("latte").run(video(PROMPT, 3, num_frames=9, **fields))
    pipe = pipelines.stock(pipelines.checkpoint("latte"))
    assert np.array_equal(
        *session.frames(), pipelines.reference(pipe, PROMPT, seed=3, video_length=9, **fields)
    )


@pytest.mark.parametrize(
    ("name", "asked", "made"),
    [("stable_diffusion_from_image", "32x16", "32x16"), ("qwen_image", "72x72", "64x64")],
)
def test_a_size_resizes_the_picture_and_one_that_is_not_kept_is_told(alone, name, asked, made):
    ((output,),) = (each.outputs for each in alone(name).run(request_of(name, size=asked)))
    assert output.metadata["size"] == made
    assert (f"size {made}, and not {asked}" in output.metadata.get("notice", "")) == (asked != made)


def test_in_16_bits_wans_vae_stays_wide_and_ddpm_names_the_cure(tmp_path):
    def loaded(name):
        return OneRank(pipelines.deployment(pipelines.checkpoint(name), dtype="bfloat16"), tmp_path)

    pipe = (rank := loaded("wan_image")).nodes["pipeline"].pipe
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert rank.run(request_of("wan_image"))[0].frames()[0].shape == reference_of("wan_image").shape
    with pytest.raises(ConfigError, match="dtype: float32 may"):
        warm_up(loaded("ddpm"))


def test_a_row_of_zeros_survives_fp8_in_float16():
    model = torch.nn.Sequential(torch.nn.ModuleList([layer := torch.nn.Linear(4, 2, dtype=torch.float16)]))
    layer.weight.data[0] = 0
    before = layer.weight.data.clone()
    store_in_fp8(model)
    torch.testing.assert_close(layer.weight, before, rtol=0.07, atol=1e-3)
