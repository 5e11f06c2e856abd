"""All hosts of a deployment, as the leader addresses them: by rank, wherever the rank runs."""

import asyncio
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from mstar.cluster.clock import REMINDER_S
from mstar.cluster.errors import Fatal
from mstar.cluster.leader_link import FollowerJoined, FollowerSaid, HostLost, LeaderLink
from mstar.cluster.local import REAP_TIMEOUT_S, LocalHost
from mstar.cluster.machine import address_towards
from mstar.config import ConfigError, DeploymentConfig
from mstar.memory.plan import Settled
from mstar.mesh import Domain, Layout, Placement, name_ranks
from mstar.protocol import hosts
from mstar.protocol.ranks import FromRank, Order
from mstar.protocol.values import ResultFile
from mstar.storage.folders import remake

log = logging.getLogger("mstar.hosts")

ClusterEvent = FromRank | HostLost | hosts.AskToDrain


class Cluster:
    def __init__(self, config: DeploymentConfig, local: LocalHost, link: LeaderLink | None) -> None:
        self.config = config  # as last edited
        self.local = local
        self.clock = local.clock
        self.placement = Placement.of(config, local.host_count)
        self.events: asyncio.Queue[ClusterEvent] = asyncio.Queue()
        self.present: dict[int, hosts.Prepared] = {}  # the hosts that are there and agree with host 0
        self.stuck_ranks: set[int] = set()  # those whose last process has outlived SIGKILL
        self.uncompared_facts: Collection[str] = ()  # in which a follower may differ from host 0
        self.offloading_ranks: Callable[[Layout], Iterable[int]] = lambda _: ()  # the memory plan says
        self.settled: dict[int, Settled] = {}  # by rank, as of its last start
        self._link = link
        self._unchecked: dict[int, hosts.Join] = {}  # followers that came before host 0 knew its own facts
        self._device_bytes: dict[int, tuple[int, ...]] = {}  # by host, as of when it was last there
        self._is_first_start = True
        self._joins: Counter[int] = Counter()  # by host
        self._ids = itertools.count()
        self._ends: dict[int, hosts.Ended | None] = {}
        self._chunks: dict[int, asyncio.Future[hosts.Chunk]] = {}

    async def run(self) -> None:
        """Turn what the hosts say into `events`. Raises `Fatal` where the deployment cannot run."""
        async with asyncio.TaskGroup() as tasks:
            if self._link:
                tasks.create_task(self._read_followers(self._link))
            while True:
                self._handle(0, await self.local.events.get())

    def check_room_for(self, world_size: int) -> None:
        """Raise `ConfigError` where the hosts, as they run, cannot take an edit to that many ranks."""
        now, most = self.placement.layout.world_size, self.present[0].most_ranks
        if self.local.host_count > 1 and world_size != now:
            raise ConfigError(
                f"node_groups: going from {now} to {world_size} ranks would move ranks between hosts, "
                "which takes a restart of the server"
            )
        if self.local.host_count == 1 and most is not None and world_size > most:
            raise ConfigError(f"node_groups: there are {world_size} ranks, but this host has {most} devices")

    def reconfigure(self, config: DeploymentConfig) -> None:
        self.config, self.placement = config, Placement.of(config, self.local.host_count)

    def memory_limit(self, rank: int, placement: Placement | None = None) -> int | None:
        """`device_memory` wins even over a smaller device, so that it can overrule the plan."""
        return self.config.device_memory or self.device_share(rank, placement or self.placement)

    def owns_device(self, rank: int) -> bool:
        """Whether all that is free on an accelerator is this rank's to use."""
        sizes = self._device_bytes.get(self.placement.host_of(rank), ())
        return not self.config.device_memory and self.device_share(rank, self.placement) in sizes

    def device_share(self, rank: int, placement: Placement) -> int | None:
        """The bytes of the rank's device, divided among the ranks on it. None on CPU."""
        host = placement.host_of(rank)
        if not (sizes := self._device_bytes.get(host)):
            return None
        block = placement.ranks_by_host[host]
        device = (rank - block.start) % len(sizes)
        return sizes[device] // max(1, len(block[device :: len(sizes)])) or None

    def absent_ranks(self) -> set[int]:
        blocks = enumerate(self.placement.ranks_by_host)
        return {rank for host, ranks in blocks if host not in self.present for rank in ranks}

    def count_joins(self, ranks: Iterable[int]) -> int:
        """How often the followers that run `ranks` have joined."""
        return sum(self._joins[host] for host in self.placement.by_host(ranks))

    def silent_for(self, host: int) -> float:
        return self._link.silent_for(host) if self._link else 0.0

    def describe_absent(self, ranks: Iterable[int]) -> str:
        """Which hosts of `ranks` are not there, or "" if all are."""
        blocks = self.placement.ranks_by_host
        if 0 not in self.present:
            return f"{name_ranks(blocks[0])} will launch once torch and the checkpoint are there"
        absent = sorted(self.placement.by_host(ranks).keys() - self.present.keys())
        return "; ".join(f"host {host} ({name_ranks(blocks[host])}) has not joined" for host in absent)

    async def wait_for_hosts(self, ranks: Collection[int]) -> None:
        """Raises `TimeoutError` after `startup_timeout_s`."""
        timeout_s = self.config.startup_timeout_s
        deadline = self.clock.now() + timeout_s
        while not await self.clock.until(
            lambda: not self.describe_absent(ranks), min(REMINDER_S, deadline - self.clock.now())
        ):
            if self.clock.now() >= deadline:
                raise TimeoutError(f"{self.describe_absent(ranks)} after {timeout_s:g} s (startup_timeout_s)")
            log.warning("still waiting: %s", self.describe_absent(ranks))

    async def wait_for_all_hosts(self) -> None:
        """Before the first launch, so that hosts that differ are found before any collective."""
        try:
            await self.wait_for_hosts(range(self.placement.layout.world_size))
        except TimeoutError as error:
            raise Fatal(str(error)) from None
        self._is_first_start = False

    def launch(self, generation: int, domain: Domain) -> None:
        by_host, config = self.placement.by_host(domain.ranks), self.config.model_dump_json()
        for host, ranks in by_host.items():
            block = sorted({*self.placement.ranks_by_host[host], *ranks})
            objects = self._link.object_access if self._link and host else None
            launch = hosts.Launch(
                generation, ranks, len(by_host) > 1, config, block, domain.instances, objects
            )
            self._send(host, launch)

    def deliver(self, generation: int, ranks: Iterable[int], order: Order) -> None:
        for host, its_ranks in self.placement.by_host(ranks).items():
            self._send(host, hosts.Deliver(generation, its_ranks, order))

    def dump_stacks(self, generation: int, ranks: Iterable[int]) -> None:
        for host, its_ranks in self.placement.by_host(ranks).items():
            self._send(host, hosts.DumpStacks(generation, its_ranks))

    def trim_kept_weights(self) -> None:
        for host in self.present:
            self._send(host, hosts.Trim(list(self.placement.ranks_by_host[host])))

    async def end_ranks(self, ranks: Collection[int]) -> list[int]:
        """Kill `ranks`, and return those that survived."""
        by_host = self.placement.by_host(ranks)
        on_each_host = await asyncio.gather(*itertools.starmap(self._end_ranks_on, by_host.items()))
        survivors = sorted(itertools.chain(*on_each_host))
        self.stuck_ranks = self.stuck_ranks.difference(ranks).union(survivors)
        return survivors

    async def fetch(self, file: ResultFile, target: Path) -> None:
        remake(target.parent, self.local.paths.folder)
        if self.placement.host_of(file.rank) == 0:
            os.link(self.local.rank_file(file.rank, file.name), target)  # the rank removes its own name
            return
        with target.open("wb") as out:
            while data := await self._read_chunk(file, out.tell()):
                await asyncio.to_thread(out.write, data)

    def _send(self, host: int, command: hosts.HostCommand) -> None:
        if host == 0:
            self.local.send(command)
        elif self._link:
            self._link.send(host, command)

    async def _end_ranks_on(self, host: int, ranks: list[int]) -> list[int]:
        """A host that is lost has no survivors: it ends its own ranks before it may join again."""
        asked, number = self.present.get(host), next(self._ids)
        if not asked:
            return []
        self._ends[number] = None
        self._send(host, hosts.End(number, ranks))
        is_over = await self.clock.until(
            lambda: self._ends[number] or self.present.get(host) is not asked, REAP_TIMEOUT_S + 10
        )
        ended = self._ends.pop(number)
        return ended.survivors if ended else [] if is_over else ranks

    async def _read_chunk(self, file: ResultFile, offset: int) -> bytes:
        host, number = self.placement.host_of(file.rank), next(self._ids)
        self._chunks[number] = asyncio.get_running_loop().create_future()
        self._send(host, hosts.ReadChunk(number, file.rank, file.name, offset))
        # Longer than a host may be silent, so that a lost host is a fault and the request runs again.
        timeout_s = 2 * self.config.heartbeat_timeout_s + 5
        try:
            async with asyncio.timeout(timeout_s):
                chunk = await self._chunks[number]
        except TimeoutError:
            raise OSError(f"host {host} sent no part of a result within {timeout_s:g} s") from None
        finally:
            del self._chunks[number]
        if chunk.error:
            raise OSError(chunk.errno, f"host {host} cannot read a result: {chunk.error}")
        return chunk.data

    async def _read_followers(self, link: LeaderLink) -> None:
        while True:
            match event := await link.events.get():
                case FollowerSaid():
                    self._handle(event.host, event.message)
                case FollowerJoined():
                    self._unchecked[event.join.host] = event.join
                    self._admit_followers()
                    self.clock.notify()
                case HostLost():
                    self._unchecked.pop(event.host, None)
                    if self.present.pop(event.host, None):
                        self.events.put_nowait(event)
                    self.clock.notify()

    def _handle(self, host: int, event: hosts.HostEvent | hosts.AskToDrain) -> None:
        match event:
            case FromRank() | hosts.AskToDrain():
                self.events.put_nowait(event)
            case hosts.Chunk() if event.id in self._chunks and not self._chunks[event.id].done():
                self._chunks[event.id].set_result(event)
            case hosts.Ended() if event.id in self._ends:
                self._ends[event.id] = event
                self.clock.notify()
            case hosts.Prepared() if host == 0:
                self.present[0], self._device_bytes[0] = event, event.device_bytes
                self._admit_followers()
                self.clock.notify()
            case hosts.HostFailed() if host == 0 or self._is_first_start:
                raise Fatal.of_host(event, host)
            case hosts.HostFailed():  # it exits, which fails only the domains that it has ranks of
                log.error("host %d: %s", host, event.message)

    def _admit_followers(self) -> None:
        """Compare their facts with host 0's. After the first start, one that differs is turned away alone."""
        while self._link and self._unchecked and 0 in self.present:
            host, join = self._unchecked.popitem()
            theirs = join.prepared.facts
            differences = [
                f"{field} (host 0 has {value}, host {host} has {theirs.get(field)})"
                for field, value in self.present[0].facts.items()
                if theirs.get(field) != value and field not in self.uncompared_facts
            ]
            if not differences:
                self.present[host], self._device_bytes[host] = join.prepared, join.prepared.device_bytes
                self._joins[host] += 1
                if self._is_first_start and host == 1:
                    self.local.address = address_towards(join.address)
                continue
            message = f"the hosts differ in {' and in '.join(differences)}"
            if self._is_first_start:
                raise Fatal.bad_config(message)
            log.error("turned host %d away: %s", host, message)
            self._link.dismiss(host, hosts.Shutdown(2, message))
