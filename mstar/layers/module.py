"""`Layer`, the `nn.Module` base class of the layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

PARAMETERS = ("weight", "bias", "scales", "input_scale")


class Registered:
    """Declares a parameter or a submodule in a class body, as in `weight: Tensor = registered()`.

    `nn.Module` finds these only after the normal lookup has raised an AttributeError, which makes a
    read several times slower. That adds up over the hundreds of reads in one decoded token.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        if (found := module._modules.get(self.name)) is not None:
            return found
        if self.name in module._parameters:
            return module._parameters[self.name]
        return nn.Module.__getattr__(module, self.name)


def registered() -> Any:
    return Registered()


class Layer(nn.Module):
    """A module for inference that returns one tensor.

    A plain tensor assigned to one of `PARAMETERS` becomes a parameter that needs no gradient and shares
    the tensor's memory and strides.
    """

    __call__: Callable[..., Tensor]  # nn.Module declares Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PARAMETERS and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        super().__setattr__(name, value)
