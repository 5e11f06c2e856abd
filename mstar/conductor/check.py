"""Starting the groups with no model, to verify and time them."""

import asyncio
from typing import Any

from msgspec import to_builtins

from mstar.cluster.channel import ControlEndpoint
from mstar.cluster.errors import Fatal
from mstar.cluster.leader_link import HostLost
from mstar.cluster.local import LocalHost
from mstar.conductor.leader import Leader
from mstar.config import DeploymentConfig
from mstar.mesh import Ranks, resolve_strategy
from mstar.protocol.hosts import Health, Prepared
from mstar.protocol.ranks import FromRank, Measure
from mstar.supervisor.generation import Generation
from mstar.supervisor.rank_state import RankState


class GroupCheck(Leader):
    """One failure domain at a time, so that none slows another's timings."""

    def __init__(self, config: DeploymentConfig, local: LocalHost, endpoint: ControlEndpoint | None) -> None:
        super().__init__(config, local, endpoint)
        self._generation: Generation | None = None
        self._ranks: dict[int, RankState] = {}
        self._hosts: dict[int, Prepared] = {}  # those that have left by the time of the report too

    def current_health(self) -> Health:
        return Health("starting", False, 0, self.config.world_size, 0, "the groups are being checked")

    def is_drained(self) -> bool:
        return True

    def handle(self, event: FromRank | HostLost) -> None:
        if self._generation and isinstance(event, HostLost):
            self._generation.lose_host(event)
        elif self._generation and isinstance(event, FromRank) and event.rank in self._generation.ranks:
            self._generation.handle(event)

    async def work(self) -> None:
        for domain in self.cluster.placement.domains:
            await self.cluster.wait_for_all_hosts()
            self._generation = generation = Generation(0, domain, self.cluster, asyncio.Queue())
            self._ranks |= generation.ranks
            self._hosts |= generation.hosts
            await generation.run_until_failure(self._measure(generation))
            if generation.has_failed:
                fault = await generation.diagnose()
                raise Fatal(fault.reason, str(fault))
        if wrong := [group["ranks"] for group in self.report()["groups"] if not group["ok"]]:
            raise Fatal(f"all-reduce gave wrong sums in the groups {wrong}")

    def report(self) -> dict[str, Any]:
        groups = [self._report_on(ranks) for ranks in self.cluster.placement.layout.groups]
        device = self.local.prepared.device_type if self.local.prepared else None
        measured = sum(state.measurements is not None for state in self._ranks.values())
        return {
            "ok": measured == self.config.world_size
            and not self.failure
            and all(each["ok"] for each in groups),
            "world_size": self.config.world_size,
            "device": device,
            "strategy": resolve_strategy(self.config.group_strategy, device) if device else None,
            "hosts": [
                {"host": host, "name": each.name, **to_builtins(each.hardware)}
                for host, each in sorted((self._hosts | self.cluster.present).items())
                if each.hardware
            ],
            "groups": groups,
            "error": str(self.failure) if self.failure else None,
        }

    async def _measure(self, generation: Generation) -> None:
        await generation.start_groups()
        generation.deliver(generation.domain.ranks, Measure())
        await generation.all_ranks(lambda state: state.measurements is not None)

    def _report_on(self, ranks: Ranks) -> dict[str, Any]:
        """Each figure is the slowest member's."""
        members = [self._ranks[rank] for rank in ranks if rank in self._ranks]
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
