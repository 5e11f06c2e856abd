"""`Interface`: what a stock pipeline is made of and what its `__call__` takes, as plain values."""

from typing import Literal

from pydantic import BaseModel


class Parameter(BaseModel):
    kind: str  # "float", "int", "bool" or "str"
    default: bool | int | float | str | None = None


class Component(BaseModel):
    """A part that has weights."""

    folder: str
    stem: str
    class_name: str
    is_denoiser: bool
    axes: list[str]  # those of the mesh for which diffusers gives it a plan
    heads: list[int]  # the counts that TP must divide


class Interface(BaseModel):
    class_name: str
    components: dict[str, Component]
    parameters: dict[str, Parameter]  # the numbers, switches and texts
    own_names: dict[str, str]  # what `__call__` calls a parameter that has our name there
    takes_prompt: bool
    takes_generator: bool
    inputs: list[str]  # of `image` and `last_image`
    needed_inputs: list[str]
    size: tuple[int, int] | None = None  # where it has only one

    @property
    def modality(self) -> Literal["image", "video"]:
        return "video" if "num_frames" in self.parameters else "image"

    @property
    def follows_picture(self) -> bool:
        """Whether its size can be chosen only by resizing its picture."""
        return bool(self.inputs) and "width" not in self.parameters

    @property
    def denoisers(self) -> dict[str, Component]:
        return {name: each for name, each in self.components.items() if each.is_denoiser}
