"""The training loop of both models."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn


def fit(model: nn.Module, next_loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Matrices learn by Muon, which gets further than Adam in the few steps that a CPU has time for."""
    parameters = list(model.parameters())
    matrices = [each for each in parameters if each.ndim == 2]
    optimizers = (
        torch.optim.Muon(matrices, rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([each for each in parameters if each.ndim != 2], rate),
    )
    began, recent = time.monotonic(), []
    for step in range(1, steps + 1):
        (loss := next_loss()).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(step / 50, 1 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
        recent.append(loss.item())
        if step % max(1, steps // 20) == 0:
            print(
                f"step {step}: loss {sum(recent) / len(recent):.5f}, {time.monotonic() - began:.0f} s",
                flush=True,
            )
            recent.clear()
