"""Starting the groups with no model, to verify and time them."""

from typing import Any

from mstar.conductor.errors import Fatal
from mstar.conductor.generation import Generation
from mstar.conductor.leading import Leader
from mstar.conductor.metrics import Metrics
from mstar.mesh import Layout, Ranks, resolve_strategy
from mstar.protocol.ranks import Measure


class GroupCheck(Leader):
    def is_drained(self) -> bool:
        return True

    async def work(self) -> None:
        await self.roster.gather(is_first_start=True)
        self.generation = generation = Generation(0, self.config, self.roster, Metrics())
        if fault := await self.watch_over(generation, self._measure(generation)):
            raise Fatal(fault.reason, str(fault))
        if wrong := [group["ranks"] for group in self.report()["groups"] if not group["ok"]]:
            raise Fatal(f"all-reduce gave wrong sums in the groups {wrong}")

    def report(self) -> dict[str, Any]:
        groups = [self._report_on(ranks) for ranks in Layout.of(self.config).groups]
        device = self.local.prepared.device_type if self.local.prepared else None
        is_complete = self.generation and all(
            state.measurements is not None for state in self.generation.ranks
        )
        return {
            "ok": bool(is_complete and not self.failure and all(group["ok"] for group in groups)),
            "world_size": self.config.world_size,
            "device": device,
            "strategy": resolve_strategy(self.config.group_strategy, device) if device else None,
            "groups": groups,
            "error": str(self.failure) if self.failure else None,
        }

    async def _measure(self, generation: Generation) -> None:
        await generation.start_groups()
        generation.broadcast(Measure())
        await generation.all_ranks(lambda state: state.measurements is not None)

    def _report_on(self, ranks: Ranks) -> dict[str, Any]:
        """Each figure is the slowest member's."""
        members = [self.generation.ranks[rank] for rank in ranks] if self.generation else []
        made = [each for state in members for each in state.groups or [] if each.ranks == ranks]
        measured = [each for state in members for each in state.measurements or [] if each.ranks == ranks]
        if len(measured) < len(ranks):
            return {"ranks": list(ranks), "ok": False}
        return {
            "ranks": list(ranks),
            "ok": all(each.correct for each in measured),
            "transport": made[0].transport,
            "creation_s": max(each.creation_s for each in made),
            "latency_s": max(each.latency_s for each in measured),
            "bandwidth_bytes_per_s": min(each.bytes_per_s for each in measured),
        }
