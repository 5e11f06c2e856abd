"""Tensor- and sequence-parallel `nn.Module`s that the model families share.

Activations are [tokens, ...], with no batch dimension. A layer's output may be overwritten in place by
its caller, so a forward hook that keeps one should clone it.
"""
