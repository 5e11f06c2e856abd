"""Which checkpoints and deployments are taken, and how the others are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mstar.config import ConfigError, DeploymentConfig, load_config
from mstar.mesh import Layout
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.model import Llama
from mstar.models.registry import load_model
from test.support import llama
from test.support.llama_ranks import Driver, mesh_view


def read(folder, **changes):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **llama.SHAPE, **changes}))
    return Architecture.read(folder)


def deployment(tp_size=1, **fields):
    entry = {"node_names": ["LLM"], "ranks": list(range(tp_size)), "tp_size": tp_size}
    return DeploymentConfig(model="llama", device="cpu", node_groups=[entry], **fields)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM"),
        ({"model_type": "mistral", "sliding_window": 511}, "set max_position_embeddings to 511"),
        ({"model_type": "mistral", "max_position_embeddings": 8192}, "sliding_window 4096"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "each layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"num_key_value_heads": 4}, "6 query heads do not divide by 4"),
        ({"vocab_size": None}, "vocab_size"),
        ({"rope_scaling": "yarn"}, "wrong type"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, name):
    with pytest.raises(ConfigError, match=name):
        read(tmp_path, **changes)


def test_a_config_from_transformers_4_with_an_unused_window_is_taken(tmp_path):
    scaling = {"type": "linear", "factor": 2}
    shape = read(tmp_path, model_type="qwen2", sliding_window=64, rope_theta=1e6, rope_scaling=scaling)
    assert (shape.rope.rope_type, shape.rope.rope_theta, shape.rope.factor) == ("linear", 1e6, 2)


def test_the_generation_config_outranks_the_models_end_token(tmp_path):
    assert read(tmp_path).end_tokens == {llama.END}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    assert read(tmp_path).end_tokens == {3, 4}


def test_missing_files_are_named(tmp_path):
    with pytest.raises(ConfigError, match=r"config\.json"):
        Llama(deployment()).open(tmp_path)
    read(tmp_path)
    with pytest.raises(ConfigError, match=r"tokenizer\.json"):
        Llama(deployment()).open(tmp_path)


def test_a_mesh_with_more_ranks_than_heads_is_refused(tmp_path):
    read(tmp_path)
    with pytest.raises(ConfigError, match="6 query heads"):
        Llama(deployment(7)).open(tmp_path)


def test_a_node_name_in_the_wrong_case_gets_a_hint():
    config = DeploymentConfig(model="llama", node_groups=[{"node_names": ["llm"], "ranks": [0]}])
    with pytest.raises(ConfigError, match=r"no node 'llm' \(did you mean LLM\?\)"):
        load_model(config)


def test_bad_options_are_refused_and_unused_ones_noticed():
    with pytest.raises(ConfigError, match=r"model_kwargs\.kv_cache_tokens"):
        Llama(deployment(model_kwargs={"kv_cache_tokens": 0}))
    with pytest.raises(ConfigError, match=r"model_kwargs\.compile: llama cannot"):
        Llama(deployment(model_kwargs={"compile": True}))
    with pytest.raises(ConfigError, match=r"request_defaults.*did you mean temperature"):
        Llama(deployment(request_defaults={"temprature": 0}))
    assert "cuda_graph" in Llama(deployment(model_kwargs={"cuda_graph": True})).notices()[0]


@pytest.mark.parametrize(("name", "mesh"), [("smollm2_tp2", (2, 1)), ("smollm2_tp2_sp2", (2, 2))])
def test_the_bundled_configs(name, mesh):
    config = load_config(name)
    assert isinstance(load_model(config), Llama) and config.checkpoint == llama.SMOLLM2
    assert [(each.tp_size, each.sp_size) for each in Layout.of(config).replicas("LLM")] == [mesh]


@pytest.mark.parametrize("scale", [1, 2])
def test_a_head_stored_beside_a_tied_embedding_is_shared_only_if_equal(tmp_path, scale):
    llama.save_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale
    save_file(tensors, tmp_path / "model.safetensors")
    transformer = Driver(mesh_view(0, [0], 1, 1), tmp_path).node.transformer
    assert torch.equal(transformer.head.weight, tensors["lm_head.weight"])
    assert (transformer.head is transformer.embedding) == (scale == 1)
