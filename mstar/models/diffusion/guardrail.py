"""`Guardrail`: runs a checker on the rank of `vae_decoder`, and turns whatever happens into a verdict."""

import contextlib
import logging
import pkgutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mstar.config import ConfigError
from mstar.media.writing import Frames
from mstar.models.diffusion.flow import Verdict
from mstar.models.diffusion.options import not_loaded

log = logging.getLogger("mstar.guardrail")


class Guardrail:
    """A checker has `check_text_safety(str) -> bool` and `check_video_safety(frames) -> frames | None`."""

    def __init__(self, checker: str, device: torch.device) -> None:
        self._device = device
        try:
            self._checker = self.load(checker, device)
            self._check_text = self._checker.check_text_safety
            self._check_frames = self._checker.check_video_safety
        except ConfigError:
            raise
        except Exception as error:
            raise not_loaded(checker, error) from error

    def load(self, checker: str, device: torch.device) -> Any:
        return pkgutil.resolve_name(checker)()

    def check_prompt(self, prompt: str) -> Verdict:
        try:
            return "allowed" if self.allows(prompt) else "blocked"
        except (Exception, SystemExit):
            log.exception("the guardrail failed on a prompt, so its request is refused")
            return "failed"

    def check_frames(self, frames: Frames) -> tuple[Verdict, Frames | None]:
        try:
            checked = self.filter(frames)
        except (Exception, SystemExit):
            log.exception("the guardrail failed on an output's frames, so its request is refused")
            return "failed", None
        return "blocked" if checked is None else "allowed", checked

    def allows(self, prompt: str) -> bool:
        with self._on_device():
            answer = self._check_text(prompt)
        if answer and answer != 1:  # such as (False, "why"), which Python takes for true
            raise TypeError(f"check_text_safety returned a {type(answer).__name__}, not a bool")
        return bool(answer)

    def filter(self, frames: Frames) -> Frames | None:
        """Return the frames to publish, or None where they are blocked. `frames` itself may be changed."""
        with self._on_device():
            answer = self._check_frames(frames)
        if answer is None:
            return None
        checked = np.asarray(answer).astype(
            np.uint8, casting="safe", copy=False
        )  # floats would come out black
        if checked.shape[3:] != (3,) or not checked.size:
            raise TypeError(f"check_video_safety returned the shape {checked.shape}, not [T, H, W, 3]")
        return checked

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """Lend the checker the device. Between checks its weights leave that memory to the transformer."""
        move = getattr(self._checker, "to", lambda device: None)
        try:
            move(self._device)  # which may run out of memory halfway
            yield
        finally:
            move("cpu")
