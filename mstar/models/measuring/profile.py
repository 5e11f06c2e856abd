"""`Profile`: what was measured of a model, as a few coefficients that hold for any mesh and any request.

Nearly every tensor of a sharded transformer is some number of tokens times some width. So a *quantity*, such
as a step's peak, is a sum of *terms*, each a product of *factors* that the mesh and the request give:

    "kv": {"prompt own_kv_heads": 18432.0, "own_tokens": 704.0}
"""

import math
from collections.abc import Mapping

from mstar.mesh import HeadShare, share
from mstar.models.memory import Place

Factors = Mapping[str, float]


class Profile(dict[str, dict[str, float]]):
    """For each quantity, the coefficient of each of its terms."""

    def estimate(self, quantity: str, factors: Factors) -> int:
        terms = self[quantity].items()
        return round(sum(coefficient * term_value(term, factors) for term, coefficient in terms))


def term_value(term: str, factors: Factors) -> float:
    """Multiply the factors that the term names. The empty term is the constant one."""
    return math.prod(factors[name] for name in term.split())


def weight_factors(place: Place, heads: HeadShare) -> dict[str, float]:
    """Return what decides how much of a node's weights the rank at `place` holds."""
    projected = heads.part(place.tp_size, place.tp_rank)
    return {
        "columns": 1 / place.tp_size,
        "heads": len(projected.queries),
        "kv_heads": len(projected.kv),
        "is_first": place.position == 0,
        "is_in_first_sp_group": place.is_in_first_sp_group,
    }


def step_factors(place: Place, heads: HeadShare, tokens: int) -> dict[str, float]:
    """Return what decides a rank's part in a forward pass over `tokens`, which SP shares out."""
    own_heads = heads.part(place.tp_size, place.tp_rank).part(place.sp_size, place.sp_rank)
    own_tokens = len(share(range(tokens), place.sp_size, place.sp_rank))
    return weight_factors(place, heads) | {
        "tokens": tokens,
        "own_tokens": own_tokens,
        "other_tokens": tokens - own_tokens,
        "own_heads": len(own_heads.queries),
        "own_kv_heads": len(own_heads.kv),
        "has_sp": place.sp_size > 1,
        "has_cfg": place.cfg_size > 1,
        "tp_peers": 1 - 1 / place.tp_size,  # their share of an all-reduce
    }
