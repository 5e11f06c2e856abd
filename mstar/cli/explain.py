"""`mstar plan --explain`: the deadlock check, in words and as JSON."""

from dataclasses import dataclass
from typing import Any

from mstar.config import ConfigError
from mstar.mesh import Placement, Strategy, name_ranks
from mstar.mesh.deadlock import (
    MEMBERS_ONLY,
    NAMINGS,
    ORDERS,
    Naming,
    Order,
    Outcome,
    TakenStep,
    Wait,
    check_domains,
)

# By what --torch takes.
NAMING_OF: dict[str, Naming] = {f"2.{minor}": "2.13" if minor < 14 else "2.14" for minor in range(9, 17)}
RELEASES = {release: f"torch {release}" for release in NAMING_OF} | {
    "2.13": "torch 2.9 to 2.13",
    "2.14": "torch 2.14 to 2.16",
}
SHORT_NAME = 8  # characters of a hash, as git shows them


@dataclass(frozen=True)
class Explanation:
    """What one order of creation does on one kind of device, under each of torch's naming schemes."""

    device_type: str
    strategy: Strategy
    order: Order
    outcomes: dict[str, Outcome]  # by release

    @property
    def starts(self) -> bool:
        return all(outcome.starts for outcome in self.outcomes.values())

    def text(self) -> str:
        how = self.strategy if self.order == "planned" else "no stand-ins"
        lines = [f"The {self.order} order ({how}) on {self.device_type}"]
        for naming, outcome in self.outcomes.items():
            lines += ["", f"Names on {RELEASES[naming]}:"]
            for rank, calls in enumerate(outcome.calls):
                lines.append(f"  rank {rank}" if calls else f"  rank {rank} is in no group")
                lines += [f"    step {call.number + 1}: {call.step} is {_named(call)}" for call in calls]
        return "\n".join([*lines, "", self.verdict()])

    def verdict(self) -> str:
        lines = []
        for naming, outcome in self.outcomes.items():
            verdict = "starts" if outcome.starts else "hangs" if outcome.waits else "is unsafe"
            lines.append(f"On {RELEASES[naming]} it {verdict}{'.' if outcome.starts else ':'}")
            lines += [f"  {_sentence(wait)}" for wait in outcome.waits]
            lines += [
                f'  {first.step} and {other.step} are both named "{first.name}"'
                for first, other in outcome.clashes
            ]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "starts": self.starts,
            "device": self.device_type,
            "strategy": self.strategy,
            "order": self.order,
            "torch": {naming: _outcome_json(outcome) for naming, outcome in self.outcomes.items()},
        }


def explain(
    placement: Placement, strategy: Strategy, device_type: str, order: str, torch_naming: str | None
) -> Explanation:
    """Check `order` in every failure domain, under one naming scheme, or with None under both."""
    if order not in ORDERS:
        raise ConfigError(f"the order {order!r} is not one of {', '.join(ORDERS)}")
    chosen = None if torch_naming is None else ".".join(torch_naming.split(".")[:2])  # 2.16.0+cu132 too
    if chosen not in (None, *NAMING_OF):
        raise ConfigError(f"the torch release {torch_naming!r} is not one of {', '.join(NAMING_OF)}")
    if device_type == "xpu" and (order != "planned" or strategy != "mixed"):
        raise ConfigError(
            f"the {order} order makes gloo twins, which cannot exist on XPU: a twin would inherit the bound "
            "device and gloo has no xpu backend. Explain it for cpu or cuda."
        )
    outcomes = {
        release: check_domains(placement.domains, order, strategy, device_type, NAMING_OF[release])
        for release in ([chosen] if chosen else NAMINGS)
    }
    return Explanation(device_type, strategy, order, outcomes)


def _named(call: TakenStep) -> str:
    counter = f" (counter {call.counter})" if call.step.kind in MEMBERS_ONLY else ""
    return f'"{call.name[:SHORT_NAME]}"{counter}'


def _sentence(wait: Wait) -> str:
    verb = "waits" if len(wait.ranks) == 1 else "wait"
    step = wait.call.step
    where = f"in the split for {step}" if wait.inside == "split" else f"at {step} as {_named(wait.call)}"
    return f"{name_ranks(wait.ranks)} {verb} {where} for {name_ranks(wait.absent)}"


def _call_json(call: TakenStep) -> dict[str, Any]:
    return {
        "step": call.number,
        "kind": call.step.kind,
        "ranks": list(call.step.ranks),
        "counter": call.counter,
        "name": call.name,
    }


def _outcome_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "starts": outcome.starts,
        "ranks": [
            {"rank": rank, "groups": [_call_json(call) for call in calls]}
            for rank, calls in enumerate(outcome.calls)
        ],
        "waits": [
            {
                "ranks": wait.ranks,
                "at": _call_json(wait.call),
                "inside": wait.inside,
                "waiting_for": wait.absent,
            }
            for wait in outcome.waits
        ],
        "clashes": [[_call_json(call) for call in clash] for clash in outcome.clashes],
    }
