"""The order in which a rank makes its groups, as data: what is printed and proved is what runs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mstar.config import ConfigError
from mstar.mesh.layout import Ranks

Strategy = Literal["two_pass", "mixed"]


class Step(NamedTuple):
    """One `new_group` call."""

    kind: Literal["twin", "stand_in", "device", "mixed"]
    ranks: Ranks

    def __str__(self) -> str:
        noun = {"twin": "twin", "stand_in": "stand-in", "device": "device group", "mixed": "mixed group"}
        return f"the {noun[self.kind]} of ({', '.join(map(str, self.ranks))})"


def resolve_strategy(requested: str, device_type: str) -> Strategy:
    if device_type == "xpu" and requested == "two_pass":
        raise ConfigError(
            "group_strategy: two_pass cannot run on XPU, because a gloo twin would inherit the bound device "
            "and gloo has no xpu backend. Use mixed or auto."
        )
    return "mixed" if requested == "mixed" or device_type == "xpu" else "two_pass"


def member_steps(groups: Sequence[Ranks], strategy: Strategy) -> list[Step]:
    """Every step in order, as the members of its tuple make it."""
    if strategy == "mixed":
        return [Step("mixed", group) for group in groups]
    return [Step("twin", group) for group in groups] + [Step("device", group) for group in groups]


def creation_steps(groups: Sequence[Ranks], rank: int, strategy: Strategy) -> list[Step]:
    """The calls that `rank` makes for the sorted tuples `groups`. Every rank makes the same number.

    torch names a members-only group by how many groups the caller has made, so members meet only if
    their counts are equal. A non-member keeps pace by making a stand-in of itself alone.
    """
    stand_in = Step("stand_in", (rank,))
    return [
        stand_in if step.kind == "twin" and rank not in step.ranks else step
        for step in member_steps(groups, strategy)
    ]
