"""Wan's transformer, sharded by TP and Ulysses SP. Norms, modulation and RoPE are computed in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from mstar.distributed import CommGroup
from mstar.layers.attention import Heads
from mstar.layers.attention_kernel import KeysAndValues
from mstar.layers.blocks import Blocks
from mstar.layers.linear import Linear, RowLinear
from mstar.layers.module import Layer
from mstar.layers.norm import layer_norm
from mstar.layers.rotary import interleave
from mstar.layers.weights import Weights
from mstar.mesh import share
from mstar.models.diffusion.sequence import concatenate
from mstar.models.wan.architecture import TransformerConfig

Memories = Sequence[KeysAndValues]  # of one block in one pass: of the text, and of any picture
ROPE_THETA = 10000
OF_TEXT, OF_PICTURE = ("to_k", "to_v", "norm_k"), ("add_k_proj", "add_v_proj", "norm_added_k")


class Tokens(NamedTuple):
    """What a pass needs to know of this rank's tokens."""

    phases: Tensor  # RoPE's, as complex numbers: [tokens, 1, head_dim / 2]
    sizes: Sequence[int]  # the count on each SP rank
    runs: Sequence[int]  # the lengths of the runs that share a timestep
    text_rows: Sequence[Tensor]  # by pass: the row of the keys and values for each place of its prompt

    @classmethod
    def interleaved(cls, passes: Sequence["Tokens"]) -> "Tokens":
        sizes, runs = ([len(passes) * size for size in each] for each in (passes[0].sizes, passes[0].runs))
        return cls(
            interleave([each.phases for each in passes]), sizes, runs, [each.text_rows[0] for each in passes]
        )


