"""The node `LLM`. Its first rank samples each token, and the flow sends that token to every rank."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mstar.models import Call, Node, NodeContext, RequestState, batched_step, step
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.memory import prefill_factors
from mstar.models.llama.model import Llama
from mstar.models.llama.sampling import Sampling, sample
from mstar.models.llama.transformer import Transformer
from mstar.models.loading import open_transformer
from mstar.models.measuring.rank import MetaRank, Reading, probe_weights, probed_meshes
from mstar.models.measuring.samples import Samples
from mstar.models.memory import Place

PREFILL_TERMS = (
    "own_tokens",
    "own_tokens columns",
    "own_tokens heads",
    "context own_heads",
    "context tokens",
)


class LLM(Node):
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint
        if context.device.type == "cuda":
            # cuDNN builds a plan for each shape, and every decode step has a new length.
            torch.backends.cuda.enable_cudnn_sdp(False)
        architecture = Architecture.read(context.checkpoint)
        weights = open_transformer(context, "", architecture.weights_stem)
        self.transformer = Transformer(weights, architecture, context.tp, context.sp)

    def warm_up(self) -> None:
        cache = self.transformer.new_cache(9)
        self.transformer.prefill(cache, [0] * 8)
        self._sample(self.transformer.decode([cache], [0]), [{"temperature": 1, "top_p": 0.5}])

    @step
    def prefill(
        self, state: RequestState, tokens: list[int], capacity: int, sampling: dict[str, Any] | None
    ) -> int | None:
        """Prefill one chunk of the prompt. The last chunk has `sampling`, and returns the first token."""
        if "cache" not in state:
            state["cache"] = self.transformer.new_cache(capacity)
            state.cleanup.callback(state.pop, "cache")
        state.setdefault("seen", set()).update(tokens)
        last = self.transformer.prefill(state["cache"], tokens)
        return None if sampling is None else self._sample(last, [sampling | {"seen": state["seen"]}])[0]

    @batched_step
    def decode(self, calls: Sequence[Call]) -> list[int | None]:
        """Each call brings its request's latest `token` and a `sampling`, and gets the next token."""
        caches, tokens = [call.state["cache"] for call in calls], [call.args["token"] for call in calls]
        for call in calls:
            call.state["seen"].add(call.args["token"])
        samplings = [call.args["sampling"] | {"seen": call.state["seen"]} for call in calls]
        return self._sample(self.transformer.decode(caches, tokens), samplings)

    def _sample(self, x: Tensor, samplings: Sequence[dict[str, Any]]) -> list[int | None]:
        if self.context.sp.rank == 0:
            logits = self.transformer.logits(x)
            if self.context.is_first:
                return sample(logits, [Sampling(**sampling) for sampling in samplings])
        return [None] * len(samplings)


def probe(model: Llama, folder: Path, samples: Samples) -> None:
    """Measure the last chunk of a short prompt and of a long one, which reads the whole KV cache."""
    architecture, chunk = model.architecture, model.options.prefill_tokens
    probe_weights(model, folder, architecture.heads, samples)
    for place in (Place(*sizes, 0) for sizes in probed_meshes(architecture.heads)):
        rank = MetaRank(model, folder, place)
        transformer: Transformer = rank.node("LLM").transformer
        for context in chunk, 16 * chunk:
            readings, factors = list[Reading](), prefill_factors(place, architecture, chunk, context)
            rank.new_request()
            with rank.measuring(readings):
                cache = transformer.new_cache(context)
            cache.length = context - chunk
            with rank.measuring(readings):
                last = transformer.prefill(cache, [0] * chunk).clone()
            with rank.measuring(readings):
                transformer.logits(last)
            allocated, prefilled, projected = readings
            samples.add("kv", ["context own_kv_heads"], factors, allocated.held)
            samples.add("prefill", PREFILL_TERMS, factors, prefilled.peak - allocated.held)
            samples.add("logits", ["", "has_tp"], factors, projected.peak - allocated.held)
