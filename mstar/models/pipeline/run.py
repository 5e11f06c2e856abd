"""`Run`: one call of a stock pipeline, which pauses after each call of its denoiser.

It is a greenlet, so that it stays on the rank's one thread, with that thread's device, kernels' caches and
stack dumps. To resume, the pipeline is called again from its start with the same seed, and its denoiser is
answered from the record for as long as it is asked what it was asked before.
"""

import copy
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from diffusers import ConfigMixin
from greenlet import greenlet

from mstar.models.node import NodeContext
from mstar.models.pipeline.record import is_alike, pack, signature_of, unpack

log = logging.getLogger("mstar.pipeline")

CURRENT: ContextVar["Run"] = ContextVar("run")  # each greenlet has its own


class Call(NamedTuple):
    """A call of the denoiser that has just been computed."""

    number: int  # from 0, counting those that were answered from the record
    signature: list[float]  # of its inputs
    output: Any

    def entry(self) -> list[Any]:
        """Return what the record keeps of it."""
        return [self.signature, pack(self.output)]


class Progress:
    """Stands for the pipeline's progress bar, which alone knows how many timesteps there are."""

    def __init__(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> None:
        self._items = list(iterable) if iterable is not None else []
        self.total, self.n, self.calls = total or len(self._items), 0, 0

    @property
    def share(self) -> float:
        """A timestep may take any number of calls, and decoding counts as one more."""
        return min(self.n + self.calls / (self.calls + 1), self.total + 0.5) / (self.total + 1)

    def update(self, n: int = 1) -> None:
        self.n, self.calls = self.n + n, 0

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None  # such as set_description


def pause_after_calls(denoiser: torch.nn.Module) -> None:
    forward = denoiser.forward

    @functools.wraps(forward)  # pipelines inspect its signature
    def pausing(*args: Any, **kwargs: Any) -> Any:
        return CURRENT.get().on_call(forward, args, kwargs)

    denoiser.forward = pausing


class Run:
    def __init__(
        self,
        pipe: Any,
        context: NodeContext,
        arguments: Mapping[str, Any],
        seed: int,
        record: Sequence[Any] = (),
    ) -> None:
        self.result: Any = None
        self.progress = Progress()
        self.is_in_denoiser = False
        self.has_met_nan = False  # since the last call of the denoiser, where pixels are made
        self._context, self._seed, self._calls = context, seed, 0
        self._record = list(reversed(record))
        # A pipeline keeps the state of its call in itself, its schedulers and its guiders.
        own = copy.copy(pipe)
        stateful = {
            name: each
            for name, each in pipe.components.items()
            if isinstance(each, ConfigMixin) and not isinstance(each, torch.nn.Module)
        }
        vars(own).update(copy.deepcopy(stateful), progress_bar=self._new_progress)
        self._greenlet = greenlet(lambda: self._call(own, arguments))

    def advance(self) -> Call | None:
        """Go on until the denoiser has computed once more. Returns None once there is a `result`."""
        call: Call | None = self._greenlet.switch()
        return call

    def close(self) -> None:
        self._greenlet.throw()

    def on_call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, number, device = signature_of([args, kwargs]), self._calls, self._context.device
        self._calls += 1
        self.progress.calls += 1
        if self._record:
            recorded, answer = self._record.pop()
            if self._on_all_ranks(is_alike(signature, recorded)):
                self.has_met_nan = False
                return unpack(answer, device)
            log.warning("call %d of the denoiser is not what it was, so it goes on from there", number + 1)
            self._record.clear()
        self.is_in_denoiser = True
        output = forward(*args, **kwargs)
        self.is_in_denoiser = self.has_met_nan = False
        # Other runs take their turns here, and must neither see nor change this one's global state.
        devices = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            torch.autocast(device.type, enabled=False),
        ):
            cast(greenlet, self._greenlet.parent).switch(Call(number, signature, output))
        return output

    def _call(self, pipe: Any, arguments: Mapping[str, Any]) -> None:
        CURRENT.set(self)
        torch.manual_seed(self._seed)  # for whatever does not use its generator
        # numpy reports a NaN as it is cast to a pixel, which would be black.
        with np.errstate(invalid="call", call=lambda *_: setattr(self, "has_met_nan", True)):
            self.result = pipe(**arguments)

    def _new_progress(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> Progress:
        self.progress = Progress(iterable, total)
        return self.progress

    def _on_all_ranks(self, holds: bool) -> bool:
        """One rank that computed alone would wait for the others for ever."""
        failures = torch.tensor([float(not holds)])
        return not self._context.sp.all_reduce(self._context.tp.all_reduce(failures)).item()