def rope_phases(positions: Tensor, head_dim: int) -> Tensor:
    """Time, row and column each turn about a third of a head's pairs."""
    spatial = 2 * (head_dim // 6)
    dims = head_dim - 2 * spatial, spatial, spatial
    rates = (ROPE_THETA ** -(torch.arange(0, dim, 2, dtype=torch.float64) / dim) for dim in dims)
    angles = torch.cat([axis[:, None] * rate for axis, rate in zip(positions.T, rates, strict=True)], 1)
    return torch.polar(torch.ones_like(angles), angles).to(torch.complex64)[:, None]


def modulated_norm(x: Tensor, shifts: Tensor, scales: Tensor, runs: Sequence[int], eps: float) -> Tensor:
    parts = zip(x.split_with_sizes(runs), shifts, scales, strict=True)
    return concatenate([layer_norm(part, 1 + scale, shift, eps) for part, shift, scale in parts])


def add_gated(x: Tensor, update: Tensor, gates: Tensor, runs: Sequence[int]) -> None:
    for part, more, gate in zip(x.split_with_sizes(runs), update.split_with_sizes(runs), gates, strict=True):
        part.addcmul_(more, gate)


class LayerNorm(Layer):
    def __init__(self, weights: Weights, name: str, size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = weights.whole(f"{name}.weight", size, dtype=torch.float32)
        self.bias = weights.whole(f"{name}.bias", size, dtype=torch.float32)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class SelfAttention(Layer):
    def __init__(self, weights: Weights, name: str, config: TransformerConfig, heads: Heads) -> None:
        super().__init__()
        query, key, value = (f"{name}.to_{each}" for each in "qkv")
        self.qkv = heads.load_projection(weights, config.hidden, query, key, value, bias=True)
        self.norm_q, self.norm_k = (
            heads.load_norm(weights, f"{name}.norm_{each}", config.eps) for each in "qk"
        )
        self.output = heads.load_output(weights, config.hidden, f"{name}.to_out.0", bias=True)

    def forward(self, x: Tensor, heads: Heads, tokens: Tokens) -> Tensor:
        q, k, v = heads.split(self.qkv(x))
        # Before the exchange, which cuts the heads.
        q, k = self.norm_q(q, tokens.phases), self.norm_k(k, tokens.phases)
        attended = heads.attend_in_passes(
            *heads.to_own_heads(q, k, v, tokens.sizes), [None] * len(tokens.text_rows)
        )
        return self.output(heads.to_own_tokens(attended, tokens.sizes))


class Memory(nn.Module):
    """Makes cross-attention's keys and values of the text or of the picture."""

    def __init__(
        self, weights: Weights, name: str, source: Sequence[str], config: TransformerConfig, heads: Heads
    ) -> None:
        super().__init__()
        key, value, norm = (f"{name}.attn2.{each}" for each in source)
        self.kv = heads.load_projection(weights, config.hidden, None, key, value, bias=True)
        self.norm = heads.load_norm(weights, norm, config.eps)

    def forward(self, x: Tensor, heads: Heads) -> KeysAndValues:
        k, v = self.kv(x).unflatten(1, (2, -1, heads.head_dim)).unbind(1)
        return self.norm(k), v


class CrossAttention(Layer):
    """Every rank has all of the text and the picture, so SP exchanges nothing."""

    def __init__(self, weights: Weights, name: str, config: TransformerConfig, heads: Heads) -> None:
        super().__init__()
        self.query = heads.load_query(weights, config.hidden, f"{name}.to_q", bias=True)
        self.norm = heads.load_norm(weights, f"{name}.norm_q", config.eps)
        self.output = heads.load_output(weights, config.hidden, f"{name}.to_out.0", bias=True)

    def forward(
        self, x: Tensor, heads: Heads, memories: Sequence[Memories], text_rows: Sequence[Tensor]
    ) -> Tensor:
        queries, passes = self.norm(self.query(x).unflatten(1, (-1, heads.head_dim))), []
        for at, (((k, v), *pictures), rows) in enumerate(zip(memories, text_rows, strict=True)):
            q = queries[at :: len(memories)]
            passes.append(heads.attend(q, k[rows], v[rows], heads.projected))
            for k, v in pictures:
                passes[-1] += heads.attend(q, k, v, heads.projected)
        return self.output(interleave(passes).flatten(1))


class Block(Layer):
    def __init__(
        self, weights: Weights, name: str, config: TransformerConfig, heads: Heads, tp: CommGroup
    ) -> None:
        super().__init__()
        hidden, inner, self.eps = config.hidden, config.ffn_dim, config.eps
        own = share(range(inner), tp.world_size, tp.rank)
        table = weights.whole(f"{name}.scale_shift_table", 1, 6, hidden, dtype=torch.float32)
        self.table = nn.Parameter(table, requires_grad=False)
        self.attention = SelfAttention(weights, f"{name}.attn1", config, heads)
        self.norm = LayerNorm(weights, f"{name}.norm2", hidden, config.eps)
        self.cross_attention = CrossAttention(weights, f"{name}.attn2", config, heads)
        self.up = Linear.columns(weights, hidden, {f"{name}.ffn.net.0.proj": (inner, own)}, bias=True)
        self.down = RowLinear.load(weights, f"{name}.ffn.net.2", inner, hidden, own, tp, bias=True)

    def forward(
        self, x: Tensor, modulation: Tensor, heads: Heads, tokens: Tokens, memories: Sequence[Memories]
    ) -> Tensor:
        """`x` is changed in place. `modulation` is [runs, 6, hidden]."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (self.table + modulation).unbind(1)
        runs, eps = tokens.runs, self.eps
        add_gated(x, self.attention(modulated_norm(x, shift, scale, runs, eps), heads, tokens), gate, runs)
        x += self.cross_attention(self.norm(x), heads, memories, tokens.text_rows)
        inner = F.gelu(self.up(modulated_norm(x, mlp_shift, mlp_scale, runs, eps)), approximate="tanh")
        add_gated(x, self.down(inner), mlp_gate, runs)
        return x


class Transformer(Layer):
    """One expert."""

    def __init__(
        self, weights: Weights, config: TransformerConfig, channels: int, heads: Heads, tp: CommGroup
    ) -> None:
        """`channels` are those of the noise."""
        super().__init__()
        self.config, self.heads, hidden = config, heads, config.hidden

        def linear(name: str, inputs: int, outputs: int = hidden, dtype: torch.dtype | None = None) -> Linear:
            return Linear.whole(
                weights, f"condition_embedder.{name}", inputs, outputs, bias=True, dtype=dtype
            )

        # The convolution becomes a product, with columns for the noise's patches and then the given ones'.
        kernel = weights.whole("patch_embedding.weight", hidden, config.in_channels, 1, 2, 2)[:, :, 0]
        columns = [each.movedim(1, -1).flatten(1) for each in kernel.tensor_split([channels], 1)]
        self.patches = Linear(torch.cat(columns, 1), weights.whole("patch_embedding.bias", hidden))
        self.time = nn.Sequential(
            linear("time_embedder.linear_1", config.freq_dim, dtype=torch.float32),
            nn.SiLU(),
            linear("time_embedder.linear_2", hidden, dtype=torch.float32),
        )
        self.modulation = linear("time_proj", hidden, 6 * hidden)
        self.text = nn.Sequential(
            linear("text_embedder.linear_1", config.text_dim),
            nn.GELU("tanh"),
            linear("text_embedder.linear_2", hidden),
        )
        self.picture_positions = None
        if width := config.image_dim:
            name = "condition_embedder.image_embedder"
            self.picture = nn.Sequential(
                LayerNorm(weights, f"{name}.norm1", width),
                linear("image_embedder.ff.net.0.proj", width, width),
                nn.GELU(),
                linear("image_embedder.ff.net.2", width),
                LayerNorm(weights, f"{name}.norm2", hidden),
            )
            if config.pos_embed_seq_len:
                self.picture_positions = weights.whole(
                    f"{name}.pos_embed", 1, config.pos_embed_seq_len, width
                )[0]
        names = [f"blocks.{index}" for index in range(config.num_layers)]
        self.blocks = Blocks(weights, (Block(weights, name, config, heads, tp) for name in names))
        # Apart from the blocks, so that a prompt need not stream all of an offloaded expert.
        sources = (OF_TEXT, OF_PICTURE) if config.image_dim else (OF_TEXT,)
        self.memories = Blocks(
            weights,
            (nn.ModuleList(Memory(weights, name, x, config, heads) for x in sources) for name in names),
        )
        self.table = weights.whole("scale_shift_table", 1, 2, hidden, dtype=torch.float32)
        self.output = Linear.whole(weights, "proj_out", hidden, 4 * channels, bias=True)

    def remember(self, text: Tensor, picture: Tensor | None) -> list[Memories]:
        """Return each block's keys and values of the text and of any picture, which no timestep changes."""
        sources = [self.text(text)]
        if picture is not None:
            sources.append(
                self.picture(picture if self.picture_positions is None else picture + self.picture_positions)
            )
        return [
            [memory(x, self.heads) for memory, x in zip(of_a_block, sources, strict=True)]
            for of_a_block in self.memories
        ]

    def forward(
        self, patches: Tensor, timesteps: Tensor, tokens: Tokens, memories: Sequence[Sequence[Memories]]
    ) -> Tensor:
        """`timesteps` has one for each of `tokens.runs`, and `memories` are by pass and by block."""
        waves = get_timestep_embedding(
            timesteps, self.config.freq_dim, flip_sin_to_cos=True, downscale_freq_shift=0
        )
        time = self.time(waves).to(patches.dtype)
        x, modulation = self.patches(patches), self.modulation(F.silu(time)).unflatten(1, (6, -1))
        for index, block in enumerate(self.blocks):
            x = block(x, modulation, self.heads, tokens, [each[index] for each in memories])
        shift, scale = (self.table + time[:, None]).unbind(1)
        return self.output(modulated_norm(x, shift, scale, tokens.runs, self.config.eps))
