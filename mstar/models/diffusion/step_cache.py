"""SeaCache (arXiv 2602.18993) on the ranks: how far the latents have moved, and what stands in for a pass.

`flow.StepGate` decides which steps run. Together they equal diffusers' `SeaCacheConfig()`.
"""

import torch
from torch import Tensor

POWER = 3  # a clean video's power falls with this power of the frequency
TINY = 1e-16


class Residuals:
    """What each pass adds to the *bypass*, the velocity that there would be with no layer at all.

    diffusers keeps the residual of the hidden states. The output projection is linear, so keeping that of
    the velocity gives the same result, and at Nano's widths a snapshot of it is a tenth of the size.
    """

    TENSORS = 4  # for two passes, the latest residual and its change in one step

    def __init__(self, tensors: Tensor) -> None:
        """`tensors` is [tokens, TENSORS, features]."""
        self.tensors = tensors

    def predict(self, which: int, bypass: Tensor, age: int) -> Tensor:
        """Estimate the velocity of a pass that last ran `age` steps ago."""
        latest, slope = self._of(which)
        return bypass + latest + age * slope

    def record(self, which: int, residual: Tensor, age: int | None) -> None:
        """`age` is None the first time that the pass runs."""
        latest, slope = self._of(which)
        if age:
            slope.copy_((residual - latest) / age)
        latest.copy_(residual)

    def _of(self, which: int) -> tuple[Tensor, Tensor]:
        return self.tensors[:, 2 * which], self.tensors[:, 2 * which + 1]


def indicator(latents: Tensor, sigma: float) -> Tensor:
    """Put [channels, frames, height, width] through the Wiener filter that best takes out noise `sigma`."""
    noise = min(max(sigma, 1e-6), 1 - 1e-6)
    axes, signal = (1, 2, 3), 1 - noise
    gain = latents.new_ones(())
    for axis in axes:
        power = 1 / (torch.fft.fftfreq(latents.size(axis), device=latents.device).abs() ** POWER + TINY)
        gain = gain[..., None] * (signal * power / (signal**2 * power + noise**2 + TINY))
    spectrum = torch.fft.rfftn(latents, dim=axes)
    spectrum *= gain[..., : spectrum.size(-1)] / gain.mean()
    filtered: Tensor = torch.fft.irfftn(spectrum, latents.shape[1:], axes)
    return filtered


def relative_change(before: Tensor, after: Tensor) -> float:
    return float((after - before).abs_().mean() / (before.abs().mean() + TINY))
