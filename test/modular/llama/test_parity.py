"""Greedy float32 output against transformers' generate, on real ranks."""

import functools
import random

import pytest
import torch

from test.support import llama
from test.support.llama_ranks import Driver, mesh_view, run_cases
from test.support.ranks import run_ranks

# Ranks, TP, SP and whether shared memory is on. Most use torch.distributed, as GPUs do.
# `run_cases` asserts on each rank that the collectives took that transport.
MESHES = {
    "1x1": ([0], 1, 1, False),
    "2x1": ([0, 1], 2, 1, False),
    "1x2": ([0, 1], 1, 2, False),
    "2x2": ([3, 1, 2, 0], 2, 2, False),
    "3x1": ([0, 1, 2], 3, 1, False),
    "2x2-shm": ([3, 1, 2, 0], 2, 2, True),
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16, "num_key_value_heads": 3, "max_shard_size": "50KB"}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3, "num_key_value_heads": 1}),
    "biases-linear-rope": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 6,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0},
        },
    ),
}


def reference(model, prompts, counts):
    with torch.inference_mode():
        logits = model(torch.tensor(prompts[:1])).logits[0, -1]
    runs = zip(prompts, counts, strict=True)
    return logits, [llama.generate(model, prompt, count, eos_token_id=None) for prompt, count in runs]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    draws = random.Random(0)
    # With parts of 17, one prompt and one last part have fewer tokens than an SP group has members.
    prompts, counts = [draws.choices(range(263), k=length) for length in (41, 1, 18, 6)], [9, 12, 3, 6]
    cases, expected = {}, {}
    for name, (family, changes) in TINY.items():
        folder = tmp_path_factory.mktemp(name)
        expected[name] = reference(llama.save_checkpoint(folder, family, **changes), prompts, counts)
        cases[name] = folder, prompts, counts, 2
    return cases, expected


@pytest.fixture(scope="module")
def smollm2():
    model, tokenizer = llama.smollm2_reference()
    prompts = [
        tokenizer.encode("The three largest cities in Europe are"),
        tokenizer.encode("def fibonacci(n):"),
    ]
    return (llama.smollm2_folder(), prompts, [6, 4], 1), reference(model, prompts, [6, 4])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def on_mesh(mesh, cases):
        store = tmp_path_factory.mktemp("mesh") / "store"
        return run_ranks(len(MESHES[mesh][0]), run_cases, MESHES[mesh], store, cases, timeout_s=200)

    return on_mesh


@pytest.fixture(scope="module")
def run_tiny(run, tiny):
    return functools.cache(lambda mesh: run(mesh, tiny[0]))


def assert_equal_on_every_rank(results, logits, tokens):
    for result in results:
        assert result["batch"] == tokens
        assert result["alone"] == tokens[: len(result["alone"])]
        torch.testing.assert_close(torch.from_numpy(result["logits"]), logits, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("mesh", MESHES)
def test_tiny_checkpoints_match_transformers_alone_and_in_a_batch(run_tiny, tiny, mesh, name):
    assert_equal_on_every_rank([result[name] for result in run_tiny(mesh)], *tiny[1][name])


def test_smollm2_matches_transformers_alone_and_in_a_batch(run, smollm2):
    """Its 9 heads do not divide. The tiny checkpoints meet the other meshes."""
    case, expected = smollm2
    assert_equal_on_every_rank([result["real"] for result in run("2x2-shm", {"real": case})], *expected)


def test_the_cache_is_sharded_by_head_and_the_vocabulary_by_row(run_tiny):
    results = [result["biases-linear-rope"] for result in run_tiny("2x2")]
    results = [results[rank] for rank in MESHES["2x2"][0]]  # by position
    assert [result["cached_heads"] for result in results] == [2, 2, 1, 1]
    assert [result["vocabulary_rows"] for result in results] == [132, 131, 132, 131]


@torch.inference_mode()
def test_a_decode_step_does_not_copy_the_cache_and_the_layers_never_read_a_value(tiny):
    transformer = Driver(mesh_view(0, [0], 1, 1), tiny[0]["qwen2"][0]).node.transformer
    cache = transformer.new_cache(400)
    transformer.prefill(cache, [5] * 399)
    with torch.profiler.profile(profile_memory=True) as profile:
        transformer.decode([cache], [5])
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < cache.data[0, 0].nbytes
    assert not {"aten::item", "aten::nonzero"} & {event.name for event in profile.events()}


@torch.inference_mode()
def test_the_cache_goes_with_its_request(tiny):
    state, _ = Driver(mesh_view(0, [0], 1, 1), tiny[0]["qwen2"][0]).prefill([1, 2, 3], 4)
    assert state["cache"].length == 3
    state.cleanup.close()
    assert "cache" not in state


@torch.inference_mode()
def test_bfloat16_stays_near_float32(tiny):
    folder, prompts, _, _ = tiny[0]["qwen3"]
    node = Driver(mesh_view(0, [0], 1, 1), folder, torch.bfloat16).node
    node.warm_up()
    cache = node.transformer.new_cache(64)
    node.transformer.prefill(cache, prompts[0][:-1])
    logits = node.transformer.logits(node.transformer.decode([cache], prompts[0][-1:]))
    torch.testing.assert_close(logits[0].float(), tiny[1]["qwen3"][0], atol=0.25, rtol=0)
