"""The guardrail: a safety checker for prompts and frames, on the rank of `vae_decoder`."""

import contextlib
import pkgutil
from collections.abc import Iterator

import numpy as np
import torch

from mstar.config import ConfigError
from mstar.models.cosmos3.media import Frames
from mstar.models.cosmos3.options import OPT_OUT


class Guardrail:
    """A class with `check_text_safety(str) -> bool` and `check_video_safety(frames) -> frames | None`."""

    def __init__(self, checker: str, device: torch.device) -> None:
        self._device = device
        try:
            self._checker = pkgutil.resolve_name(checker)()
            self._check_text = self._checker.check_text_safety
            self._check_frames = self._checker.check_video_safety
        except Exception as error:
            raise ConfigError(
                f"model_kwargs.enable_guardrail: the guardrail {checker} did not load "
                f"({type(error).__name__}: {error}). Either mend that, or {OPT_OUT}."
            ) from error

    def allows(self, prompt: str) -> bool:
        with self._on_device():
            return bool(self._check_text(prompt))

    def filter(self, frames: Frames) -> Frames | None:
        """The frames to publish, perhaps with faces blurred, or None where they are blocked."""
        with self._on_device():
            checked = self._check_frames(frames)
        return None if checked is None else np.asarray(checked, np.uint8)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """Its weights are offloaded to the CPU between checks, to leave device memory to the transformer."""
        move = getattr(self._checker, "to", lambda device: None)
        move(self._device)
        try:
            yield
        finally:
            move("cpu")
