"""Llama's `MemoryModel`. A test holds its formulas to runs on the meta device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mstar.config import ConfigError
from mstar.mesh import HeadShare, share
from mstar.mesh.shards import check_heads
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.options import Options
from mstar.models.memory import PLANNED_PROMPT_TOKENS, MemoryModel, Places, ShapeFlags, Usage

if TYPE_CHECKING:
    from mstar.models.llama.flow import TextJob


class Tokens(int):
    """Of the prompt and the longest reply."""

    def __str__(self) -> str:
        return f"a prompt and reply of {int(self)} tokens"


@dataclass(frozen=True, eq=False)
class LlamaMemory(MemoryModel["TextJob", Tokens]):
    architecture: Architecture
    options: Options
    itemsize: int
    default_reply: int

    param = "max_tokens"

    @property
    def _longest(self) -> int:
        return min(self.architecture.max_position_embeddings, self.options.kv_cache_tokens)

    def shape_of(self, job: "TextJob") -> Tokens:
        return Tokens(job.capacity)

    def planned_shape(self, flags: ShapeFlags) -> Tokens:
        if flags != ShapeFlags(tokens=flags.tokens):
            raise ConfigError("--size, --frames and their like are for pictures; size a text with --tokens")
        return Tokens(flags.tokens or min(self._longest, PLANNED_PROMPT_TOKENS + self.default_reply))

    def series(self, like: Tokens) -> Sequence[Sequence[Tokens]]:
        step = max(1, self._longest // 1024)
        return [[*map(Tokens, range(step, self._longest, step)), Tokens(self._longest)]]

    def is_within_limits(self, shape: Tokens) -> bool:
        return shape <= self._longest

    def nodes_of(self, shape: Tokens) -> list[str]:
        return ["LLM"]

    def usage(self, shape: Tokens, places: Places, room: int | None) -> Usage:
        if not (place := places.get("LLM")):
            return Usage()
        model = self.architecture
        check_heads("LLM", place.tp_size, place.sp_size, model.num_attention_heads)
        whole = HeadShare.whole(model.num_attention_heads, model.num_key_value_heads)
        projected = whole.part(place.tp_size, place.tp_rank)
        own = projected.part(place.sp_size, place.sp_rank)
        cache = 2 * model.num_hidden_layers * len(own.kv) * model.head_dim * shape

        chunk = min(shape, self.options.prefill_tokens)
        tokens = len(share(range(chunk), place.sp_size, place.sp_rank))
        q, kv = (tokens * len(heads) * model.head_dim for heads in (projected.queries, projected.kv))
        columns = len(share(range(model.intermediate_size), place.tp_size, place.tp_rank))
        # The last chunk reads all keys and values, repeated for each query head. Its kernel widens the mask.
        attention = 2 * len(own.queries) * model.head_dim * shape + chunk * shape + 2 * q
        layer = tokens * model.hidden_size + 2 * q + 3 * kv
        prefill = layer + max(attention, tokens * (2 * model.hidden_size + 3 * columns))
        logits = (3 if place.tp_size > 1 else 1) * model.vocab_size * self.itemsize
        # In a batch the logits of all requests are there at once, so they count as held.
        activations = max(prefill * self.itemsize + chunk * shape, logits)
        return Usage({"kv": cache * self.itemsize}, {"activations": activations}, logits)
