"""A checkpoint's `quantization_config`: FP8 as NVIDIA's ModelOpt writes it, and when to multiply in FP8."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mstar.config import ConfigError


class StepPolicy(NamedTuple):
    """How many of the first and the last steps run on widened weights. The defaults are NVIDIA's."""

    first: int = 3
    last: int = 3
    widens_overlap: bool = True  # for a step that is among both

    def allows_products(self, index: int, steps: int) -> bool:
        is_first, is_last = index < self.first, index >= steps - self.last
        return steps == 1 or (not self.widens_overlap if is_first and is_last else not (is_first or is_last))


def read_step_policy(config: Mapping[str, Any], file: Path) -> StepPolicy | None:
    """Return None for a checkpoint that is not quantised, and raise `ConfigError` for any kind but FP8."""
    if not (stated := config.get("quantization_config")):
        return None
    try:
        method, kind = stated.get("quant_method"), stated.get("quant_algo") or stated.get("quant_type")
        if (method, kind) != ("modelopt", "FP8"):
            named = " ".join(str(each) for each in (method, kind) if each)
            raise ConfigError(
                f"checkpoint: {file} has a quantization_config for {named}, and of quantised checkpoints "
                "only ModelOpt's FP8 is served; use the bfloat16 one, with `quantization: fp8` if you like"
            )
        if not (policy := (stated.get("runtime") or {}).get("diffusion_step_policy")):
            return StepPolicy(0, 0)
        counts = (int(policy[end]["count"]) for end in ("first_steps", "last_steps"))
        return StepPolicy(next(counts), next(counts), policy.get("overlap") != "native")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(
            f"checkpoint: the quantization_config of {file} cannot be read: {error!r}"
        ) from None
