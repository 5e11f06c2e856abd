"""The Cosmos3 transformer on a TP x SP mesh.

Each layer has two sets of weights. Text attends causally to text alone and gets no timestep, so it runs
once per prompt and leaves each layer's keys and values. The generated tokens attend to those and to
each other, on every pass. TP cuts both pathways, and SP shares out the generated tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.attention import Heads
from mstar.layers.linear import Linear
from mstar.layers.mlp import MLP
from mstar.layers.norm import RMSNorm
from mstar.layers.rotary import Rotation
from mstar.layers.vocabulary import Vocabulary
from mstar.layers.weights import Weights
from mstar.models.cosmos3.architecture import TIME_FEATURES, TransformerConfig
from mstar.models.cosmos3.grid import text_angles

KeysAndValues = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Conditioning:
    """All that a pass needs of one prompt."""

    text: list[KeysAndValues]  # of each layer, for this rank's own heads
    rotation: Rotation  # of this rank's generated tokens


@dataclass(frozen=True)
class Parts:
    """Loads the pieces that both pathways have."""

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


class Tail:
    """What follows attention: its output projection and the MLP, each added to the stream."""

    def __init__(self, parts: Parts, layer: str, output: str, suffix: str) -> None:
        weights, config = parts.weights, parts.config
        hidden, intermediate = config.hidden_size, config.intermediate_size
        name = f"{layer}.self_attn.{output}"
        self.output = parts.heads.load_output(weights, hidden, name, bias=config.attention_bias)
        self.norm = parts.norm(f"{layer}.post_attention_layernorm{suffix}")
        name = f"{layer}.mlp{suffix}"
        self.mlp = MLP(weights, name, hidden, intermediate, parts.tp, activation=config.hidden_act)

    def __call__(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.output(attended).add_(x)
        return self.mlp(self.norm(x)).add_(x)


class TextLayer:
    def __init__(self, parts: Parts, layer: str, *, last: bool) -> None:
        """Nothing reads the last layer's output, so it loads only what makes keys and values."""
        attention, normed = f"{layer}.self_attn", parts.config.qk_norm_for_text
        self.heads = parts.heads
        self.norm = parts.norm(f"{layer}.input_layernorm")
        query = None if last else f"{attention}.to_q"
        self.projection = parts.projection(query, f"{attention}.to_k", f"{attention}.to_v")
        self.q_norm = parts.head_norm(f"{attention}.norm_q") if normed and not last else None
        self.k_norm = parts.head_norm(f"{attention}.norm_k") if normed else None
        separate = parts.config.use_und_k_norm_for_gen and not normed
        self.kept_k_norm = parts.head_norm(f"{attention}.k_norm_und_for_gen") if separate else None
        self.tail = None if last else Tail(parts, layer, "to_out", "")

    def __call__(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, KeysAndValues]:
        heads = self.heads
        q, k, v = heads.split(self.projection(self.norm(x)))
        k = self.k_norm(k) if self.k_norm else k
        kept_k = heads.own_kv(k)
        kept_k = self.kept_k_norm(kept_k) if self.kept_k_norm else kept_k
        kept = rotation(kept_k), heads.own_kv(v).clone()  # a view would keep q and k alive too
        if self.tail:
            q = self.q_norm(q) if self.q_norm else q
            x = self.tail(
                x, heads.attend(rotation(q), rotation(k), v, heads.projected, causal=True).flatten(1)
            )
        return x, kept


class GenerationLayer:
    def __init__(self, parts: Parts, layer: str) -> None:
        attention = f"{layer}.self_attn"
        self.heads = parts.heads
        self.norm = parts.norm(f"{layer}.input_layernorm_moe_gen")
        self.projection = parts.projection(*(f"{attention}.add_{each}_proj" for each in "qkv"))
        self.q_norm = parts.head_norm(f"{attention}.norm_added_q")
        self.k_norm = parts.head_norm(f"{attention}.norm_added_k")
        self.tail = Tail(parts, layer, "to_add_out", "_moe_gen")

    def __call__(self, x: Tensor, text: KeysAndValues, rotation: Rotation, tokens: Sequence[int]) -> Tensor:
        heads = self.heads
        q, k, v = heads.split(self.projection(self.norm(x)))
        q, k, v = heads.to_own_heads(rotation(self.q_norm(q)), rotation(self.k_norm(k)), v, tokens)
        attended = heads.attend(q, torch.cat([text[0], k]), torch.cat([text[1], v]), heads.own)
        return self.tail(x, heads.to_own_tokens(attended, tokens))


class Transformer:
    def __init__(self, weights: Weights, config: TransformerConfig, tp: CommGroup, sp: CommGroup) -> None:
        self.config = config
        self.device, self.dtype = weights.device, weights.dtype
        hidden, count = config.hidden_size, config.num_hidden_layers
        heads = Heads(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim, tp, sp, self.device
        )
        parts = Parts(weights, config, heads, tp)

        self.vocabulary = Vocabulary(weights, "embed_tokens", config.vocab_size, hidden, tp)
        self.text_layers = [TextLayer(parts, f"layers.{at}", last=at == count - 1) for at in range(count)]
        self.layers = [GenerationLayer(parts, f"layers.{at}") for at in range(count)]
        self.norm = parts.norm("norm_moe_gen")
        self.proj_in = Linear.whole(weights, "proj_in", config.patch_features, hidden, bias=True)
        self.proj_out = Linear.whole(weights, "proj_out", hidden, config.patch_features, bias=True)
        # In float32 whatever the dtype: neighbouring timesteps are too close for bfloat16.
        self.time_in, self.time_out = (
            Linear.whole(weights, f"time_embedder.{name}", inputs, hidden, bias=True, dtype=torch.float32)
            for name, inputs in (("linear_1", TIME_FEATURES), ("linear_2", hidden))
        )

    def read_prompt(self, ids: Sequence[int], angles: Tensor) -> Conditioning:
        """Run the text pathway. `angles` are those of this rank's generated tokens."""
        x = self.vocabulary.embed(torch.tensor(ids, device=self.device))
        rotation = Rotation(text_angles(self.config, len(ids)), self.device, self.dtype)
        text = []
        for layer in self.text_layers:
            x, kept = layer(x, rotation)
            text.append(kept)
        return Conditioning(text, Rotation(angles, self.device, self.dtype))

    def embed_timesteps(self, timesteps: Tensor) -> Tensor:
        """[steps, hidden], for a whole schedule at once."""
        half = TIME_FEATURES // 2
        frequencies = (-math.log(10_000) * torch.arange(half) / half).exp()
        angles = (timesteps * self.config.timestep_scale).outer(frequencies)
        features = torch.cat([angles.cos(), angles.sin()], 1).to(self.device)
        return self.time_out(F.silu(self.time_in(features))).to(self.dtype)

    def embed_patches(self, patches: Tensor, time: Tensor, clean: int) -> Tensor:
        """The input of both guidance passes. The first `clean` tokens are given, and get no timestep."""
        x = self.proj_in(patches.to(self.dtype))
        x[clean:] += time
        return x

    def velocity(self, x: Tensor, prompt: Conditioning, tokens: Sequence[int]) -> Tensor:
        """One pass over this rank's tokens, in float32. `tokens` has each SP member's number of them."""
        for layer, text in zip(self.layers, prompt.text, strict=True):
            x = layer(x, text, prompt.rotation, tokens)
        return self.proj_out(self.norm(x)).float()
