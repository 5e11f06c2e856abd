"""A session: one run of a request's flow. After a fault that costs it state, the request gets a new one."""

import asyncio
import dataclasses
import itertools
import logging
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from mstar.cluster.cluster import Cluster
from mstar.models import Output, ResultFile
from mstar.protocol import values
from mstar.protocol.ranks import OUT_OF_MEMORY, Refusal
from mstar.protocol.values import Handle
from mstar.refusal import Refused, status_of_failure
from mstar.scheduler.bindings import Bindings
from mstar.scheduler.dispatcher import PendingCall, Stage
from mstar.scheduler.executor import Executor, ReplicaLost
from mstar.scheduler.handles import Handles
from mstar.scheduler.memory_ledger import MemoryLedger
from mstar.scheduler.metrics import RequestMetrics
from mstar.scheduler.routing import Binding, Replica, Route, Router
from mstar.scheduler.snapshots import SnapshotWriter
from mstar.scheduler.ticket import Ticket
from mstar.supervisor.states import State
from mstar.supervisor.supervisor import Supervisor

log = logging.getLogger("mstar.requests")


@dataclass(frozen=True)
class FlowEnded:
    session: "MeshSession"
    error: Refused | None


@dataclass(frozen=True)
class StateLost:
    """The flow needs what a failed domain held, and can only go on in a new session."""

    session: "MeshSession"
    reason: str


@dataclass(frozen=True)
class SnapshotKept:
    session: "MeshSession"
    progress: float


SessionEvent = FlowEnded | StateLost | SnapshotKept


@dataclass(frozen=True)
class SessionContext:
    """What all sessions share."""

    cluster: Cluster
    supervisor: Supervisor
    router: Router
    executor: Executor
    handles: Handles
    memory: MemoryLedger
    metrics: RequestMetrics
    events: asyncio.Queue[SessionEvent]


