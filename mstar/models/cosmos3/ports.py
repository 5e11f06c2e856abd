"""Ports: each stream's own way into the transformer and out of it."""

from torch import Tensor, nn

from mstar.layers.linear import Linear
from mstar.layers.module import Layer
from mstar.layers.weights import Weights
from mstar.models.cosmos3.architecture import TransformerConfig
from mstar.models.cosmos3.segments import Actions
from mstar.models.diffusion.sequence import Segment


class DomainLinear(Layer):
    """A matrix and a bias for each domain."""

    def __init__(self, weights: Weights, name: str, inputs: int, outputs: int, domains: int) -> None:
        super().__init__()
        self.weight = weights.whole(f"{name}.fc.weight", domains, inputs * outputs).view(-1, inputs, outputs)
        self.bias = weights.whole(f"{name}.bias.weight", domains, outputs)

    def forward(self, x: Tensor, domain: int) -> Tensor:
        return x @ self.weight[domain] + self.bias[domain]


class Port(nn.Module):
    def __init__(self, into: Layer, out_of: Layer, marker: Tensor | None = None) -> None:
        """`marker` is added to each of the stream's tokens, to say what it is."""
        super().__init__()
        self.into, self.out_of = into, out_of
        self.marker = None if marker is None else nn.Parameter(marker, requires_grad=False)

    def embed(self, segment: Segment, rows: Tensor) -> Tensor:
        x = self.into(rows, *_domain_of(segment))
        return x if self.marker is None else x.add_(self.marker)

    def project(self, segment: Segment, x: Tensor) -> Tensor:
        return self.out_of(x, *_domain_of(segment))


def _domain_of(segment: Segment) -> tuple[int, ...]:
    return (segment.domain,) if isinstance(segment, Actions) else ()


def load_ports(weights: Weights, config: TransformerConfig) -> dict[str, Port]:
    """By the segments' names."""
    hidden = config.hidden_size

    def linears(prefix: str, features: int) -> tuple[Linear, Linear]:
        into = Linear.whole(weights, f"{prefix}proj_in", features, hidden, bias=True)
        return into, Linear.whole(weights, f"{prefix}proj_out", hidden, features, bias=True)

    ports = {"vision": Port(*linears("", config.patch_features))}
    if config.sound_gen and config.sound_dim:
        ports["sound"] = Port(
            *linears("audio_", config.sound_dim), weights.whole("audio_modality_embed", hidden)
        )
    if config.action_gen and (width := config.action_dim):
        ports["action"] = Port(
            DomainLinear(weights, "action_proj_in", width, hidden, config.num_embodiment_domains),
            DomainLinear(weights, "action_proj_out", hidden, width, config.num_embodiment_domains),
            weights.whole("action_modality_embed", hidden),
        )
    return ports
