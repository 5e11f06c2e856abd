"""Running the conductor's steps on a rank's nodes."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mstar.mesh import Ranks
from mstar.models import Call, Node, Refused, RequestState
from mstar.models.node import STEP_MARK
from mstar.protocol.ranks import (
    OUT_OF_MEMORY,
    WARM_UP,
    BackgroundDone,
    Deferred,
    Done,
    Outcome,
    OutOfMemory,
    Refusal,
    Report,
    RunStep,
    Value,
)
from mstar.refusal import status_of_failure
from mstar.storage.objects import Objects
from mstar.worker.failures import describe_failure, is_out_of_memory
from mstar.worker.tensors import TensorCodec

log = logging.getLogger("mstar.steps")


class StepRunner:
    def __init__(
        self,
        nodes: Mapping[str, Node],
        rank: int,
        folder: Path,
        objects: Objects,
        report: Callable[[Report], None],
        count_collectives: Callable[[], dict[Ranks, int]] = dict,
    ) -> None:
        self._rank = rank
        self._count_collectives = count_collectives
        self._nodes = nodes
        self._report = report
        self._codec = TensorCodec(rank, objects, report)
        self._states: dict[int, dict[str, RequestState]] = defaultdict(
            lambda: defaultdict(lambda: RequestState(rank, folder))
        )
        self._futures: dict[int, list[Future[Any]]] = defaultdict(list)
        self._released: set[int] = set()

    @property
    def requests_held(self) -> int:
        return len(self._states)

    def batched_methods(self) -> list[tuple[str, str]]:
        return [
            (name, method)
            for name, node in self._nodes.items()
            for method in dir(type(node))
            if getattr(getattr(type(node), method, None), STEP_MARK, None) is True
        ]

    def run(self, step: RunStep) -> None:
        node, collectives = self._nodes[step.node], self._count_collectives()
        try:
            results = self._call(node, step)
            if node.context.device.type != "cpu":  # the reply means that the device has finished
                torch.accelerator.synchronize(node.context.device)
            outcomes = [self._outcome(result, node.context.is_first) for result in results]
        except Exception as error:
            must_fit = step.is_canary or step.method == WARM_UP
            if must_fit or not is_out_of_memory(error) or self._count_collectives() != collectives:
                raise
            self._report(self._out_of_memory(step, error, collectives))
            return
        self._report(
            Done(step.id, outcomes, self._hold_state(step), self._count_collectives() != collectives)
        )
        for index, ((request, _), result) in enumerate(zip(step.calls, results, strict=True)):
            if isinstance(result, Future):
                self._futures[request].append(result)
                if node.context.is_first:
                    result.add_done_callback(partial(self._report_background, step.id, index))

    def release(self, request: int) -> None:
        self._released.add(request)
        for future in self._futures[request]:
            future.cancel()

    def drop_released(self) -> None:
        """Free the state of ended requests, each once its background work no longer uses it."""
        for request in list(self._released):
            if all(future.done() for future in self._futures[request]):
                self._released.remove(request)
                del self._futures[request]
                for state in self._states.pop(request, {}).values():
                    state.cleanup.close()

    def _hold_state(self, step: RunStep) -> list[bool]:
        states = (self._states.get(request, {}).get(step.node) for request, _ in step.calls)
        return [state is not None and not state.is_unused for state in states]

    def _out_of_memory(self, step: RunStep, error: Exception, collectives: dict[Ranks, int]) -> OutOfMemory:
        failed = describe_failure(error, step.id)
        message = f"rank {self._rank} ran out of memory in {step.node}.{step.method}: {failed.message}"
        log.error("%s", message)
        outcomes: list[Outcome] = [Refusal(message, None, 500, OUT_OF_MEMORY)] * len(step.calls)
        return OutOfMemory(Done(step.id, outcomes, self._hold_state(step)), failed, collectives)

    def _call(self, node: Node, step: RunStep) -> list[object]:
        if step.method == WARM_UP:
            node.warm_up()
            return [None]
        method = getattr(node, step.method, None)
        is_batched = getattr(method, STEP_MARK, None)
        if method is None or is_batched is None:
            return [Refused(f"the node {step.node} has no method {step.method} marked as a step", status=500)]
        calls = [
            Call(self._states[request][step.node], self._codec.unpack(args)) for request, args in step.calls
        ]
        try:
            results = list(method(calls)) if is_batched else [method(calls[0].state, **calls[0].args)]
        except Refused as refusal:
            return [refusal] * len(calls)
        if len(results) != len(calls):
            raise ValueError(f"the batched step returned {len(results)} results for {len(calls)} calls")
        return results

    def _report_background(self, step: int, index: int, future: Future[Any]) -> None:
        outcome: Value | Refusal
        try:
            outcome = Value(self._codec.pack(future.result()))
        except Refused as refusal:
            outcome = _refusal(refusal)
        except CancelledError:
            outcome = _refusal(Refused("the work was cancelled", status=500))
        except Exception as error:  # no collective was involved, so the request fails alone
            log.exception("background work failed")
            outcome = _refusal(Refused(f"{type(error).__name__}: {error}", status=status_of_failure(error)))
        self._report(BackgroundDone(step, index, outcome))

    def _outcome(self, result: object, is_first: bool) -> Outcome:
        if isinstance(result, Refused):
            return _refusal(result)
        if not is_first:
            return Value(b"")
        return Deferred() if isinstance(result, Future) else Value(self._codec.pack(result))


def _refusal(refused: Refused) -> Refusal:
    return Refusal(refused.message, refused.param, refused.status, refused.code)
