"""`Samples`: the measurements that a family's probes take, and the `Profile` that fits them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mstar.models.measuring.profile import Factors, Profile, term_value

# A term that is never more than this share of its quantity is left out.
NEGLIGIBLE = 1e-6
# Where the terms do not suit a model, its estimates are raised until each is this share of its measurement.
LEAST_SHARE = 0.85


class Samples:
    def __init__(self) -> None:
        self._terms: dict[str, Sequence[str]] = {}
        self._samples: dict[str, list[tuple[Factors, int]]] = defaultdict(list)

    def add(self, quantity: str, terms: Sequence[str], factors: Factors, value: int) -> None:
        """Record one measurement. `terms` are those that the quantity may be a sum of."""
        self._terms[quantity] = terms
        self._samples[quantity].append((factors, value))

    def fit(self) -> Profile:
        return Profile({name: _fit(list(terms), self._samples[name]) for name, terms in self._terms.items()})


def _fit(terms: list[str], samples: Sequence[tuple[Factors, int]]) -> dict[str, float]:
    """Minimise the relative errors. No coefficient may be negative, or a large request could seem small."""
    values = np.array([value for _, value in samples], float)
    scales = np.where(values > 0, values, max(values.max(), 1))
    while terms:
        matrix = np.array([[term_value(term, factors) for term in terms] for factors, _ in samples], float)
        matrix /= scales[:, None]
        largest = np.maximum(matrix.max(0), 1e-300)
        shares = np.linalg.lstsq(matrix / largest, values / scales, rcond=None)[0]
        if shares.min() > NEGLIGIBLE:
            reached = (matrix / largest @ shares)[values > 0]
            shares *= max(1, LEAST_SHARE / reached[reached > 0].min())
            return {term: float(f"{each:.7g}") for term, each in zip(terms, shares / largest, strict=True)}
        del terms[shares.argmin()]
    return {}
