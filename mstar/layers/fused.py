"""Faster paths for accelerators, each of which must first agree with its plain path on this device."""

import contextlib
import functools
import logging
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

log = logging.getLogger("mstar.kernels")

F = TypeVar("F", bound=Callable[..., Tensor])
Function = Callable[..., Tensor]

# The share of a result's norm by which rounding may change it, by the bytes of its dtype.
ROUNDING = {1: 0.02, 2: 0.02, 4: 1e-4, 8: 1e-4}


class Paths(NamedTuple):
    plain: Function
    faster: Function | None  # None for the Triton kernel of the same name
    tolerance: float | None


PATHS: dict[str, Paths] = {}
ACTIVE: dict[str, Function] = {}  # what runs in place of each plain path


def fusable(faster: Function | None = None, tolerance: float | None = None) -> Callable[[F], F]:
    """Mark a plain path. Its first argument is a tensor, which either path may overwrite."""

    def mark(plain: F) -> F:
        name = plain.__name__
        PATHS[name] = Paths(plain, faster, tolerance)

        @functools.wraps(plain)
        def run(x: Tensor, *args: Any) -> Tensor:
            if is_dynamo_compiling() or name not in ACTIVE or not x.numel():  # a compiler fuses by itself
                return plain(x, *args)
            return ACTIVE[name](x, *args)

        return cast(F, run)

    return mark


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Around a warm-up: compare the paths on its real tensors. Those that agree stay on afterwards."""
    trials = {name: _Trial(name, paths) for name, paths in PATHS.items()}
    ACTIVE.update(trials)
    try:
        yield
    finally:
        ACTIVE.clear()
    ACTIVE.update({name: each.faster for name, each in trials.items() if each.faster and not each.has_failed})
    log.info("fused kernels: %s", ", ".join(ACTIVE) or "none")


def check_agreement(got: Tensor, expected: Tensor, tolerance: float | None = None) -> None:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise ArithmeticError(f"it gives {got.dtype} {list(got.shape)}")
    error, size = float((got.float() - expected.float()).norm()), float(expected.float().norm())
    if not error <= (tolerance or ROUNDING[got.dtype.itemsize]) * size:
        raise ArithmeticError(f"it differs from the plain path by {error:.3g} in {size:.3g}")


class _Trial:
    def __init__(self, name: str, paths: Paths) -> None:
        self.faster: Function | None = None
        self.has_failed = False
        self._name, self._paths, self._seen = name, paths, set[str]()

    def __call__(self, x: Tensor, *args: Any) -> Tensor:
        kinds = [
            (each.shape[1:], each.dtype) if isinstance(each, Tensor) else type(each) for each in (x, *args)
        ]
        if self.has_failed or repr(kinds) in self._seen:
            return self._paths.plain(x, *args)
        self._seen.add(repr(kinds))
        copy = x.new_empty_strided(x.shape, x.stride()).copy_(x)
        expected = self._paths.plain(x, *args)
        try:
            self.faster = self._paths.faster or pkgutil.resolve_name(
                f"mstar.layers.triton_kernels:{self._name}"
            )
            check_agreement(self.faster(copy, *args), expected, self._paths.tolerance)
        except Exception as error:  # such as no Triton, no C compiler, or a device that it does not know
            self.has_failed = True
            cause = str(error).strip().partition("\n")[0]
            log.warning("the fused %s steps aside, and the plain one runs: %s", self._name, cause)
        return expected
