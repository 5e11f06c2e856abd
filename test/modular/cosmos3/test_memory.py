"""What a rank holds, and the published sizes on the meta device."""

import functools
import json
import math
import re
import struct
import sys
from pathlib import Path

import pytest
import torch
from diffusers import Cosmos3OmniTransformer

from mstar.config import DeploymentConfig, bundled_configs, load_config
from mstar.distributed import CommGroup
from mstar.layers.weights import MetaWeights
from mstar.mesh import Layout
from mstar.models import RequestState
from mstar.models.cosmos3.architecture import TransformerConfig
from mstar.models.cosmos3.dit import Dit
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.cosmos3.transformer import Transformer
from mstar.models.diffusion.sequence import SequenceShard, Video
from mstar.models.diffusion.vae.config import WAN_22_VAE
from mstar.models.registry import load_model
from test.support.contexts import context_of
from test.support.cosmos3 import deployment, edited_checkpoint
from test.support.ranks import run_ranks

OMNI = {"sound_gen": True, "sound_dim": 64, "action_gen": True, "action_dim": 64}
SIZES = {
    "cosmos3": OMNI,
    "cosmos3_droid": OMNI,
    "cosmos3_super": OMNI
    | {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
    },
    "gigabyte": {
        "sound_gen": False,
        "action_gen": False,
        "num_hidden_layers": 14,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "head_dim": 64,
        "num_key_value_heads": 4,
        "vocab_size": 32000,
    },
}
PUBLISHED = [
    name for name in bundled_configs() if name.startswith(("cosmos3_nano", "cosmos3_super", "cosmos3_droid"))
]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@functools.cache
def shapes_in_diffusers(size):
    with torch.device("meta"):
        model = Cosmos3OmniTransformer(**SIZES[size])
    return {key: tuple(value.shape) for key, value in model.state_dict().items()}


class CheckedWeights(MetaWeights):
    """Checks each read against diffusers' shapes, and counts its bytes."""

    def __init__(self, shapes):
        super().__init__(torch.bfloat16)
        self.shapes, self.bytes = shapes, 0

    def read_into(self, out, key, shape, *parts):
        assert self.shapes[key] == tuple(shape)
        assert out.shape == (*map(len, parts), *shape[len(parts) :])
        self.bytes += out.nbytes
        return out


class MetaGroup:
    """The shapes of collectives, and their number."""

    def __init__(self, world_size, rank):
        self.world_size, self.rank, self.calls = world_size, rank, 0

    def all_reduce(self, x):
        self.calls += 1
        return x

    def all_to_all(self, x, scatter_dim, gather_dim, scatter_sizes, gather_sizes):
        assert x.size(scatter_dim) == sum(scatter_sizes)
        assert (
            x.size(gather_dim) if gather_dim != scatter_dim else scatter_sizes[self.rank]
        ) == gather_sizes[self.rank]
        self.calls += 1
        shape = list(x.shape)
        shape[scatter_dim], shape[gather_dim] = scatter_sizes[self.rank], sum(gather_sizes)
        return x.new_empty(shape)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shipped_config_fits_the_published_shapes(name):
    """On the meta device, where reading any value back to the host would raise."""
    deployed = load_config(name)
    mesh = Layout.of(deployed).replicas("dit")[-1]
    config = TransformerConfig(**SIZES[deployed.model])
    tp, sp = MetaGroup(mesh.tp_size, mesh.tp_size - 1), MetaGroup(mesh.sp_size, mesh.sp_size - 1)
    weights = CheckedWeights(shapes_in_diffusers(deployed.model))
    model = Transformer(weights, config, tp, sp)
    (planned := load_model(deployed)).measure()
    assert weights.bytes == pytest.approx(planned.weight_bytes("dit", tp.world_size, tp.rank), rel=0.001)
    [stated] = re.findall(r"(\d+) GB", bundled_configs()[name].read_text())[:1]
    assert weights.bytes / 1e9 == pytest.approx(int(stated), abs=0.5)

    del model.text_layers[1:-1], model.layers[2:]  # the rest are the same again
    video = Video(Cosmos3Request(width=1280, height=720, num_frames=189), WAN_22_VAE, 2, None)
    sequence = SequenceShard([video], sp.world_size, sp.rank, torch.device("meta"))
    own = sequence.sizes[sp.rank]
    prompt = model.encode_prompt(range(300), torch.empty(own, config.head_dim // 2, device="meta"))
    patches = torch.empty(own, config.patch_features, device="meta")
    x = model.embed(sequence, patches, model.embed_timesteps(torch.tensor([995]))[0])
    tp.calls = 0
    assert model(x, [prompt], sequence)[0].shape == patches.shape
    assert (
        tp.calls == 4 * (tp.world_size > 1) and sp.calls <= 4
    )  # two a layer each: q, k and v travel together


def write_zeros(path, shapes):
    """A bfloat16 safetensors file with no blocks on disk. Its pages count like any others once touched."""
    header, end = {}, 0
    for key, shape in shapes.items():
        header[key] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def peak_growth(work):
    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def load_one_share(_, folder, tp_size):
    config = DeploymentConfig.model_validate(deployment(folder, tp_size))
    tp, sp = CommGroup(range(tp_size), tp_size - 1), CommGroup([0], 0)
    return peak_growth(lambda: Dit(context_of(config, folder, torch.device("cpu"), torch.bfloat16, tp, sp)))


@on_linux
@pytest.mark.parametrize("tp_size", [2, 8])
def test_loading_takes_little_more_than_a_ranks_own_slices(tmp_path, tp_size):
    folder = edited_checkpoint(tmp_path, {"transformer/config.json": SIZES["gigabyte"]})
    file, shapes = folder / "transformer/diffusion_pytorch_model.safetensors", shapes_in_diffusers("gigabyte")
    write_zeros(file, shapes)
    assert 0.95e9 < file.stat().st_size < 1.1e9
    [peak] = run_ranks(1, load_one_share, folder, tp_size)
    file.unlink()
    groups = MetaGroup(tp_size, tp_size - 1), MetaGroup(1, 0)
    Transformer(weights := CheckedWeights(shapes), TransformerConfig(**SIZES["gigabyte"]), *groups)
    own = weights.bytes
    assert 0.9 * own < peak <= 1.2 * own + 2 * max(map(math.prod, shapes.values()))


def test_decoding_holds_no_more_floats_as_the_clip_goes_on(one_rank, tmp_path):
    decoder, state, held = one_rank.nodes["vae_decoder"], RequestState(0, tmp_path), []
    with torch.inference_mode():
        decoder.start(state, torch.zeros(48, 6, 2, 2))
        for _ in range(5):
            decoder.decode(state)
            history = [each for each in state["decoder"].strips[0].history if isinstance(each, torch.Tensor)]
            held.append(sum(each.untyped_storage().nbytes() for each in history))
        decoder.decode(state)
    assert held[2] == held[4]
    assert list(state) == ["frames"] and state["frames"].nbytes == 21 * 32 * 32 * 3


def test_each_vae_node_holds_its_own_half_and_plan_knows_how_much(one_rank):
    one_rank.model.measure()
    for node, other in (("vae_encoder", "decoder"), ("vae_decoder", "encoder")):
        module = one_rank.nodes[node].vae.module
        assert not hasattr(module, other)
        sound = one_rank.nodes[node].audio_decoder.module.parameters() if other == "encoder" else ()
        held = sum(parameter.nbytes for parameter in [*module.parameters(), *sound])
        assert one_rank.model.weight_bytes(node, 1, 0) == pytest.approx(held, rel=0.01)
