"""The sharded layers against the same sums done whole."""

import contextlib
import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from mstar.checkpoint.weight_files import CheckpointError
from mstar.config import DeploymentConfig
from mstar.distributed import CommGroup, GlobalParallelConfig
from mstar.layers.attention import Heads
from mstar.layers.cpu import FEW_TOKENS, MANY_TOKENS, fast_conv3d, product
from mstar.layers.linear import Linear, RowLinear
from mstar.layers.mlp import MLP
from mstar.layers.norm import RMSNorm
from mstar.layers.rotary import Rotation, rotary_frequencies
from mstar.layers.vocabulary import Vocabulary
from mstar.layers.weights import MetaWeights, Weights
from mstar.mesh import split_sizes
from test.support.compiling import CountingBackend
from test.support.ranks import run_ranks

CPU, ALONE = torch.device("cpu"), CommGroup([0], 0)
HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD_DIM, WORDS = 10, 11, 9, 3, 4, 13
SHAPES = {
    "q": (HEADS * HEAD_DIM, HIDDEN),
    "k": (KV_HEADS * HEAD_DIM, HIDDEN),
    "v": (KV_HEADS * HEAD_DIM, HIDDEN),
    "o": (HIDDEN, HEADS * HEAD_DIM),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    "words": (WORDS, HIDDEN),
    "norm": (HIDDEN,),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 2


TENSORS = {
    f"{name}.{kind}": noise(*part, seed=seed)
    for seed, (name, shape) in enumerate(SHAPES.items())
    for kind, part in (("weight", shape), ("bias", shape[:1]))
}


def whole(name, x):
    return F.linear(x, TENSORS[f"{name}.weight"], TENSORS[f"{name}.bias"])


@pytest.fixture
def folder(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path


def weights_in(folder, dtype=torch.float32, **options):
    return Weights(folder, "model", CPU, dtype, **options)


def join_mesh(rank, folder, tp_size, sp_size):
    entry = {
        "node_names": ["n"],
        "ranks": list(range(tp_size * sp_size)),
        "tp_size": tp_size,
        "sp_size": sp_size,
    }
    config = DeploymentConfig.model_validate({"model": "any", "node_groups": [entry]})
    view = GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]
    view.init_dist(f"file://{folder}/store", CPU)
    return view.node_to_tp_group["n"], view.node_to_sp_group["n"]


def check_on_a_mesh(rank, folder, tp_size, sp_size):
    (tp, sp), weights = join_mesh(rank, folder, tp_size, sp_size), weights_in(folder)
    heads = Heads(HEADS, KV_HEADS, HEAD_DIM, tp, sp, CPU)
    projection = heads.load_projection(weights, HIDDEN, "q", "k", "v", bias=True)
    output = heads.load_output(weights, HIDDEN, "o", bias=True)

    for count, causal in [(7, False), (7, True), (1, False)]:  # one token leaves SP ranks with none
        x, tokens = noise(count, HIDDEN), split_sizes(count, sp_size)
        q, k, v = (whole(name, x).view(count, -1, HEAD_DIM).transpose(0, 1) for name in "qkv")
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        expected = whole("o", attended.transpose(0, 1).flatten(1)).split(tokens)[sp.rank]
        own = heads.to_own_heads(*heads.split(projection(x.split(tokens)[sp.rank])), tokens)
        ours = output(heads.to_own_tokens(heads.attend(*own, heads.own, causal=causal), tokens))
        torch.testing.assert_close(ours, expected)

    x = noise(5, HIDDEN)
    gate, up = whole("mlp.gate_proj", x), whole("mlp.up_proj", x)
    for activation, inner in [("silu", F.silu(gate) * up), ("relu2", up.relu() ** 2)]:
        mlp = MLP(weights, "mlp", HIDDEN, INTERMEDIATE, tp, activation=activation, bias=True)
        torch.testing.assert_close(mlp(x), whole("mlp.down_proj", inner))

    vocabulary = Vocabulary(weights, "words", WORDS, HIDDEN, tp)
    assert torch.equal(vocabulary(torch.arange(WORDS)), TENSORS["words.weight"])
    torch.testing.assert_close(vocabulary.logits(x), x @ TENSORS["words.weight"].T)


@pytest.mark.parametrize(("tp_size", "sp_size"), [(1, 1), (4, 1), (1, 4), (2, 2)])
def test_shares_that_do_not_divide_give_the_whole_result(folder, tp_size, sp_size):
    run_ranks(tp_size * sp_size, check_on_a_mesh, folder, tp_size, sp_size)


class OwnBlock(torch.nn.Module):
    """As the author of a model would write it."""

    def __init__(self, weights, tp, sp):
        super().__init__()
        self.heads = Heads(HEADS, KV_HEADS, HEAD_DIM, tp, sp, CPU)
        self.projection = self.heads.load_projection(weights, HIDDEN, "q", "k", "v", bias=True)
        self.output = self.heads.load_output(weights, HIDDEN, "o", bias=True)
        self.words = Vocabulary(weights, "words", WORDS, HIDDEN, tp)
        self.norm = RMSNorm(weights, "norm", HIDDEN, 1e-6)
        self.mlp = MLP(weights, "mlp", HIDDEN, INTERMEDIATE, tp, bias=True)

    def forward(self, ids, angles, tokens):
        x, rotation = self.words(ids), Rotation(angles, CPU, torch.float32)
        q, k, v = self.heads.split(self.projection(x))
        own = self.heads.to_own_heads(rotation(q), rotation(k), v, tokens)
        x = self.output(self.heads.to_own_tokens(self.heads.attend(*own, self.heads.own), tokens))
        return self.words.logits(self.mlp(self.norm(x)))


def check_compiled(rank, folder):
    tp, sp = join_mesh(rank, folder, 2, 2)
    block, alone = OwnBlock(weights_in(folder), tp, sp), OwnBlock(weights_in(folder), ALONE, ALONE)
    compiled = torch.compile(block, backend=(backend := CountingBackend()), fullgraph=True, dynamic=True)
    for count in 15, 16, 5, 41:
        inputs, tokens = (torch.arange(count) % WORDS, noise(count, HEAD_DIM // 2)), split_sizes(count, 2)
        ours = compiled(*(x.split(tokens)[sp.rank].clone() for x in inputs), tokens)
        torch.testing.assert_close(ours, alone(*inputs, [count]).split(tokens)[sp.rank])
    assert len(backend.graphs) == 1


def test_a_module_of_these_layers_compiles_to_one_graph_for_all_lengths(folder):
    run_ranks(4, check_compiled, folder, timeout_s=200)


def test_fused_columns_hold_only_their_slices_in_the_dtype_asked_for(folder):
    reads = []
    weights = weights_in(folder, torch.bfloat16, on_read=lambda: reads.append(1))
    fused = Linear.columns(weights, HIDDEN, {"k": (12, range(4, 8)), "v": (12, range(11, 12))}, bias=False)
    assert torch.equal(
        fused.weight, torch.cat([TENSORS["k.weight"][4:8], TENSORS["v.weight"][11:]]).bfloat16()
    )
    assert fused.weight.untyped_storage().nbytes() == 5 * HIDDEN * 2
    assert len(reads) == 2


def test_an_index_leads_to_each_file(tmp_path):
    for name in "ab":
        save_file({name: noise(3, seed=ord(name))}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in "abc"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(weights_in(tmp_path).whole("b", 3), noise(3, seed=ord("b")))
    with pytest.raises(CheckpointError, match=r"cannot read c from .*c\.safetensors"):
        weights_in(tmp_path).whole("c", 3)


def test_weights_that_are_not_as_the_config_says_are_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        weights_in(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({"plain": noise(2, 3), "small": noise(2).to(torch.float8_e4m3fn)}, file)
    for key, shape, message in [
        ("absent", [2], "no tensor absent"),
        ("plain", [3, 2], r"\[2, 3\]"),
        ("small", [2], "FP8"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            weights_in(tmp_path).whole(key, *shape)
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(CheckpointError, match="cannot read"):
        weights_in(tmp_path)


@pytest.fixture(params=[1, 2], ids=["tuned_for_one_thread", "plain"])
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


def test_rms_norm_scales_each_row(tmp_path, threads):
    save_file({"norm.weight": noise(6)}, tmp_path / "model.safetensors")
    x = noise(3, 2, 6, seed=1)
    expected = x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * noise(6)
    torch.testing.assert_close(RMSNorm(weights_in(tmp_path), "norm", 6, 0.1)(x), expected)


def test_a_rotation_multiplies_by_a_complex_phase(threads):
    torch.testing.assert_close(rotary_frequencies(4, 100.0), torch.tensor([1.0, 0.1]))
    x, angles = noise(5, 2, 8), 4 * noise(5, 4, seed=1)
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(5, 4), angles).unsqueeze(1)
    torch.testing.assert_close(
        Rotation(angles, CPU, torch.float32)(x), torch.cat([turned.real, turned.imag], -1)
    )


@pytest.mark.parametrize("tokens", [0, 1, 4, max(FEW_TOKENS), max(FEW_TOKENS) + 1, MANY_TOKENS])
def test_a_product_is_the_same_whichever_blas_makes_it(tokens, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x, weight, bias = (
        noise(tokens, 2 * HIDDEN)[:, ::2],
        noise(HIDDEN, WORDS, seed=1).t(),
        noise(WORDS, seed=2),
    )
    torch.testing.assert_close(product(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("used_in", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("made_in", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("make", [Linear, lambda weight, bias: RowLinear(weight, bias, ALONE)])
def test_a_linear_shares_the_memory_and_strides_of_its_tensors(make, made_in, used_in, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with made_in():
        weight, bias = noise(HIDDEN, 2 * WORDS).t()[1::2], noise(WORDS)
    with used_in():
        layer = make(weight, bias)
        assert (layer.weight.data_ptr(), layer.weight.stride()) == (weight.data_ptr(), weight.stride())
        assert list(layer.state_dict()) == ["weight", "bias"]
        assert list(make(weight, None).state_dict()) == ["weight"]
        for x in (noise(1, HIDDEN), noise(40, HIDDEN)):
            torch.testing.assert_close(layer(x), F.linear(x, weight, bias))
            assert not layer(x).requires_grad


def test_a_plain_tensor_can_be_assigned_to_a_parameter():
    norm, linear, x = RMSNorm(MetaWeights(torch.float32), "norm", 6, 0.1), Linear(torch.eye(6)), noise(3, 6)
    norm.weight = linear.bias = values = noise(6, seed=1)
    assert [each.data_ptr() for each in norm.parameters()] == [values.data_ptr()]
    torch.testing.assert_close(linear(norm(x)), F.rms_norm(x, [6], values, 0.1) + values)
    linear.bias = None
    assert list(linear.state_dict()) == ["weight"]


def test_a_subclass_may_override_call(folder):
    class Doubled(RowLinear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    mlp, x = MLP(weights_in(folder), "mlp", HIDDEN, INTERMEDIATE, ALONE), noise(3, HIDDEN)
    expected = 2 * mlp(x)
    mlp.down = Doubled(mlp.down.weight, None, ALONE)
    torch.testing.assert_close(mlp(x), expected)


def test_torchs_module_functions_apply(folder):
    mlp, x = MLP(weights_in(folder), "mlp", HIDDEN, INTERMEDIATE, ALONE, bias=True), noise(3, HIDDEN)
    assert list(mlp.state_dict()) == ["up.weight", "up.bias", "down.weight", "down.bias"]
    torch.testing.assert_close(copy.deepcopy(mlp).double()(x.double()).float(), mlp(x))
    zeros = {name: torch.zeros_like(value) for name, value in mlp.named_parameters()}
    assert not torch.func.functional_call(mlp, zeros, x).any()
    assert mlp.to("meta").up.weight.is_meta


@pytest.mark.parametrize("options", [{}, {"dim": -1}, {"p": 1}, {"eps": 2.0}])
def test_the_fast_norm_is_torchs(options):
    x = noise(1, 5, 2, 3, 4)
    x[..., 0] = 0
    with fast_conv3d(x):
        ours = F.normalize(x, **options)
    torch.testing.assert_close(ours, F.normalize(x, **options))
