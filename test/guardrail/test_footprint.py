"""`guardrail_bytes` against the tensors of the real architectures."""

import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mstar.models.cosmos3.guardrail import footprint
from mstar.models.cosmos3.guardrail.footprint import FRAMES_AT_ONCE, guardrail_bytes
from mstar.models.cosmos3.options import NVIDIA_CHECKER

QWEN3_06B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made within it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made, given = (
            {each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)}
            for tree in (result, (args, kwargs))
        )
        self.live.update({storage: storage.nbytes() for storage in made - given})
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


def weight_bytes(model):
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def test_the_text_models_peak():
    from transformers import AutoModelForCausalLM, Qwen3Config

    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_06B), dtype=torch.bfloat16)
    assert weight_bytes(whole) == pytest.approx(footprint.TEXT_WEIGHTS, rel=0.001)
    tokens = 8192
    with FakeTensorMode(), torch.no_grad():  # unlike the meta device, it picks a real attention kernel
        model = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_06B), dtype=torch.bfloat16)
        with Peak() as peak:
            model(torch.zeros(1, tokens + footprint.TEMPLATE_TOKENS, dtype=torch.long), logits_to_keep=1)
    print(peak.bytes / (tokens + footprint.TEMPLATE_TOKENS))
    planned = guardrail_bytes(NVIDIA_CHECKER, 16, 16, 1, on_cpu=False, tokens=tokens)
    assert planned == (0, pytest.approx(weight_bytes(whole) + peak.bytes, rel=0.05))


@pytest.mark.parametrize(("width", "height", "frames"), [(320, 192, 1), (96, 64, 2 * FRAMES_AT_ONCE)])
def test_the_face_detectors_peak(guardrail, width, height, frames):
    assert weight_bytes(guardrail._checker._blur) == pytest.approx(footprint.DETECTOR_WEIGHTS, rel=0.001)
    with Peak() as peak:
        assert guardrail.check_frames(np.zeros((frames, height, width, 3), np.uint8))[0] == "allowed"
    print(peak.bytes / width / height)
    assert peak.bytes == pytest.approx(footprint.detector_bytes(width, height, frames), rel=0.05)
