"""The Cosmos3 diffusion transformer (DiT), as one rank of a TP x SP mesh holds it.

Each layer has two sets of weights, a text pathway and a generation pathway. Text attends causally to
text alone and gets no timestep, so it runs once per prompt and its keys and values are cached. In every
forward pass the generated tokens attend to that cache and to each other. TP shards the weights of both
pathways, and SP shards the generated tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.distributed import CommGroup
from mstar.layers.attention import Heads
from mstar.layers.attention_kernel import KeysAndValues
from mstar.layers.blocks import Blocks
from mstar.layers.linear import Linear
from mstar.layers.mlp import MLP
from mstar.layers.module import Layer
from mstar.layers.norm import RMSNorm
from mstar.layers.rotary import Rotation, interleave
from mstar.layers.vocabulary import Vocabulary
from mstar.layers.weights import Weights
from mstar.models.cosmos3.architecture import TIME_FEATURES, TransformerConfig
from mstar.models.cosmos3.segments import Actions, text_angles
from mstar.models.diffusion.sequence import Segment, SequenceShard, concatenate


@dataclass(frozen=True)
class Conditioning:
    """What a forward pass needs of one prompt."""

    text: list[KeysAndValues]  # the KV cache of each layer, for this rank's own heads
    rotation: Rotation  # RoPE for this rank's generated tokens
    controls: Sequence[Tensor] = ()  # each control video's latents, at the places of this rank's tokens


@dataclass(frozen=True)
class Loader:
    """Loads the submodules that both pathways have."""

    weights: Weights
    config: TransformerConfig
    heads: Heads
    tp: CommGroup

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.weights, name, self.config.hidden_size, self.config.rms_norm_eps)

    def head_norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.weights, name, self.config.head_dim, self.config.rms_norm_eps)

    def projection(self, query: str | None, key: str, value: str) -> Linear:
        hidden, bias = self.config.hidden_size, self.config.attention_bias
        return self.heads.load_projection(self.weights, hidden, query, key, value, bias=bias)


class OutputAndMLP(Layer):
    """The second half of a layer: attention's output projection and the MLP, each with its residual."""

    def __init__(self, loader: Loader, layer: str, output: str, suffix: str) -> None:
        super().__init__()
        weights, config = loader.weights, loader.config
        hidden, intermediate = config.hidden_size, config.intermediate_size
        name = f"{layer}.self_attn.{output}"
        self.output = loader.heads.load_output(weights, hidden, name, bias=config.attention_bias)
        self.norm = loader.norm(f"{layer}.post_attention_layernorm{suffix}")
        name = f"{layer}.mlp{suffix}"
        self.mlp = MLP(weights, name, hidden, intermediate, loader.tp, activation=config.hidden_act)

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.output.added_to(x, attended)
        return self.mlp.added_to(x, self.norm(x))


class TextLayer(nn.Module):
    def __init__(self, loader: Loader, layer: str, *, last: bool) -> None:
        """Nothing reads the last layer's output, so it loads only what makes keys and values."""
        super().__init__()
        attention, normed = f"{layer}.self_attn", loader.config.qk_norm_for_text
        self.norm = loader.norm(f"{layer}.input_layernorm")
        query = None if last else f"{attention}.to_q"
        self.projection = loader.projection(query, f"{attention}.to_k", f"{attention}.to_v")
        self.q_norm = loader.head_norm(f"{attention}.norm_q") if normed and not last else None
        self.k_norm = loader.head_norm(f"{attention}.norm_k") if normed else None
        separate = loader.config.use_und_k_norm_for_gen and not normed
        self.cached_k_norm = loader.head_norm(f"{attention}.k_norm_und_for_gen") if separate else None
        self.output_and_mlp = None if last else OutputAndMLP(loader, layer, "to_out", "")

    def forward(self, x: Tensor, heads: Heads, rotation: Rotation) -> tuple[Tensor, KeysAndValues]:
        q, k, v = heads.split(self.projection(self.norm(x)))
        k = self.k_norm(k) if self.k_norm else k
        cached_k = heads.own_kv(k)
        cached_k = self.cached_k_norm(cached_k) if self.cached_k_norm else cached_k
        cached = rotation(cached_k), heads.own_kv(v).clone()  # a view would keep q and k alive too
        if self.output_and_mlp:
            q = self.q_norm(q) if self.q_norm else q
            attended = heads.attend(rotation(q), rotation(k), v, heads.projected, causal=True)
            x = self.output_and_mlp(x, attended.flatten(1))
        return x, cached


