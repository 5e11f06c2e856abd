"""Keeping a model served: one generation after another, until the server drains or fails for good."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mstar.conductor.diagnosis import Fault
from mstar.conductor.errors import Fatal, Unserved
from mstar.conductor.generation import Generation
from mstar.conductor.hosts.channel import Cluster
from mstar.conductor.hosts.local import LocalHost
from mstar.conductor.leading import Leader
from mstar.conductor.metrics import Metrics
from mstar.conductor.queue import RequestQueue
from mstar.conductor.threads import on_daemon_thread
from mstar.conductor.ticket import Ticket
from mstar.config import DeploymentConfig
from mstar.models import Model, Refused, Request
from mstar.protocol.hosts import Health, Status

log = logging.getLogger("mstar.conductor")

RESTART_WINDOW_S = 3600
LONGEST_BACKOFF_S = 30


@dataclass(frozen=True)
class PastFault:
    fault: Fault
    generation: int
    unix_time: float


class Conductor(Leader):
    def __init__(
        self,
        config: DeploymentConfig,
        model: Model[Any],
        local: LocalHost,
        cluster: Cluster | None = None,
        request_timeout_s: float | None = None,
    ) -> None:
        super().__init__(config, local, cluster)
        self.model = model
        self.metrics = Metrics()
        self.queue = RequestQueue(config, model, self.metrics, request_timeout_s)
        self.last_fault: PastFault | None = None
        self.on_healthy: Callable[[], None] = lambda: None
        self.has_clients_to_answer: Callable[[], bool] = lambda: False
        self._has_served = False
        self._is_model_open = False
        self._restarts: dict[int, float] = {}  # when each generation's fault was charged to max_restarts

    def current_health(self) -> Health:
        generation, size = self.generation, self.config.world_size
        if not generation:
            return super().current_health()
        stoppage = generation.stoppage()
        if generation.is_ready and not generation.is_troubled and not stoppage:
            return Health("healthy", True, size, size, generation.number, "every rank is ready")
        reason = stoppage.reason if stoppage else generation.reason()
        is_young = self.clock.now() - generation.ranks[0].launched_at < 5  # later, the news is who is late
        if generation.fault and self.roster.absence():
            reason += f"; {self.roster.absence()}"
        elif self.last_fault and is_young and not generation.is_troubled and not stoppage:
            reason = f"{self.last_fault.fault.reason}; the ranks are starting again"
        status: Status = "recovering" if self._has_served else "starting"
        return Health(status, generation.groups_ready and not stoppage, 0, size, generation.number, reason)

    def check_ready(self) -> None:
        health = self.health()
        if health.status != "healthy":
            raise Unserved(f"the server is {health.status}: {health.reason}", 503, "not_ready", retry=True)

    async def submit(self, request: Request, *, stream: bool = False, chosen_by: str = "model") -> Ticket:
        """Accept a request into the queue, or raise `Refused`. The field `chosen_by` set its modality."""
        if request.modality not in self.model.modalities:
            gives = " and ".join(sorted(self.model.modalities))
            raise Refused(f"the model {self.config.model} gives {gives}, not {request.modality}", chosen_by)
        self.check_ready()
        ticket = await self.queue.prepare(request, stream=stream)
        if self.draining or self.failure:
            self.check_ready()
        self.queue.add(ticket)
        return ticket

    def drain(self) -> None:
        super().drain()
        error = Unserved("the server is stopping and had not begun this request", 503, "draining", retry=True)
        self.queue.turn_away(error, started_too=False)

    def is_drained(self) -> bool:
        if self.queue.tickets and (absence := self.roster.absence()):  # another server will be quicker
            error = Unserved(f"the server is stopping, and {absence}", 503, "draining", retry=True)
            self.queue.turn_away(error, started_too=True)
        return not self.queue.tickets and not self.has_clients_to_answer()

    def say_farewell(self) -> None:
        why = f"has failed: {self.failure.reason}" if self.failure else "stopped before this request finished"
        self.queue.turn_away(Unserved(f"the server {why}", 503, "stopped", retry=True), started_too=True)
        super().say_farewell()

    async def work(self) -> None:
        self.keep_running(self._open_model(), "the opening of the model")
        number = failed_recoveries = 0
        while True:
            await self.roster.gather(is_first_start=number == 0)
            self.generation = generation = Generation(number, self.config, self.roster, self.metrics)
            fault = await self.watch_over(generation, self._serve(generation))
            assert fault
            self._record(fault, number)
            await self._end(generation)
            failed_recoveries = 0 if generation.is_ready else failed_recoveries + 1
            if failed_recoveries:
                await asyncio.sleep(min(2.0 ** (failed_recoveries - 2), LONGEST_BACKOFF_S))
            number += 1
            self.metrics.restarts.inc()
            log.info("starting generation %d", number)

    async def _open_model(self) -> None:
        await self.clock.until(lambda: self.local.prepared)
        assert self.local.prepared
        checkpoint = self.local.prepared.checkpoint
        await on_daemon_thread(lambda: self.model.open(Path(checkpoint[0]) if checkpoint else None))
        self._is_model_open = True

    async def _serve(self, generation: Generation) -> None:
        await generation.start_groups()
        await self.clock.until(lambda: self._is_model_open)
        await generation.load_nodes(list(self.model.nodes))
        self._has_served = True
        self.queue.resume(generation)
        self.on_healthy()
        await asyncio.Future()  # until a fault cancels it

    def _record(self, fault: Fault, number: int) -> None:
        """Raises `Fatal` if there is to be no recovery."""
        self.last_fault = PastFault(fault, number, time.time())
        log.error("%s", f"{fault}\n{fault.stack}")
        now = time.monotonic()
        if not fault.is_excused:
            self._restarts[number] = now
        pinned = self.queue.interrupt(fault, number)
        self._restarts = {
            each: at
            for each, at in self._restarts.items()
            if each not in pinned and now - at < RESTART_WINDOW_S
        }
        limit = self.config.max_restarts
        if not self._has_served or not limit:
            raise Fatal(fault.reason, str(fault))
        if len(self._restarts) > limit:
            spent = f"the {limit} restarts per hour of max_restarts are spent"
            raise Fatal(f"{fault.reason}, and {spent}", f"{spent}, and {fault}")

    async def _end(self, generation: Generation) -> None:
        """A new rank must not share its device with an old one."""
        survivors = [generation.ranks[rank] for rank in await self.roster.end_ranks()]
        if survivors:
            described = (
                f"rank {state.rank} (host {generation.hosts[state.host].name}, pid {state.pid}, "
                f"device {state.hello.device if state.hello else 'not yet chosen'})"
                for state in survivors
            )
            raise Fatal(f"{' and '.join(described)} survived SIGKILL, and may be stuck in a driver")
