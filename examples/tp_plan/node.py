"""A stock transformers model, cut by its own TP plan over mstar's groups."""

from typing import NoReturn
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel
from transformers.distributed import DistributedConfig
from transformers.utils.logging import disable_progress_bar

from mstar.models import Node, NodeContext, RequestState, step

disable_progress_bar()


class TPOnly:
    """In place of transformers' `TransformersDeviceMesh`."""

    def __init__(self, tp: DeviceMesh) -> None:
        self.tp = tp

    def get_mesh(self, dims: object) -> DeviceMesh:
        return self.tp

    def get_unit_mesh(self, units: int) -> NoReturn:
        raise NotImplementedError("this model's TP plan cuts the TP group into smaller ones")


class CausalLM(Node):
    weight_files = ("*.safetensors",)

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        tp = context.device_mesh()["tp"]
        plan = DistributedConfig(tp_size=tp.size())
        # Here transformers would choose a device and make a mesh over the whole world, whatever
        # `device_mesh=` says. The rest is its own, and each rank reads only its shards.
        ours = plan, context.device, TPOnly(tp)
        with mock.patch.object(PreTrainedModel, "prepare_distribute_model", return_value=ours):
            self.model = AutoModelForCausalLM.from_pretrained(
                context.checkpoint, dtype=context.dtype, distributed_config=plan
            )

    @step
    def next_token(self, state: RequestState, tokens: list[int]) -> int | None:
        """Runs the tokens that the cache lacks. After a fault, that is all of them. None is an overflow."""
        if "cache" not in state:
            state["cache"] = DynamicCache(config=self.model.config)
        new = torch.tensor([tokens[state["cache"].get_seq_length() :]], device=self.context.device)
        logits = self.model(new, cache=state["cache"], logits_to_keep=1).logits
        peak, token = logits[0, -1].max(0)
        return int(token) if peak.isfinite() else None
