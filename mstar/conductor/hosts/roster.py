"""All hosts of a deployment, as the conductor addresses them."""

import asyncio
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from mstar.conductor.clock import REMINDER_S
from mstar.conductor.errors import Fatal
from mstar.conductor.hosts.channel import Cluster
from mstar.conductor.hosts.leader import LeaderLink
from mstar.conductor.hosts.local import REAP_TIMEOUT_S, LocalHost
from mstar.conductor.hosts.machine import address_towards
from mstar.config import DeploymentConfig
from mstar.mesh import Layout, name_ranks
from mstar.protocol import hosts
from mstar.protocol.ranks import FromRank, Order
from mstar.protocol.values import ResultFile

log = logging.getLogger("mstar.hosts")


class Roster:
    def __init__(self, config: DeploymentConfig, local: LocalHost, cluster: Cluster | None) -> None:
        self.local = local
        self.ranks_by_host = Layout.of(config).ranks_by_host(local.host_count)
        self.failure: Fatal | None = None
        self.on_report: Callable[[FromRank], None] = lambda message: None
        self.on_lost: Callable[[int, str], None] = lambda host, how: None
        self.on_drain: Callable[[], None] = lambda: None
        self._config = config
        self._clock = local.clock
        self._ended: dict[int, hosts.Ended] = {}
        self._chunks: dict[int, asyncio.Future[hosts.Chunk]] = {}
        self._chunk_ids = itertools.count()
        self.link = (
            LeaderLink(cluster, local.host_count, local.clock, config.heartbeat_timeout_s)
            if cluster
            else None
        )
        local.on_event = lambda event: self._receive(0, event)
        if self.link:
            self.link.on_event, self.link.on_lost = self._receive, lambda host, how: self.on_lost(host, how)

    @property
    def present(self) -> dict[int, hosts.Prepared]:
        followers = self.link.followers.items() if self.link else ()
        own = {0: self.local.prepared} if self.local.prepared else {}
        return own | {host: follower.join.prepared for host, follower in followers}

    def host_of(self, rank: int) -> int:
        return rank // len(self.ranks_by_host[0])

    def silent_for(self, host: int) -> float:
        return self.link.silent_for(host) if self.link else 0.0

    def absence(self) -> str:
        """Which hosts are awaited, or "" for none."""
        if not self.local.prepared:
            return f"{name_ranks(self.ranks_by_host[0])} will launch once torch and the checkpoint are there"
        absent = [host for host in range(len(self.ranks_by_host)) if host not in self.present]
        return "; ".join(
            f"host {host} ({name_ranks(self.ranks_by_host[host])}) has not joined" for host in absent
        )

    async def gather(self, *, is_first_start: bool) -> None:
        """Wait until every host is there and agrees with this one."""
        timeout_s = self._config.startup_timeout_s
        deadline = self._clock.now() + timeout_s
        while True:
            patience = min(REMINDER_S, deadline - self._clock.now())
            await self._clock.until(lambda: self.failure or not self.absence(), patience)
            if self.failure:
                raise self.failure
            if not self.absence() and self._all_agree(is_first_start):
                break
            if self._clock.now() >= deadline:
                raise Fatal(f"{self.absence()} after {timeout_s:g} s (startup_timeout_s)")
            log.warning("still waiting: %s", self.absence())
        if self.link:
            self.local.address = address_towards(self.link.followers[1].join.address)

    def send(self, host: int, command: hosts.HostCommand) -> None:
        if host == 0:
            self.local.send(command)
        elif self.link:
            self.link.send(host, command)

    def launch(self, generation: int) -> None:
        for host in range(len(self.ranks_by_host)):
            self.send(host, hosts.Launch(generation))

    def deliver(self, generation: int, ranks: Iterable[int], order: Order) -> None:
        for host, its_ranks in self._by_host(ranks).items():
            self.send(host, hosts.Deliver(generation, its_ranks, order))

    def dump_stacks(self, generation: int, ranks: Iterable[int]) -> None:
        for host, its_ranks in self._by_host(ranks).items():
            self.send(host, hosts.DumpStacks(generation, its_ranks))

    async def end_ranks(self) -> list[int]:
        """Returns the ranks that survived. A lost host ends its own before it may join again."""
        self._ended.clear()
        asked = self.present
        for host in asked:
            self.send(host, hosts.End())

        def unanswered() -> list[int]:
            return [
                host for host in asked.keys() - self._ended.keys() if self.present.get(host) is asked[host]
            ]

        await self._clock.until(lambda: not unanswered(), REAP_TIMEOUT_S + 10)
        survivors = [rank for ended in self._ended.values() for rank in ended.survivors]
        return sorted(survivors + [rank for host in unanswered() for rank in self.ranks_by_host[host]])

    async def fetch(self, file: ResultFile, target: Path) -> None:
        host = self.host_of(file.rank)
        if host == 0:
            os.link(self.local.rank_file(file.name), target)  # the rank removes its own name
            return
        with target.open("wb") as out:
            while data := await self._read_chunk(host, file.name, out.tell()):
                await asyncio.to_thread(out.write, data)

    def dismiss_followers(self, farewell: hosts.Shutdown) -> None:
        if self.link:
            self.link.farewell = farewell
            for host in list(self.link.followers):
                self.link.dismiss(host, farewell)

    async def _read_chunk(self, host: int, name: str, offset: int) -> bytes:
        number = next(self._chunk_ids)
        self._chunks[number] = asyncio.get_running_loop().create_future()
        self.send(host, hosts.ReadChunk(number, name, offset))
        # Longer than a host may be silent, so that a lost host is a fault and the request runs again.
        timeout_s = 2 * self._config.heartbeat_timeout_s + 5
        try:
            chunk = await asyncio.wait_for(self._chunks[number], timeout_s)
        except TimeoutError:
            raise OSError(f"host {host} sent no part of a result within {timeout_s:g} s") from None
        finally:
            del self._chunks[number]
        if chunk.error:
            raise OSError(f"host {host} cannot read a result: {chunk.error}")
        return chunk.data

    def _receive(self, host: int, event: hosts.HostEvent | hosts.AskToDrain) -> None:
        match event:
            case FromRank():
                self.on_report(event)
                return
            case hosts.Chunk() if event.id in self._chunks and not self._chunks[event.id].done():
                self._chunks[event.id].set_result(event)
            case hosts.Ended():
                self._ended[host] = event
            case hosts.HostFailed():
                self.failure = self.failure or Fatal.of_host(event, host)
            case hosts.AskToDrain():
                self.on_drain()
        self._clock.notify()

    def _all_agree(self, is_first_start: bool) -> bool:
        """A latecomer that differs is turned away alone, since the rest have served together."""
        present = self.present
        ours = present.pop(0).facts
        for host, prepared in present.items():
            differences = [
                f"{field} (host 0 has {value}, host {host} has {prepared.facts.get(field)})"
                for field, value in ours.items()
                if prepared.facts.get(field) != value
            ]
            if differences and self.link:
                message = f"the hosts differ in {' and in '.join(differences)}"
                if is_first_start:
                    raise Fatal.bad_config(message)
                log.error("turned host %d away: %s", host, message)
                self.link.dismiss(host, hosts.Shutdown(2, message))
        return not self.absence()

    def _by_host(self, ranks: Iterable[int]) -> dict[int, list[int]]:
        grouped = defaultdict(list)
        for rank in ranks:
            grouped[self.host_of(rank)].append(rank)
        return grouped
