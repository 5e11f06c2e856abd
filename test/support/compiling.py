"""A compiler backend that counts. It traces as inductor does, but builds no kernels, which takes seconds."""

import torch

from test.support.ranks import preload

preload("torch._dynamo")


class CountingBackend:
    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs.append(graph)  # only now: torch abandons a first try to fix the floats in it

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run
