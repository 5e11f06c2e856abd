"""What the supervisor tells the conductor, in the order in which it happened."""

from dataclasses import dataclass

from mstar.mesh import Domain
from mstar.protocol.ranks import Outcome, Refusal, Stored, Value
from mstar.supervisor.fault import Fault
from mstar.supervisor.states import State


@dataclass(frozen=True)
class StateChanged:
    domain: Domain
    state: State


@dataclass(frozen=True)
class DomainFailed:
    """A domain's steps will get no result. The domain waits until `Supervisor.recover` is called."""

    domain: Domain
    fault: Fault


@dataclass(frozen=True)
class CanaryWanted:
    """The domain is probing until `Supervisor.end_probe` is called. The canary should run on `ranks`."""

    domain: Domain
    ranks: frozenset[int]


@dataclass(frozen=True)
class NodesLoaded:
    batched: frozenset[tuple[str, str]]  # the node and method of each batched step


@dataclass(frozen=True)
class StepFinished:
    """All ranks have replied and are free. Both lists have an entry for each call of the step."""

    step: int
    outcomes: list[Outcome]
    holds_state: list[bool]
    seconds: float


@dataclass(frozen=True)
class BackgroundFinished:
    """The outcome of a call that `StepFinished` gave as `Deferred`."""

    step: int
    call: int
    outcome: Value | Refusal


@dataclass(frozen=True)
class MeshSettled:
    """The mesh of an edited config has started, or has failed to and is being rolled back."""

    failure: str | None


StepEvent = StepFinished | BackgroundFinished
SupervisorEvent = StateChanged | DomainFailed | CanaryWanted | NodesLoaded | StepEvent | Stored | MeshSettled
