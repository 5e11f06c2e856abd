"""`CompiledBlock`: a model's repeated block as one graph, made at start-up and cached on disk."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mstar.distributed import torch_private
from mstar.distributed.custom_ops import dry_run
from mstar.layers.compile_cache import prepare_cache

log = logging.getLogger("mstar.compile")

# The compiler takes lengths of 0 and 1 for constants, so each would need a graph of its own.
SHORTEST = 2
# The length for which kernels are tuned, and split among a CPU's threads.
TYPICAL = 4096
SETTINGS = {
    "compile_threads": 1,  # or every rank keeps a pool of processes, for a dozen kernels
    "cpp_cache_precompile_headers": False,  # a killed rank could leave half of one, outside the cache
}


class CompiledBlock:
    """`function(block, *tensors)`, for all blocks of one shape and any first dimension of each tensor.

    The constructor compiles it on `examples` and needs no peer, so no collective waits for a compiler.
    A call never compiles: what the graph does not cover runs eagerly, with the same collectives.
    """

    def __init__(
        self, function: Callable[..., Tensor], block: nn.Module, examples: Sequence[Tensor], cache: Path
    ) -> None:
        self._function, self._name = function, type(block).__name__
        self._has_warned = False
        folder, began = prepare_cache(cache), time.monotonic()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
        log.info("compiling %s", self._name)
        hits = torch_private.compiler_cache_hits()
        try:
            self._graph = _compile(function, block, examples)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise RuntimeError(
                f"model_kwargs.compile: torch could not compile {self._name} "
                f"with the cache in {folder}: {cause}"
            ) from error
        how = "came from the cache" if torch_private.compiler_cache_hits() > hits else "was compiled"
        log.info("%s %s in %.1f s", self._name, how, time.monotonic() - began)

    def __call__(self, block: nn.Module, *tensors: Tensor) -> Tensor:
        if all(x.size(0) >= SHORTEST for x in tensors):
            with torch.compiler.set_stance("eager_on_recompile"):
                result: Tensor | None = self._graph(block, *map(_plain, tensors))
            if result is not None:
                return result
            if not self._has_warned:
                self._has_warned = True
                shapes = [list(x.shape) for x in tensors]
                log.warning("%s runs uncompiled where its graph does not fit, as for %s", self._name, shapes)
        return self._function(block, *tensors)


@torch.inference_mode()  # as steps run
def _compile(
    function: Callable[..., Tensor], block: nn.Module, examples: Sequence[Tensor]
) -> Callable[..., Any]:
    """Compile `function` into one that returns None where it is not run as a graph."""

    def traced(block: nn.Module, *tensors: Tensor) -> Tensor | None:
        return function(block, *tensors) if torch.compiler.is_dynamo_compiling() else None

    traced.__code__ = traced.__code__.replace()  # torch keeps graphs by code object, and only a few for each
    examples = [_plain(example.clone()) for example in examples]
    for example in examples:
        torch_private.mark_dynamic(example, 0, TYPICAL)
    with torch_private.compiler_settings(**SETTINGS), dry_run():
        graph = torch.compile(traced, fullgraph=True, dynamic=False)
        if graph(block, *examples) is None:
            raise RuntimeError("its compiler is turned off, as by TORCHDYNAMO_DISABLE")
    return graph


def _plain(x: Tensor) -> Tensor:
    """With the usual strides. A graph checks even those of dimensions of length 1, which mean nothing."""
    return x.contiguous().view(-1).view(x.shape)
