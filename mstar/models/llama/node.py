"""The node `LLM`. Its first rank samples each token, and the flow sends that token to every rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mstar.layers.weights import Weights
from mstar.models import Call, Node, NodeContext, RequestState, batched_step, step
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.sampling import Sampling, sample
from mstar.models.llama.transformer import Transformer


class LLM(Node):
    weight_files = ("model.safetensors", "model-*.safetensors")
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint
        if context.device.type == "cuda":
            # cuDNN builds a plan for each shape, and every decode step has a new length.
            torch.backends.cuda.enable_cudnn_sdp(False)
        architecture = Architecture.read(context.checkpoint)
        weights = Weights(
            context.checkpoint, architecture.weights_stem, context.device, context.dtype, context.advance
        )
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
