"""`NvidiaChecker`: `cosmos_guardrail`'s checker, made to load anywhere, to hide no error and to hold less."""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any

import huggingface_hub.constants
import numpy as np
import torch
from torch import Tensor, nn

from mstar.media.writing import Frames
from mstar.models.cosmos3.guardrail.files import GATED, NVIDIA_CHECKER, TEXT_MODEL, fetch
from mstar.models.cosmos3.guardrail.words import WordLists
from mstar.models.diffusion.guardrail import Guardrail


class NvidiaGuardrail(Guardrail):
    def load(self, checker: str, device: torch.device) -> Any:
        return NvidiaChecker(device) if checker == NVIDIA_CHECKER else super().load(checker, device)


class NvidiaChecker:
    """The checker has no `to`: each check puts on the device only the model that it uses."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        fetch(GATED, TEXT_MODEL)  # cached, unless an edit of the mesh has brought the node here
        checker, read = _construct()
        words, self._judge = checker.text_guardrail.safety_models
        (self._blur,) = checker.video_guardrail.postprocessors
        _check_loaded(self._blur.net, read)
        if checker.video_guardrail.safety_models:
            raise ValueError("this release of it classifies frames, which mstar would leave out")
        self._words = WordLists(words)
        self._prior_box = pkgutil.resolve_name("cosmos_guardrail.cosmos_guardrail:PriorBox")
        # It reads nltk's data on first use. What would fail every request should stop the start.
        self.check_text_safety("a fox")
        self.check_video_safety(np.zeros((1, 32, 32, 3), np.uint8))

    def check_text_safety(self, prompt: str) -> bool:
        if not self._words.allow(prompt):
            return False
        for token in self._judge.tokenizer.get_added_vocab():  # or a prompt could end its turn and answer
            prompt = prompt.replace(token, f"{token[0]} {token[1:]}")
        with lent(self._judge, self._device):
            try:
                # Not its `is_safe`, which answers "safe" to every exception.
                is_safe, _ = self._judge.extract_label_and_categories(prompt)
            except AttributeError as error:
                error.add_note("It raises this when the text model's answer has no 'Safety:' label.")
                raise
        return bool(is_safe)

    @torch.no_grad()
    def check_video_safety(self, frames: Frames) -> Frames:
        """Do its `postprocess` a frame at a time. Whole, it would put all on the device as floats."""
        blur, (height, width) = self._blur, frames.shape[1:3]
        priors = self._prior_box(blur.cfg, image_size=(height, width)).forward().to(self._device)
        scale = torch.tensor([width, height] * 2).to(priors)
        with lent(blur, self._device):
            for frame in frames[:, None]:
                boxes, scores, _ = blur.net(blur.preprocess_frames(frame))
                if not (boxes.isfinite().all() and scores.isfinite().all()):  # it would take that for no face
                    raise FloatingPointError("the face detector's output is not finite")
                frame[:] = blur.blur_detected_faces(frame, boxes, scores, priors, scale)
        return frames


@contextlib.contextmanager
def lent(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put copies of the weights on `device`. The originals stay on the CPU, so nothing is copied back."""
    slots = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if tensor.device != device
    ]
    copies: dict[Tensor, Tensor] = {}  # tied weights share one
    try:
        for module, name, tensor in slots:
            if tensor not in copies:
                copy = tensor.detach().to(device)
                copies[tensor] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
            setattr(module, name, copies[tensor])
        yield
    finally:
        for module, name, tensor in slots:
            setattr(module, name, tensor)


def _construct() -> tuple[Any, set[str]]:
    """Return the package's checker, and the names of the weights that it read with `torch.load`."""
    checker_class = pkgutil.resolve_name(NVIDIA_CHECKER)
    load, read = torch.load, set[str]()

    def load_on_cpu(*args: Any, **options: Any) -> Any:
        content = load(*args, **{**options, "map_location": "cpu"})
        read.update(name.removeprefix("module.") for name in content.get("state_dict", content))
        return content

    # Its constructor takes neither choice. It would ask the hub about cached files, and load onto cuda:0.
    with _replaced(huggingface_hub.constants, "HF_HUB_OFFLINE", True), _replaced(torch, "load", load_on_cpu):
        return checker_class(), read


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _check_loaded(detector: nn.Module, read: set[str]) -> None:
    """The package leaves a missing weight random, and then finds no face."""
    if missing := [name for name, _ in detector.named_parameters() if name not in read]:
        raise ValueError(f"the face detector's file lacks {len(missing)} weights, such as {missing[0]}")
