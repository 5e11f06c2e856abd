"""`Trial`: a small run at the start, by which a pipeline shows what it can be trusted with."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mstar.distributed.torch_private import tree_leaves, tree_map_only
from mstar.models.pipeline.interface import Interface
from mstar.models.pipeline.record import is_alike
from mstar.models.pipeline.run import Call, Run

SMALL = {"width": 256, "height": 256, "num_frames": 9}
# Multistep schedulers need a few steps, and a strength below 1 would drop some.
SHORT = {"num_inference_steps": 4, "strength": 1.0}
# The share by which the denoiser's outputs may differ, by the bytes of its dtype.
ROUNDING = {2: 0.1, 4: 1e-3}

Start = Callable[[Mapping[str, Any], Sequence[Any]], Run]  # from the arguments and a record


def arguments_to_try(interface: Interface) -> list[dict[str, Any]]:
    """List calls, the cheapest first. Some pipelines take only their own size, or need a picture unsaid."""
    picture = Image.radial_gradient("L").convert("RGB")
    prompt = {"prompt": "a red kite above a grey sea"} if interface.takes_prompt else {}
    calls = [
        {name: value for name, value in (SHORT | size).items() if name in interface.parameters}
        | prompt
        | dict.fromkeys(inputs, picture)
        for size in (SMALL, {})
        for inputs in (interface.needed_inputs, interface.inputs[:1] + interface.needed_inputs)
    ]
    return [call for at, call in enumerate(calls) if call not in calls[:at]]


class Trial:
    def __init__(self, start: Start, arguments: Mapping[str, Any], dtype: torch.dtype) -> None:
        self._start, self._arguments, self._rounding = start, arguments, ROUNDING[dtype.itemsize]
        self._record: list[Any] = []
        self._outputs: list[Tensor] = []
        self._fault: str | None = None
        run = start(arguments, ())
        while call := run.advance():
            self._outputs.append(_numbers_in(call.output))
            try:
                self._record.append(tree_map_only(Tensor, Tensor.clone, call.entry()))
            except TypeError as error:
                self._fault = str(error)
        if not self._outputs:
            raise TypeError("it never calls its transformer or its unet")
        self.result = run.result

    def why_it_cannot_resume(self) -> str | None:
        """Resume at the last call, which must then be asked and must answer as it did."""
        if self._fault:
            return self._fault
        last = len(self._record) - 1
        call = self._first_computed(self._record[:last])
        if not call or call.number != last or not is_alike(call.signature, self._record[last][0]):
            return "the same seed does not lead it through the same calls"
        return None if self._is_as_before(call) else "its denoiser keeps state from one call to the next"

    def begins_as_before(self) -> bool:
        """Whether the first call still gives what it gave, after a change to the denoiser."""
        call = self._first_computed(())
        return bool(call and self._is_as_before(call))

    def _first_computed(self, record: Sequence[Any]) -> Call | None:
        with contextlib.closing(self._start(self._arguments, record)) as run:
            return run.advance()

    def _is_as_before(self, call: Call) -> bool:
        now, before = _numbers_in(call.output), self._outputs[call.number]
        return now.shape == before.shape and bool((now - before).norm() <= self._rounding * before.norm())


def _numbers_in(output: object) -> Tensor:
    tensors = [each.flatten().float() for each in tree_leaves(output) if isinstance(each, Tensor)]
    return torch.cat(tensors) if tensors else torch.zeros(0)
