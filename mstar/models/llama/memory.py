"""Llama's `MemoryModel`, from the profile that `node.probe` measures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mstar.config import ConfigError
from mstar.mesh.shards import check_heads
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.options import Options
from mstar.models.measuring.profile import Factors, Profile, step_factors
from mstar.models.memory import PLANNED_PROMPT_TOKENS, MemoryModel, Place, Places, ShapeFlags, Usage


class Tokens(int):
    """The tokens of the prompt and the longest reply."""

    def __str__(self) -> str:
        return f"a prompt and reply of {int(self)} tokens"


@dataclass(frozen=True, eq=False)
class LlamaMemory(MemoryModel[Any, Tokens]):
    architecture: Architecture
    options: Options
    profile: Profile
    default_reply: int

    param = "max_tokens"

    @property
    def _longest(self) -> int:
        return min(self.architecture.max_position_embeddings, self.options.kv_cache_tokens)

    def shape_of(self, job: Any) -> Tokens:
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
        check_heads("LLM", place.tp_size, place.sp_size, self.architecture.num_attention_heads)
        factors = prefill_factors(place, self.architecture, min(shape, self.options.prefill_tokens), shape)
        cache, prefill, logits = (
            self.profile.estimate(name, factors) for name in ("kv", "prefill", "logits")
        )
        # In a batch the logits of all requests are there at once, so they count as held.
        return Usage({"kv": cache}, {"activations": max(prefill, logits)}, logits)


def prefill_factors(place: Place, architecture: Architecture, chunk: int, context: int) -> Factors:
    return step_factors(place, architecture.heads, chunk) | {"context": context, "has_tp": place.tp_size > 1}
