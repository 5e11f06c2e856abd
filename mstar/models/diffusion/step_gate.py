"""SeaCache in the flow: which steps may reuse an earlier one. All ranks are told, and a snapshot holds it."""

from typing import NamedTuple

THRESHOLD = 0.25
MOST_IN_A_ROW = 2


class StepGate(NamedTuple):
    """The state of the step cache before a step."""

    age: int = 0  # how many steps ago the last full one began. 0 before the first
    drift: float = 0.0  # the relative changes of the latents since then, added up

    def reuses(self, is_last: bool) -> bool:
        return 0 < self.age <= MOST_IN_A_ROW and self.drift < THRESHOLD and not is_last

    def after(self, has_reused: bool, change: float) -> "StepGate":
        return StepGate(self.age + 1, self.drift + change) if has_reused else StepGate(1, change)
