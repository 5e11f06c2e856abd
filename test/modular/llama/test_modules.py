"""The transformer as an `nn.Module`: the meta device, state dicts, hooks and `torch.compile`."""

import pytest
import torch

from mstar.distributed import CommGroup
from mstar.layers.rotary import Rotation
from mstar.layers.weights import MetaWeights, Weights
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.cache import Decode, Prefill
from mstar.models.llama.model import Llama
from mstar.models.llama.transformer import Transformer
from test.support import llama
from test.support.llama_ranks import mesh_view

CPU, ALONE = torch.device("cpu"), CommGroup([0], 0)
VARIANTS = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "num_key_value_heads": 3},
    "llama": {"attention_bias": True, "mlp_bias": True},
}


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    llama.save_checkpoint(folder, request.param, **VARIANTS[request.param])
    return folder


def load(folder, tp=ALONE, sp=ALONE):
    return Transformer(Weights(folder, "model", CPU, torch.float32), Architecture.read(folder), tp, sp)


def on_meta(folder, tp=ALONE, sp=ALONE):
    return Transformer(MetaWeights(torch.float32), Architecture.read(folder), tp, sp)


def logits(model):
    cache = model.new_cache(4)
    model.prefill(cache, [1, 2, 3])
    return model.logits(model.decode([cache], [4]))


@pytest.mark.parametrize(("tp_size", "sp_size"), [(1, 1), (2, 2), (3, 2), (5, 1)])
def test_the_meta_model_the_plan_and_a_real_load_agree_on_every_rank(folder, tp_size, sp_size):
    ranks = list(range(tp_size * sp_size))
    for rank in ranks:
        view = mesh_view(rank, ranks, tp_size, sp_size)
        groups = view.node_to_tp_group["LLM"], view.node_to_sp_group["LLM"]
        meta, real = on_meta(folder, *groups), load(folder, *groups)
        flow = Llama(view.config.model_copy(update={"checkpoint": str(folder)}))
        flow.measure()
        assert all(tensor.is_meta for tensor in meta.state_dict().values())
        assert (
            sum(parameter.nbytes for parameter in meta.parameters())
            == sum(parameter.untyped_storage().nbytes() for parameter in real.parameters())
            == pytest.approx(flow.weight_bytes("LLM", tp_size, rank), rel=0.04)
        )


def test_a_meta_model_runs_once_it_is_given_a_state_dict(folder):
    meta, real = on_meta(folder), load(folder)
    meta.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(logits(meta), logits(real))


def test_forward_hooks_see_every_module_of_a_block(folder):
    model, called = load(folder), set()
    for name, module in model.blocks[1].named_modules():
        module.register_forward_hook(lambda *args, name=name: called.add(name))
    logits(model)
    assert called == dict(model.blocks[1].named_modules()).keys() >= {"", "qkv", "mlp.down", "mlp_norm"}


@torch.inference_mode()
def test_a_compiled_block_is_one_graph_and_gives_the_same_numbers(folder):
    model = load(folder)
    x, angles = torch.randn(6, 48), torch.randn(6, model.heads.head_dim // 2)

    def prefill_then_decode(block):
        cache = model.new_cache(6)
        first = block(x[:5], Rotation(angles[:5], CPU, x.dtype), Prefill(model.heads, ALONE, cache, 5))
        return first, block(x[5:], Rotation(angles[5:], CPU, x.dtype), Decode(model.heads, ALONE, [cache]))

    torch.compiler.reset()
    compiled = torch.compile(model.blocks[0], backend="eager", fullgraph=True)
    torch.testing.assert_close(prefill_then_decode(compiled), prefill_then_decode(model.blocks[0]))


@torch.inference_mode()
def test_the_compiled_transformer_gives_the_same_logits(folder):
    model, graphs = load(folder), []
    expected = logits(model)
    torch.compiler.reset()
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True)
    torch.testing.assert_close(logits(model), expected)
    assert len(graphs) == 2  # prefill and decode