class GenerationLayer(nn.Module):
    def __init__(self, loader: Loader, layer: str) -> None:
        super().__init__()
        attention = f"{layer}.self_attn"
        self.norm = loader.norm(f"{layer}.input_layernorm_moe_gen")
        self.projection = loader.projection(*(f"{attention}.add_{each}_proj" for each in "qkv"))
        self.q_norm = loader.head_norm(f"{attention}.norm_added_q")
        self.k_norm = loader.head_norm(f"{attention}.norm_added_k")
        self.output_and_mlp = OutputAndMLP(loader, layer, "to_add_out", "_moe_gen")

    def forward(
        self,
        x: Tensor,
        heads: Heads,
        texts: Sequence[KeysAndValues],
        rotation: Rotation,
        tokens: Sequence[int],
    ) -> Tensor:
        """`x` has a row for each token and each of `texts`, and may be overwritten."""
        q, k, v = heads.split(self.projection(self.norm(x)))
        q, k = self.q_norm.rotated(q, rotation), self.k_norm.rotated(k, rotation)
        q, k, v = heads.to_own_heads(q, k, v, tokens)
        attended = heads.attend_in_passes(q, k, v, texts)
        return self.output_and_mlp(x, heads.to_own_tokens(attended, tokens))


class DomainLinear(Layer):
    """A matrix and a bias for each domain."""

    def __init__(self, weights: Weights, name: str, inputs: int, outputs: int, domains: int) -> None:
        super().__init__()
        self.weight = weights.whole(f"{name}.fc.weight", domains, inputs * outputs).view(-1, inputs, outputs)
        self.bias = weights.whole(f"{name}.bias.weight", domains, outputs)

    def forward(self, x: Tensor, domain: int) -> Tensor:
        return x @ self.weight[domain] + self.bias[domain]


class Port(nn.Module):
    """One stream's own way into the transformer and out of it."""

    def __init__(self, into: Layer, out_of: Layer, marker: Tensor | None = None) -> None:
        """`marker` is added to each of the stream's tokens, to say what it is."""
        super().__init__()
        self.into, self.out_of = into, out_of
        self.marker = None if marker is None else nn.Parameter(marker, requires_grad=False)

    def embed(self, segment: Segment, rows: Tensor) -> Tensor:
        x = self.into(rows, *_domain_of(segment))
        return x if self.marker is None else x.add_(self.marker)

    def project(self, segment: Segment, x: Tensor) -> Tensor:
        return self.out_of(x, *_domain_of(segment))


def _domain_of(segment: Segment) -> tuple[int, ...]:
    return (segment.domain,) if isinstance(segment, Actions) else ()


def load_ports(weights: Weights, config: TransformerConfig) -> dict[str, Port]:
    """Load each stream's port, under its segment's name."""
    hidden = config.hidden_size

    def linears(prefix: str, features: int) -> tuple[Linear, Linear]:
        into = Linear.whole(weights, f"{prefix}proj_in", features, hidden, bias=True)
        return into, Linear.whole(weights, f"{prefix}proj_out", hidden, features, bias=True)

    ports = {"vision": Port(*linears("", config.patch_features))}
    if config.sound_gen and config.sound_dim:
        ports["sound"] = Port(
            *linears("audio_", config.sound_dim), weights.whole("audio_modality_embed", hidden)
        )
    if config.action_gen and (width := config.action_dim):
        ports["action"] = Port(
            DomainLinear(weights, "action_proj_in", width, hidden, config.num_embodiment_domains),
            DomainLinear(weights, "action_proj_out", hidden, width, config.num_embodiment_domains),
            weights.whole("action_modality_embed", hidden),
        )
    return ports


