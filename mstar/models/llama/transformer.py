"""The Llama decoder, as one rank of a TP x SP mesh holds it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.attention import Heads
from mstar.layers.blocks import Blocks
from mstar.layers.linear import Linear, RowLinear
from mstar.layers.mlp import MLP
from mstar.layers.module import Layer, registered
from mstar.layers.norm import RMSNorm
from mstar.layers.rotary import Rotation, rotary_frequencies
from mstar.layers.vocabulary import Vocabulary
from mstar.layers.weights import Weights
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.cache import Decode, KVCache, Prefill

EMBEDDING = "model.embed_tokens"


class Block(Layer):
    attention_norm: RMSNorm = registered()
    qkv: Linear = registered()
    q_norm: RMSNorm | None = registered()
    k_norm: RMSNorm | None = registered()
    output: RowLinear = registered()
    mlp_norm: RMSNorm = registered()
    mlp: MLP = registered()

    def __init__(
        self, weights: Weights, architecture: Architecture, index: int, heads: Heads, tp: CommGroup
    ) -> None:
        super().__init__()
        self.index = index
        q_heads, kv_heads = len(heads.projected.queries), len(heads.projected.kv)
        self.qkv_shape = q_heads + 2 * kv_heads, heads.head_dim
        self.qk_v_heads, self.q_k_heads = (q_heads + kv_heads, kv_heads), (q_heads, kv_heads)
        name, hidden, eps = f"model.layers.{index}", architecture.hidden_size, architecture.rms_norm_eps
        q, k, v, o = (f"{name}.self_attn.{part}_proj" for part in "qkvo")
        self.attention_norm = RMSNorm(weights, f"{name}.input_layernorm", hidden, eps)
        self.qkv = heads.load_projection(weights, hidden, q, k, v, bias=architecture.qkv_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(weights, f"{name}.self_attn.{part}_norm", architecture.head_dim, eps)
            if architecture.has_qk_norm
            else None
            for part in "qk"
        )
        self.output = heads.load_output(weights, hidden, o, bias=architecture.output_bias)
        self.mlp_norm = RMSNorm(weights, f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = MLP(
            weights, f"{name}.mlp", hidden, architecture.intermediate_size, tp, bias=architecture.mlp_bias
        )

    def forward(self, x: Tensor, rotate: Rotation, attend: Prefill | Decode) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(x.size(0), *self.qkv_shape)
        qk, v = qkv.split_with_sizes(self.qk_v_heads, 1)
        if self.q_norm and self.k_norm:
            q, k = qk.split_with_sizes(self.q_k_heads, 1)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], 1)
        # One RoPE for q and k: in decoding, the number of ops counts for more than their size.
        q, k = rotate(qk).split_with_sizes(self.q_k_heads, 1)
        x = self.output(attend(self.index, q, k, v)).add_(x)
        return self.mlp(self.mlp_norm(x)).add_(x)


class Transformer(Layer):
    def __init__(self, weights: Weights, architecture: Architecture, tp: CommGroup, sp: CommGroup) -> None:
        super().__init__()
        self.sp = sp
        self.heads = Heads(
            architecture.num_attention_heads,
            architecture.num_key_value_heads,
            architecture.head_dim,
            tp,
            sp,
            weights.device,
        )
        # Not a buffer: it stays in float32 on the CPU, so that every device gets the same angles.
        self.frequencies = scaled_frequencies(architecture)
        indices = range(architecture.num_hidden_layers)
        self.blocks = Blocks(weights, (Block(weights, architecture, at, self.heads, tp) for at in indices))
        self.norm = RMSNorm(weights, "model.norm", architecture.hidden_size, architecture.rms_norm_eps)
        table = architecture.vocab_size, architecture.hidden_size, tp
        has_head = "lm_head.weight" in weights
        # Of two tied tensors, safetensors' save_model keeps the head.
        only_head = architecture.tie_word_embeddings and has_head and f"{EMBEDDING}.weight" not in weights
        self.embedding = self.head = Vocabulary(weights, "lm_head" if only_head else EMBEDDING, *table)
        # As in transformers, a stored lm_head overrides tie_word_embeddings. An exact copy is dropped.
        if (has_head and not only_head) or not architecture.tie_word_embeddings:
            head = Vocabulary(weights, "lm_head", *table)
            if head.weight.is_meta or not torch.equal(head.weight, self.embedding.weight):
                self.head = head

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    def new_cache(self, capacity: int) -> KVCache:
        return KVCache(len(self.blocks), self.heads, capacity, self.device, self.dtype)

    def prefill(self, cache: KVCache, tokens: Sequence[int]) -> Tensor:
        """Prefill one chunk of a prompt. Every rank gets the last token's hidden state, [1, hidden]."""
        attend = Prefill(self.heads, self.sp, cache, len(tokens))
        x = self(tokens[attend.own.start : attend.own.stop], attend)
        holder = min(len(tokens), self.sp.world_size) - 1
        return self.sp.broadcast(x[-1:] if self.sp.rank == holder else x.new_empty(1, x.size(1)), holder)

    def decode(self, caches: Sequence[KVCache], tokens: Sequence[int]) -> Tensor:
        """Decode one token for each cache. Returns the hidden states, [requests, hidden]."""
        return self(tokens, Decode(self.heads, self.sp, caches))

    def logits(self, x: Tensor) -> Tensor:
        """Uses only the TP group, so one SP rank's TP group may call it without the others."""
        return self.head.logits(self.norm(x))

    def forward(self, tokens: Sequence[int], attend: Prefill | Decode) -> Tensor:
        """The hidden states of this rank's `tokens`, before the final norm."""
        positions = torch.tensor(attend.positions, dtype=torch.float32, device="cpu")
        rotate = Rotation(torch.outer(positions, self.frequencies), self.device, self.dtype)
        x = self.embedding(torch.tensor(tokens, dtype=torch.long, device=self.device))
        for block in self.blocks:
            x = block(x, rotate, attend)
        return x


def scaled_frequencies(architecture: Architecture) -> Tensor:
    rope = architecture.rope
    plain = rotary_frequencies(architecture.head_dim, rope.rope_theta)
    if rope.rope_type == "default":
        return plain
    scaled = plain / rope.factor
    if rope.rope_type == "linear":
        return scaled
    # llama3: high frequencies stay, low ones are divided by the factor, and those between are blended.
    turns = plain * (rope.original_max_position_embeddings / math.tau)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(scaled, plain, kept.clamp_(0, 1))
