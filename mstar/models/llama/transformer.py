"""One rank's share of the decoder."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.attention import Heads
from mstar.layers.mlp import MLP
from mstar.layers.norm import RMSNorm
from mstar.layers.rotary import Rotation, rotary_frequencies
from mstar.layers.vocabulary import Vocabulary
from mstar.layers.weights import Weights
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.cache import Cache, Decode, Prefill


class Block:
    def __init__(
        self, shape: Architecture, weights: Weights, index: int, heads: Heads, tp: CommGroup
    ) -> None:
        self.index = index
        self.heads = heads
        name, hidden, eps = f"model.layers.{index}", shape.hidden_size, shape.rms_norm_eps
        q, k, v, o = (f"{name}.self_attn.{part}_proj" for part in "qkvo")
        self.attention_norm = RMSNorm(weights, f"{name}.input_layernorm", hidden, eps)
        self.qkv = heads.load_projection(weights, hidden, q, k, v, bias=shape.qkv_bias)
        self.head_norms = [
            RMSNorm(weights, f"{name}.self_attn.{part}_norm", shape.head_dim, eps)
            for part in ("qk" if shape.model_type == "qwen3" else "")
        ]
        self.output = heads.load_output(weights, hidden, o, bias=shape.output_bias)
        self.mlp_norm = RMSNorm(weights, f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = MLP(weights, f"{name}.mlp", hidden, shape.intermediate_size, tp, bias=shape.mlp_bias)

    def __call__(self, x: Tensor, rotate: Rotation, attend: Prefill | Decode) -> Tensor:
        q, k, v = self.heads.split(self.qkv(self.attention_norm(x)))
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        x = self.output(attend(self.index, rotate(q), rotate(k), v)).add_(x)
        return self.mlp(self.mlp_norm(x)).add_(x)


class Transformer:
    def __init__(self, shape: Architecture, weights: Weights, tp: CommGroup, sp: CommGroup) -> None:
        self.sp = sp
        self.device, self.dtype = weights.device, weights.dtype
        self.heads = Heads(
            shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim, tp, sp, self.device
        )
        self.frequencies = scaled_frequencies(shape)
        self.blocks = [Block(shape, weights, at, self.heads, tp) for at in range(shape.num_hidden_layers)]
        self.norm = RMSNorm(weights, "model.norm", shape.hidden_size, shape.rms_norm_eps)
        table = shape.vocab_size, shape.hidden_size, tp
        self.embedding = self.head = Vocabulary(weights, "model.embed_tokens", *table)
        # A stored head outranks tie_word_embeddings, as in transformers, though it is mostly a copy.
        if "lm_head.weight" in weights or not shape.tie_word_embeddings:
            head = Vocabulary(weights, "lm_head", *table)
            self.head = self.embedding if torch.equal(head.weight, self.embedding.weight) else head

    def new_cache(self, capacity: int) -> Cache:
        return Cache(len(self.blocks), self.heads, capacity, self.device, self.dtype)

    def prefill(self, cache: Cache, tokens: Sequence[int]) -> Tensor:
        """Read more of a prompt. Returns its last token's state, as [1, hidden], on every rank."""
        attend = Prefill(self.heads, self.sp, cache, len(tokens))
        x = self._forward(tokens[attend.own.start : attend.own.stop], attend)
        holder = min(len(tokens), self.sp.world_size) - 1
        return self.sp.broadcast(x[-1:] if self.sp.rank == holder else x.new_empty(1, x.size(1)), holder)

    def decode(self, caches: Sequence[Cache], tokens: Sequence[int]) -> Tensor:
        """Add a token to each cache. Returns their states, as [requests, hidden]."""
        return self._forward(tokens, Decode(self.heads, self.sp, caches))

    def logits(self, x: Tensor) -> Tensor:
        """A collective of the TP group alone."""
        return self.head.logits(self.norm(x))

    def _forward(self, tokens: Sequence[int], attend: Prefill | Decode) -> Tensor:
        positions = torch.tensor(attend.positions, dtype=torch.float32, device="cpu")
        rotate = Rotation(torch.outer(positions, self.frequencies), self.device, self.dtype)
        x = self.embedding.embed(torch.tensor(tokens, dtype=torch.long, device=self.device))
        for block in self.blocks:
            x = block(x, rotate, attend)
        return x


def scaled_frequencies(shape: Architecture) -> Tensor:
    rope = shape.rope
    plain = rotary_frequencies(shape.head_dim, rope.rope_theta)
    if rope.rope_type == "default":
        return plain
    slowed = plain / rope.factor
    if rope.rope_type == "linear":
        return slowed
    # llama3: pairs that turn often within the original context keep their speed, and slow ones are slowed.
    turns = plain * (rope.original_max_position_embeddings / math.tau)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(slowed, plain, kept.clamp_(0, 1))
