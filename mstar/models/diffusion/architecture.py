"""`Architecture`: what the framework needs to know of a checkpoint in diffusers' layout."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from mstar.config import ConfigError
from mstar.mesh import HeadShare
from mstar.models.checkpoint import read_json
from mstar.models.diffusion.vae.config import VaeConfig
from mstar.models.quantization import read_step_policy

Part = TypeVar("Part", bound=BaseModel)


class SchedulerConfig(BaseModel):
    """Parse a scheduler's config with this, to refuse what the samplers cannot do."""

    use_dynamic_shifting: Literal[False] = False
    # Each SP rank runs the scheduler on its own tokens, which is exact only for an elementwise update.
    thresholding: Literal[False] = False


@dataclass(frozen=True)
class Architecture(ABC):
    """A family adds a field for each further config that it reads."""

    vae: VaeConfig

    @property
    @abstractmethod
    def heads(self) -> HeadShare:
        """The transformer's attention heads."""

    @property
    @abstractmethod
    def patch_size(self) -> int:
        """The latents along each side of one token."""

    @property
    def size_multiple(self) -> int:
        """What the sides of an output must be multiples of."""
        return self.vae.scale_factor_spatial * self.patch_size

    @property
    def inputs(self) -> list[str]:
        """Of `image`, `video` and `last_image`, those that a request may bring."""
        return ["image"]

    @property
    def needed_inputs(self) -> list[str]:
        """Those of `inputs` that every request must bring."""
        return []


def read_vae(folder: Path) -> VaeConfig:
    return read_part(folder / "vae/config.json", "AutoencoderKLWan", VaeConfig)


def read_part(file: Path, class_name: str, schema: type[Part]) -> Part:
    """Parse one of a pipeline's configs, which must be that of a class whose name begins as `class_name`."""
    content = read_json(file)
    if not (found := str(content.get("_class_name") or class_name)).startswith(class_name):
        raise ConfigError(f"checkpoint: {file} describes a {found}, but this model needs {class_name}")
    read_step_policy(content, file)  # which refuses other kinds than FP8
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"{part}: " for part in first["loc"][:1])
        fault = first["msg"].removeprefix("Value error, ")
        raise ConfigError(f"checkpoint: {file} cannot be served: {field}{fault}") from None
