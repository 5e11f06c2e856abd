"""The canary request is accepted, cheap and served, whatever the deployment."""

import pytest

from mstar.models import Refused, Request
from test.support.cosmos3 import checkpoint, deployment
from test.support.cosmos3_ranks import OneRank, open_model

DEFAULTS = {
    "width": 2048,
    "height": 16,
    "n": 10,
    "seconds": 5,
    "num_inference_steps": 200,
    "guidance_scale": 0.5,
    "guidance_interval": [0, 1000],
    "negative_prompt": "forbidden",
    "use_karras_sigmas": False,
    "flow_shift": 100,
    "output_format": "npy",
    "output_compression": 0,
}
GUARDRAIL = {"guardrail_checker": "test.support.cosmos3:Checker"}
ONES = dict.fromkeys(["max_prompt_chars", "max_frames", "max_input_pixels", "max_steps", "max_n"], 1)
DEPLOYMENTS = {
    "plain": {},
    "odd defaults": {"request_defaults": DEFAULTS},
    "tight limits": {"limits": ONES | {"max_pixels": 16 * 16}},
    "few video pixels": {"limits": {"max_video_pixels": 32 * 32}},
    "no vae_encoder": {"node_groups": [{"node_names": ["dit", "vae_decoder"], "ranks": [0]}]},
    "guardrail": {"model_kwargs": GUARDRAIL},
    "guardrail and odd defaults": {"model_kwargs": GUARDRAIL, "request_defaults": DEFAULTS},
}


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_it_is_one_small_pass_through_the_needed_nodes(tmp_path, name):
    rank = OneRank(deployment(checkpoint(), **DEPLOYMENTS[name]), tmp_path)
    model = rank.model
    assert model.cost(model.accept(model.canary())) <= 64 * 64
    [session] = rank.run(model.canary())
    assert [len(frames) for frames in session.frames()] == [1]
    assert {node for node, _ in session.calls} == model.needed_nodes()
    assert session.calls.count(("dit", "denoise")) == 1
    assert (("vae_decoder", "check_frames") in session.calls) == name.startswith("guardrail")


def test_it_fits_the_smallest_max_seq_len_that_serves_a_prompt(model):
    shortest = Request("image", "x", {"use_system_prompt": False, "use_resolution_template": False})
    tokens = len(model.accept(shortest).prompt_ids[0])
    with pytest.raises(Refused, match="max_seq_len"):
        open_model(deployment(checkpoint(), max_seq_len=tokens - 1)).accept(shortest)
    tight = open_model(deployment(checkpoint(), max_seq_len=tokens))
    assert len(tight.accept(tight.canary()).prompt_ids[0]) == tokens