class Transformer(Layer):
    def __init__(self, weights: Weights, config: TransformerConfig, tp: CommGroup, sp: CommGroup) -> None:
        super().__init__()
        self.config = config
        hidden, count = config.hidden_size, config.num_hidden_layers
        self.heads = Heads(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim, tp, sp, weights.device
        )
        loader = Loader(weights, config, self.heads, tp)

        self.vocabulary = Vocabulary(weights, "embed_tokens", config.vocab_size, hidden, tp)
        names = [f"layers.{index}" for index in range(count)]
        self.text_layers = Blocks(
            weights, (TextLayer(loader, name, last=name == names[-1]) for name in names)
        )
        self.layers: nn.ModuleList = Blocks(weights, (GenerationLayer(loader, name) for name in names))
        self.norm = loader.norm("norm_moe_gen")
        self.ports = nn.ModuleDict(load_ports(weights, config))
        # In float32 whatever the dtype: neighbouring timesteps are too close for bfloat16.
        self.time_in, self.time_out = (
            Linear.whole(weights, f"time_embedder.{name}", inputs, hidden, bias=True, dtype=torch.float32)
            for name, inputs in (("linear_1", TIME_FEATURES), ("linear_2", hidden))
        )

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    def encode_prompt(self, ids: Sequence[int], angles: Tensor) -> Conditioning:
        """Run the text pathway. `angles` are the RoPE angles of this rank's generated tokens."""
        x = self.vocabulary(torch.tensor(ids, device=self.device))
        rotation = Rotation(text_angles(self.config, len(ids)), self.device, self.dtype)
        text = []
        for layer in self.text_layers:
            x, cached = layer(x, self.heads, rotation)
            text.append(cached)
        return Conditioning(text, Rotation(angles, self.device, self.dtype))

    def embed_timesteps(self, timesteps: Tensor) -> Tensor:
        """Embed a whole schedule at once, as [timesteps, hidden]."""
        half = TIME_FEATURES // 2
        frequencies = (-math.log(10_000) * torch.arange(half) / half).exp()
        angles = (timesteps * self.config.timestep_scale).outer(frequencies)
        features = torch.cat([angles.cos(), angles.sin()], 1).to(self.device)
        return self.time_out(F.silu(self.time_in(features))).to(self.dtype)

    def embed(self, sequence: SequenceShard, sample: Tensor, time: Tensor) -> Tensor:
        """Make the input of `forward`. Tokens that are given get no timestep."""
        rows = [
            self._port(segment).embed(segment, sample[span, : segment.features].to(self.dtype))
            for segment, span in sequence.spans()
        ]
        return concatenate(rows).addcmul_(sequence.is_noisy.to(self.dtype), time)

    def forward(self, x: Tensor, prompts: Sequence[Conditioning], sequence: SequenceShard) -> list[Tensor]:
        """Return the velocity of this rank's tokens with each prompt. One with controls must come alone.

        A control's tokens have the positions of the video's, and attention heeds no order. So each lies
        beside the video's token, on the same rank.
        """
        controls = [cast(Port, self.ports["vision"]).into(each) for each in prompts[0].controls]
        rotations = [each.rotation for each in prompts] * (1 + len(controls))
        count, rotation = len(rotations), Rotation.interleaved(rotations)
        x = interleave([x] * len(prompts) + controls) if count > 1 else x.clone()
        del controls
        sizes = [count * size for size in sequence.sizes]
        for index, layer in enumerate(self.layers):
            x = layer(x, self.heads, [each.text[index] for each in prompts], rotation, sizes)
        x = self.norm(x)
        return [self.project(x[at::count], sequence) for at in range(len(prompts))]

    def project(self, x: Tensor, sequence: SequenceShard) -> Tensor:
        rows = [self._port(segment).project(segment, x[span]) for segment, span in sequence.spans()]
        return sequence.join(rows)

    def _port(self, segment: Segment) -> Port:
        return cast(Port, self.ports[segment.name])