class MeshSession:
    """What a flow gets as its `mstar.models.Session`.

    A fault does not end it. A call moves to another replica where the lost one held nothing, and state
    that is lost matters only if the flow comes back for it: a video that is being decoded outlives its dit.
    """

    def __init__(self, number: int, ticket: Ticket, route: Route, context: SessionContext) -> None:
        self.number = number
        self.ticket = ticket
        self.route = route
        self._context = context
        self._router = context.router
        self._memory = context.memory
        self.ran_out_of_memory_on: Replica | None = None
        self._bindings = Bindings(ticket, self._route, context.router, context.memory)
        self._call_numbers = itertools.count()
        self._fetches: Counter[int] = Counter()  # by domain
        self._flow: asyncio.Task[None] | None = None
        self._is_closed = False
        self._progress = ticket.snapshot.progress if ticket.snapshot else 0.0
        self._snapshots = SnapshotWriter(ticket, context.handles, self._announce_snapshot)

    @property
    def has_sent_step(self) -> bool:
        return self._context.executor.has_sent_step(self.number)

    @property
    def replicas_used(self) -> list[Replica]:
        """The replicas that have finished a step of this session and have not failed since."""
        return [each.replica for each in self._bindings.intact if each.has_run]

    def must_finish_on(self, domain: int) -> bool:
        """Whether ending that domain now would cost its client more than a pause."""
        return bool(self._fetches[domain]) or (
            domain in self._bindings.domains_with_state() and not self._snapshots.can_resume
        )

    def start(self) -> None:
        self._flow = asyncio.create_task(self._run_flow())

    def close(self) -> None:
        """Stop the flow, and free what the ranks hold for it."""
        self._is_closed = True
        if self._flow:
            self._flow.cancel()
        self._flow = None  # its traceback would keep the flow's handles alive
        self._snapshots.close()
        for node in list(self._bindings.by_node):
            self._unbind(node)
        self._context.executor.end_session(self.number)
        self._stop_waiting_for_memory()

    def lose_domain(self, domain: int, reason: str) -> None:
        if domain in self._bindings.domains_with_state() or self._fetches[domain]:
            self.ticket.request_log.add_fault(reason)
        for binding in self._bindings.intact:
            if binding.replica.domain == domain:
                binding.lost_to = reason
                self._bindings.release(binding)
        if self._fetches[domain]:
            self._context.events.put_nowait(StateLost(self, reason))

    def replica(self, node: str) -> int:
        self._check_usable(node)
        if node not in self._bindings.by_node and (replica := self._bindings.choose(node)):
            self._bindings.bind(replica)
        nowhere = Binding(Replica(node, 0, (), -1), lost_to=f"no replica of {node} was serving")
        binding = self._bindings.by_node.setdefault(node, nowhere)
        binding.is_pinned = True
        return binding.replica.index

    def pieces(self, node: str) -> int:
        return self._memory.pieces(self.ticket, node, self._router.replicas_of(node))

    async def call(self, node: str, method: str, /, **args: object) -> Any:
        handles: list[Handle] = []
        packed, number = values.pack(args, handles=handles), next(self._call_numbers)
        stage = Stage(self._progress, 0 if self._snapshots.can_resume else number, method)
        for handle in handles:
            await self._wait_until_stored(handle)
        while True:
            binding = await self._binding_for(node)
            binding.calls_pending += 1
            try:
                call = PendingCall(
                    self.ticket, self.number, stage, binding, method, packed, handles, self._is_canary
                )
                return await self._context.executor.run(call)
            except ReplicaLost:
                continue
            except Refused as refusal:
                if refusal.code == OUT_OF_MEMORY:
                    self.ran_out_of_memory_on = binding.replica
                raise
            finally:
                binding.calls_pending -= 1

    async def fetch(self, file: ResultFile) -> Path:
        self._check_open()
        cluster = self._context.cluster
        for binding in self._bindings.by_node.values():
            if binding.lost_to and binding.holds_state and file.rank in binding.replica.ranks:
                await self._start_over(binding.lost_to)
        self._context.executor.end_hold(self.number)
        self.ticket.files.append(target := cluster.local.paths.outputs / uuid.uuid4().hex)
        domains = Counter({each.domain for each in self.replicas_used if file.rank in each.ranks})
        self._fetches += domains
        try:
            await cluster.fetch(file, target)
        except OSError as error:
            # Only once, since the node may also have named a file that it never wrote.
            if isinstance(error, FileNotFoundError) and not self.ticket.restarts_in_place:
                await self._start_over("its result was removed from the temporary folder")
            message = f"the result could not be stored: {error.strerror or error}"
            raise Refused(message, status=status_of_failure(error)) from error
        finally:
            self._fetches -= domains
        return target

    def emit(self, output: Output) -> None:
        if not self._is_closed:
            self.ticket.emit(output)
            if not self._is_canary:
                self._context.metrics.record_output(self.ticket, output)

    def report_progress(self, fraction: float) -> None:
        if not self._is_closed:
            self._progress, self.ticket.progress = fraction, max(fraction, self.ticket.progress)

    def load_snapshot(self) -> Any:
        return self._context.handles.unpack(self.ticket.snapshot.packed) if self.ticket.snapshot else None

    async def save_snapshot(self, value: object, progress: float) -> None:
        self._check_open()
        self.report_progress(progress)
        await self._snapshots.save(value, progress, self._context.cluster.config.step_deadline_s)

    def _announce_snapshot(self) -> None:
        assert self.ticket.snapshot
        self._context.events.put_nowait(SnapshotKept(self, self.ticket.snapshot.progress))

    async def _wait_until_stored(self, handle: Handle) -> None:
        write, timeout_s = (
            self._context.handles.write_of(handle),
            self._context.cluster.config.step_deadline_s,
        )
        if not write.done():
            await asyncio.wait([write], timeout=timeout_s)
        if not write.done():
            message = f"a tensor has not reached the object store after {timeout_s:g} s (step_timeout_s)"
            raise Refused(message, status=500, code="background_stalled", retry=True)
        match failure := write.result():
            case Refusal():
                raise Refused(failure.message, status=failure.status, code=failure.code)
            case str():
                await self._start_over(failure)
            case None if self._context.handles.is_lost(handle):
                await self._start_over("a tensor of it was removed from the temporary folder")

    async def _run_flow(self) -> None:
        error = None
        try:
            await self._reserve_memory()
            await self.ticket.accepted.model.run(self, self.ticket.accepted.job)
        except Refused as refusal:
            error = refusal
        except (Exception, asyncio.CancelledError) as bug:  # the latter if it awaited a cancelled future
            if self._is_closed:
                return
            fields = {"request_id": self.ticket.request_log.request_id}
            log.exception("the flow of request %d raised", self.ticket.number, extra={"fields": fields})
            message = f"the model's flow raised {type(bug).__name__}: {bug}"
            error = Refused(message, status=500, code="flow_failed", retry=False)
        self._context.events.put_nowait(FlowEnded(self, error))

    async def _binding_for(self, node: str) -> Binding:
        """Waits while no replica serves. The restart policy bounds that: a domain starts or is spent."""
        while True:
            self._check_usable(node)
            if binding := self._bindings.by_node.get(node):
                if binding.lost_to and (binding.holds_state or binding.is_pinned):
                    await self._start_over(binding.lost_to)
                if self._should_leave(binding):
                    await self._snapshots.flush(self._context.cluster.config.step_deadline_s)
                    await self._start_over("its ranks made way for another mesh")
                must_stay = binding.holds_state or binding.calls_pending
                if not binding.lost_to and (
                    must_stay or self._router.is_usable(binding.replica, self._route())
                ):
                    return binding
            if replica := self._bindings.choose(node):
                if binding and binding.is_pinned:
                    await self._start_over(f"its replica of {node} is not serving")
                self._unbind(node)
                self._bindings.bind(replica)
            elif self._bindings.lacks_only_room(node):
                await self._start_over(f"no replica of {node} has room for it beside the other requests")
            else:
                self._bindings.check_fits(node)
                if self._context.supervisor.has_given_up(node):
                    message = f"this request needs the node {node}, whose ranks have failed for now"
                    raise Refused(message, status=503, code="not_ready", retry=True)
                await self._context.cluster.clock.tick()

    async def _reserve_memory(self) -> None:
        """On all of its nodes at once, so that no request waits for memory while it holds some.

        The wait ends with the requests ahead of it, each of whose steps has a deadline.
        """
        nodes = () if self._is_canary else self._memory.nodes_of(self.ticket)
        while nodes and not (self._memory.is_next(self.ticket) and self._bindings.bind_all(nodes)):
            self._memory.waiting.add(self.ticket)
            await self._context.cluster.clock.tick()
        self._stop_waiting_for_memory()

    def _stop_waiting_for_memory(self) -> None:
        self._memory.waiting.discard(self.ticket)
        if self._memory.waiting:
            self._context.cluster.clock.notify()

    @property
    def _is_canary(self) -> bool:
        return bool(self.route.probed_ranks)

    def _route(self) -> Route:
        """A flow that saves no snapshot may finish on the retiring ranks that hold its state."""
        if self._snapshots.can_resume or not self._router.domains_in(State.RETIRING):
            return self.route
        return dataclasses.replace(self.route, finishes_on=frozenset(self._bindings.domains_with_state()))

    def _should_leave(self, binding: Binding) -> bool:
        is_retiring = not binding.lost_to and self._router.states[binding.replica.domain] is State.RETIRING
        return is_retiring and binding.holds_state and self._snapshots.can_resume

    def _unbind(self, node: str) -> None:
        if (binding := self._bindings.by_node.pop(node, None)) and not binding.lost_to:
            self._bindings.release(binding)
            self._context.supervisor.release(binding.replica.ranks, self.number)

    async def _start_over(self, reason: str) -> NoReturn:
        self._context.events.put_nowait(StateLost(self, reason))
        while True:  # until `close` cancels the flow. Raising would let the flow catch it and go on
            await self._context.cluster.clock.tick()
            self._check_open()

    def _check_open(self) -> None:
        if self._is_closed:  # the flow has swallowed its cancellation, or left a task behind
            raise asyncio.CancelledError

    def _check_usable(self, node: str) -> None:
        self._check_open()
        if node not in self._bindings.by_node and node not in self._context.cluster.placement.layout.nodes:
            message = f"this request needs the node {node}, which the deployment places on no rank"
            raise Refused(message, code="node_not_placed")
