"""The memory plan's figures against the tensors of the real architectures."""

import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mstar.models.cosmos3.guardrail import footprint

QWEN3_06B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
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
        is_convolution = function.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.conv2d)
        copies = args[0].nbytes + result.nbytes if is_convolution else 0  # which a kernel may make unseen
        self.bytes = max(self.bytes, sum(self.live.values()) + copies)
        return result


def weight_bytes(model):
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def test_the_text_models_peak():
    from transformers import AutoModelForCausalLM, Qwen3Config

    tokens = 8192
    with FakeTensorMode(), torch.no_grad():  # unlike the meta device, it picks a real attention kernel
        model = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_06B), dtype=torch.bfloat16)
        with Peak() as peak:
            model(torch.zeros(1, tokens + footprint.ADDED_TOKENS, dtype=torch.long), logits_to_keep=1)
    assert weight_bytes(model) == pytest.approx(footprint.TEXT_WEIGHTS, rel=0.001)
    assert peak.bytes <= footprint.prompt_check_bytes(tokens, is_on_cpu=True) <= 1.05 * peak.bytes


def test_the_package_keeps_the_dtype_of_the_text_models_file(guardrail):
    assert guardrail._checker._judge.model.dtype == torch.bfloat16


@pytest.mark.parametrize(("width", "height", "frames"), [(320, 192, 1), (96, 64, 9)])
def test_the_face_detectors_peak(guardrail, width, height, frames):
    assert weight_bytes(guardrail._checker._blur) == pytest.approx(footprint.DETECTOR_WEIGHTS, rel=0.001)
    clip = np.zeros((frames, height, width, 3), np.uint8)
    with Peak() as peak:
        verdict, checked = guardrail.check_frames(clip)
    assert verdict == "allowed" and checked is clip
    assert peak.bytes <= footprint.frames_check_bytes(width * height, is_on_cpu=True) <= 1.05 * peak.bytes
