"""Llama and Qwen3 on 2x2 against transformers, with every rank on one device."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from mstar.config import DeploymentConfig
from mstar.models.llama.cache import Decode
from mstar.models.llama.node import LLM
from test.support import llama
from test.support.contexts import context_of
from test.support.device_ranks import run_on_mesh
from test.support.ranks import preload
from test.support.server import Server

preload(__name__)

FAMILIES = ["llama", "qwen3"]
# Prefilled in two chunks, of which the second needs a mask, and then decoded as one batch.
PROMPT_LENGTHS, FIRST_CHUNK, DECODED = [45, 22], 17, 16
# Greedy tokens turn on the last bit, so bfloat16 is judged by its logits: their distance from float32's
# may be this many times that of transformers in bfloat16.
TOLERANCE = 2


def test_qwen3_equals_transformers(flags, tmp_path):
    model = llama.save_checkpoint(tmp_path / "model", "qwen3", head_dim=16)
    tokenizer = llama.save_tokenizer(tmp_path / "model")
    tokens = llama.generate(model, tokenizer.encode("a prompt"), 20, eos_token_id=None)
    config = {
        "model": "llama",
        "checkpoint": str(tmp_path / "model"),
        "dtype": "float32",
        "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1, 2, 3], "tp_size": 2, "sp_size": 2}],
    }
    with Server(config, tmp_path, *flags) as server:
        body = {"prompt": "a prompt", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        greedy = server.http.post("/v1/completions", json=body).json()
        assert greedy["choices"][0]["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        sampled = server.http.post("/v1/completions", json=body | {"temperature": 1, "top_p": 0.8}).json()
        assert sampled["usage"]["completion_tokens"] == 20


class LateDecode(Decode):
    """A planted bug: each decoded token is rotated one position too far."""

    def __init__(self, *args):
        super().__init__(*args)
        self.positions = [position + 1 for position in self.positions]


def logits_of(transformer, texts):
    """[texts, 1 + DECODED, vocabulary]. The tokens are given, so that one flipped choice changes no other."""
    caches, last = [transformer.new_cache(len(text)) for text in texts], []
    for cache, text in zip(caches, texts, strict=True):
        transformer.prefill(cache, text[:FIRST_CHUNK])
        last.append(transformer.prefill(cache, text[FIRST_CHUNK:-DECODED]))
    states = [torch.cat(last)]
    states += [transformer.decode(caches, [text[at] for text in texts]) for at in range(-DECODED, 0)]
    return torch.stack([transformer.logits(each) for each in states], 1).float().cpu().numpy()


@torch.inference_mode()
def run_in_bfloat16(view, note, folder, texts):
    tp, sp, results = view.node_to_tp_group["LLM"], view.node_to_sp_group["LLM"], {}
    for family in FAMILIES:
        note(family)
        node = LLM(context_of(view.config, folder / family, view.device, torch.bfloat16, tp, sp))
        assert (node.transformer.device, node.transformer.dtype) == (view.device, torch.bfloat16)
        node.warm_up()
        right = logits_of(node.transformer, texts)
        with mock.patch("mstar.models.llama.transformer.Decode", LateDecode):
            results[family] = right, logits_of(node.transformer, texts)
    return results


@torch.inference_mode()
def reference_logits(folder, dtype, texts):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return np.stack([model(torch.tensor([text])).logits[0, -DECODED - 1 :].float().numpy() for text in texts])


@pytest.fixture(scope="module")
def errors(device, tmp_path_factory):
    """For each family, the RMS distance from float32: transformers', our worst rank's, and with the bug."""
    folder, rng = tmp_path_factory.mktemp("bfloat16"), random.Random(0)
    texts = [rng.choices(range(llama.SHAPE["vocab_size"]), k=each + DECODED) for each in PROMPT_LENGTHS]
    for family in FAMILIES:  # stored in bfloat16, so that float32 has the same weights
        llama.save_checkpoint(folder / family, family, head_dim=16).bfloat16().save_pretrained(
            folder / family
        )
    entry = {"node_names": ["LLM"], "ranks": [0, 1, 2, 3], "tp_size": 2, "sp_size": 2}
    config = DeploymentConfig(model="llama", shared_memory=False, dist_timeout_s=60, node_groups=[entry])
    by_rank = run_on_mesh(config, device, folder, run_in_bfloat16, folder, texts)

    def errors_of(family):
        exact = reference_logits(folder / family, torch.float32, texts)
        theirs = [reference_logits(folder / family, torch.bfloat16, texts)]
        return [
            float(np.max([np.sqrt(np.mean((logits - exact) ** 2)) for logits in each]))
            for each in (theirs, *zip(*(results[family] for results in by_rank), strict=True))
        ]

    return {family: errors_of(family) for family in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_strays_from_float32_about_as_far_as_transformers_does(errors, family, record_property):
    theirs, ours, with_bug = errors[family]
    record_property("RMS error of the logits", ours)
    record_property("transformers' own", theirs)
    record_property("with a planted bug", with_bug)
    assert ours < TOLERANCE * theirs
    assert with_bug > TOLERANCE * theirs, "the criterion lets a planted bug through"
