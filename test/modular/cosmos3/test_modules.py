"""The transformer as an `nn.Module`: the meta device, state dicts and `torch.compile`."""

import pytest
import torch

from mstar.checkpoint.weight_files import DIFFUSERS_STEM
from mstar.config import DeploymentConfig
from mstar.distributed import CommGroup
from mstar.layers.weights import MetaWeights, Weights
from mstar.models.cosmos3.architecture import Cosmos3Architecture
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.cosmos3.segments import Actions
from mstar.models.cosmos3.transformer import Transformer
from mstar.models.diffusion.sequence import SequenceShard, Video
from mstar.models.diffusion.vae.config import VaeConfig
from mstar.models.registry import load_model
from test.support.cosmos3 import checkpoint, deployment

ALONE = CommGroup([0], 0)


def read_transformer(folder):
    return Cosmos3Architecture.read(folder).transformer


def load(folder, dtype=torch.float32, tp=ALONE, sp=ALONE):
    weights = Weights(folder / "transformer", DIFFUSERS_STEM, torch.device("cpu"), dtype)
    return Transformer(weights, read_transformer(folder), tp, sp)


def velocity(model, tokens=7):
    torch.manual_seed(0)
    prompt = model.encode_prompt([1, 2, 3], torch.randn(tokens, model.config.head_dim // 2))
    robot = {"domain_id": 1, "action_chunk_size": 2, "raw_action_dim": 8}
    request = Cosmos3Request(width=16, height=16, num_frames=4 * (tokens - 3) + 1, **robot)
    segments = [Video(request, VaeConfig(z_dim=48), 2, None), Actions(model.config, request)]
    x = torch.randn(tokens, model.config.hidden_size)
    return model(x, [prompt], SequenceShard(segments, 1, 0, model.device))[0]


@pytest.mark.parametrize(("name", "dtype"), [("plain", "float32"), ("other", "bfloat16")])
@pytest.mark.parametrize(("tp_size", "sp_size"), [(1, 1), (3, 2), (8, 1)])
def test_the_meta_model_the_plan_and_a_real_load_agree_on_every_rank(name, dtype, tp_size, sp_size):
    folder = checkpoint(name)
    flow = load_model(DeploymentConfig.model_validate(deployment(folder, tp_size, sp_size, dtype=dtype)))
    flow.measure()
    for rank in range(tp_size * sp_size):
        groups = CommGroup(range(tp_size), rank % tp_size), CommGroup(range(sp_size), rank // tp_size)
        meta = Transformer(MetaWeights(getattr(torch, dtype)), read_transformer(folder), *groups)
        real = load(folder, getattr(torch, dtype), *groups)
        assert all(tensor.is_meta for tensor in meta.state_dict().values())
        assert (
            sum(parameter.nbytes for parameter in meta.parameters())
            == sum(parameter.untyped_storage().nbytes() for parameter in real.parameters())
            == pytest.approx(flow.weight_bytes("dit", tp_size, rank), rel=0.02)
        )


def test_a_meta_model_runs_once_it_is_given_a_state_dict():
    real = load(checkpoint())
    meta = Transformer(MetaWeights(torch.float32), real.config, ALONE, ALONE)
    meta.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(velocity(meta), velocity(real))


@pytest.mark.parametrize("name", ["plain", "other"])
@torch.inference_mode()
def test_compiled_layers_are_one_graph_each_and_give_the_same_numbers(name):
    model = load(checkpoint(name))
    expected = velocity(model)
    torch.compiler.reset()
    for layer in (model.text_layers[0], model.layers[0]):
        layer.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(velocity(model), expected)


@torch.inference_mode()
def test_the_compiled_transformer_gives_the_same_velocity():
    model = load(checkpoint())
    expected = velocity(model)
    torch.compiler.reset()
    torch.testing.assert_close(velocity(torch.compile(model, backend="eager", fullgraph=True)), expected)
