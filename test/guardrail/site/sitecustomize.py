"""Runs first in every process of the guardrail's tests."""

import sys


def stay_on_this_machine(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost"):
        raise RuntimeError(f"a test looked up {arguments[0]}")


class DeclaresOperators:
    """torchvision's CUDA build cannot load its operators beside torch's CPU build, and then fails to import.

    The guardrail calls none of them, so it is enough to declare the two that the import asks for.
    """

    def find_spec(self, name, path, target=None):
        if name == "torchvision._meta_registrations":
            import torch

            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
                    torch.library.define(f"torchvision::{operator}", schema)


sys.addaudithook(stay_on_this_machine)
sys.meta_path.insert(0, DeclaresOperators())
