"""Any mesh gives diffusers' pixels. `generate_on_ranks` asserts which transport ran."""

import functools

import numpy as np
import pytest

from mstar.models import Request
from test.support.cosmos3 import (
    ODD_CLIP,
    assert_same_pixels,
    checkpoint,
    deployment,
    encoded,
    photo,
    reference,
    sea_cache,
)
from test.support.cosmos3_ranks import generate_on_ranks, video

PROMPT = "A robot arm pours water into a glass, slowly."
ONE_TOKEN = {"size": "32x32", "num_inference_steps": 3}
# 12 tokens, of which the given frame's 4 end inside an SP rank's share or span several.
FROM_IMAGE = {"size": "64x48", "num_frames": 9, "num_inference_steps": 3, "negative_prompt": "blur"}
REQUESTS = [
    video(PROMPT, 1, **ODD_CLIP),
    Request("image", "fog", ONE_TOKEN, seed=2),
    video(PROMPT, 3, (encoded(photo()),), **FROM_IMAGE),
]
UNGUIDED = FROM_IMAGE | {"guidance_scale": 1}
LONG = {"size": "64x48", "num_frames": 5, "num_inference_steps": 20}


@functools.cache
def expected(name):
    return [
        reference(checkpoint(name), PROMPT, seed=1, **ODD_CLIP),
        reference(checkpoint(name), "fog", seed=2, **ONE_TOKEN),
        reference(checkpoint(name), PROMPT, seed=3, image=photo(), **FROM_IMAGE),
    ]


def assert_matches(fields, name):
    for ours, theirs in zip(generate_on_ranks(fields, REQUESTS), expected(name), strict=True):
        assert_same_pixels(ours, theirs)


@pytest.mark.parametrize(
    ("name", "tp", "sp"),
    [
        ("eight_kv", 3, 1),
        ("eight_kv", 1, 3),
        ("eight_kv", 3, 2),
        ("plain", 8, 1),  # more ranks than KV heads
        ("other", 3, 2),
    ],
)
def test_a_mesh_matches_diffusers(name, tp, sp):
    assert_matches(deployment(checkpoint(name), tp, sp), name)


def test_uneven_shards_match_diffusers_through_shared_memory():
    assert_matches(deployment(checkpoint("eight_kv"), 3, 2, shared_memory=True), "eight_kv")


@pytest.mark.parametrize("shared_memory", [False, True])
def test_all_nodes_in_one_entry_whose_ranks_do_not_ascend(shared_memory):
    entry = {
        "node_names": ["dit", "vae_encoder", "vae_decoder"],
        "ranks": [0, 3, 2, 1],
        "tp_size": 2,
        "sp_size": 2,
    }
    assert_matches(deployment(checkpoint(), node_groups=[entry], shared_memory=shared_memory), "plain")


@pytest.mark.parametrize(("tp", "sp", "shared_memory"), [(1, 3, False), (2, 2, True)])
def test_halves_with_a_decoder_on_every_rank_match_diffusers(tp, sp, shared_memory):
    fields = deployment(folder := checkpoint(), tp, sp, cfg=2, shared_memory=shared_memory)
    ranks = fields["node_groups"][0]["ranks"]
    fields["node_groups"][1:] = [
        {"node_names": ["vae_encoder"], "ranks": [0]},
        {"node_names": ["vae_decoder"], "ranks": ranks, "sp_size": len(ranks)},
    ]
    more = [video(PROMPT, 4, **UNGUIDED), video(PROMPT, 5, step_cache=True, **LONG)]
    references = [reference(folder, PROMPT, seed=4, **UNGUIDED)]
    with sea_cache(folder):
        references.append(reference(folder, PROMPT, seed=5, **LONG))
    for ours, theirs in zip(
        generate_on_ranks(fields, REQUESTS + more), expected("plain") + references, strict=True
    ):
        assert_same_pixels(ours, theirs)


def test_bfloat16_on_a_mesh_is_as_close_to_float32_as_diffusers_own():
    seeds, folder = range(3), checkpoint()
    clip = ODD_CLIP | {"size": "80x48", "num_frames": 5}  # most CPUs are slow at bfloat16
    requests = [video(PROMPT, seed, **clip) for seed in seeds]
    ours = np.stack(generate_on_ranks(deployment(folder, 2, 2, dtype="bfloat16"), requests))
    exact, theirs = (
        np.stack([reference(folder, PROMPT, seed=seed, dtype=dtype, **clip) for seed in seeds]).astype(float)
        for dtype in ("float32", "bfloat16")
    )
    our_error, their_error = (np.sqrt(np.mean((frames - exact) ** 2)) for frames in (ours, theirs))
    assert 0.2 * their_error < our_error < 1.1 * their_error  # far less would mean that it ran in float32
