"""From a deployment config to running process groups."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from mstar import __version__
from mstar.config import DeploymentConfig
from mstar.distributed import torch_private
from mstar.distributed.backends.transport import Transport
from mstar.distributed.comm_group import CommGroup
from mstar.distributed.devices import backend_for, resolve_device_type, select_device
from mstar.distributed.errors import CollectiveError, GroupStartupError
from mstar.distributed.startup.member_groups import STORE_PREFIX, make_member_group, summary
from mstar.distributed.startup.rendezvous import open_store, store_holder
from mstar.distributed.startup.shm_negotiation import Sharing
from mstar.distributed.startup.store_barrier import RollCall, StoreLostError, name_holder
from mstar.distributed.startup.verification import verify_members
from mstar.distributed.startup.watchdog import Watchdog
from mstar.mesh import Instance, Layout, Ranks, Step, Strategy, creation_steps, resolve_strategy

# Called with the phase and the number of creation steps done.
ProgressCallback = Callable[[str, int], None]
VERIFICATION = "the verification of the groups"


class GlobalParallelConfig:
    """Every rank's view of a deployment. Building it starts nothing."""

    def __init__(self, config: DeploymentConfig) -> None:
        self.layout = Layout.of(config)
        self.world_size = self.layout.world_size
        instances: list[list[Instance]] = [[] for _ in range(self.world_size)]
        for instance in self.layout.instances:
            for rank in instance.ranks:
                instances[rank].append(instance)
        self.per_worker_config = {
            f"worker-{rank}": WorkerParallelGroups(config, self.layout, rank, instances[rank])
            for rank in range(self.world_size)
        }


class WorkerParallelGroups:
    """One rank's TP and SP groups."""

    def __init__(
        self, config: DeploymentConfig, layout: Layout, rank: int, instances: list[Instance]
    ) -> None:
        self.config = config
        self.global_rank = rank
        self.world_size = layout.world_size
        self.world_parallel_groups = layout.groups
        self.device: torch.device | None = None
        self.transports: dict[Ranks, Transport] = {}
        self.node_to_tp_group: dict[str, CommGroup] = {}
        self.node_to_sp_group: dict[str, CommGroup] = {}
        self._owns_default_group = False
        self._watchdog: Watchdog | None = None  # of the last start on an accelerator
        self._placements: list[tuple[Instance, CommGroup, CommGroup]] = []
        for instance in instances:
            tp, sp = map(self._comm_group, instance.groups_of(rank))
            self._placements.append((instance, tp, sp))
            for node in instance.nodes:
                self.node_to_tp_group.setdefault(node, tp)
                self.node_to_sp_group.setdefault(node, sp)
        self.transports = dict(sorted(self.transports.items()))

    def groups_for(self, node: str, graph_walk: str) -> tuple[CommGroup, CommGroup]:
        """The TP and SP group of a node that stands in several entries under different `graph_walks`."""
        for instance, tp, sp in self._placements:
            if node in instance.nodes and graph_walk in (instance.graph_walks or [graph_walk]):
                return tp, sp
        raise KeyError(f"rank {self.global_rank} does not run {node} in the graph walk {graph_walk}")

    def init_dist(
        self,
        init_method: str = "env://",
        device: torch.device | str | None = None,
        *,
        store: dist.Store | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        """Select the device, then make and verify every group. All ranks call, those in no group too.

        An existing default group is adopted. Otherwise the ranks meet through `store` or `init_method`.
        Raises `GroupStartupError` where it would otherwise hang; call `destroy` before trying again.
        """
        if self._is_stuck:
            raise RuntimeError(
                f"the last start is still blocked on rank {self.global_rank}: exit the process"
            )
        if self.device is not None:
            raise RuntimeError(f"init_dist has already run on rank {self.global_rank}: call destroy first")
        requested = torch.device(device or resolve_device_type(self.config.device))
        strategy = resolve_strategy(self.config.group_strategy, requested.type)
        self.device = select_device(requested, self.global_rank)
        if self.world_parallel_groups:
            startup = _Startup(self, self.device, strategy, on_progress or (lambda phase, steps_done: None))
            self._owns_default_group = not startup.adopting
            self._watchdog = None if self.device.type == "cpu" else startup.watchdog
            startup.watchdog.run(lambda: startup.run(init_method, store))

    def barrier_all(self) -> None:
        """Wait for every rank. A deployment with no parallel group has nothing to wait on."""
        if not self.world_parallel_groups:
            return
        if self.device is None or not dist.is_initialized():
            raise RuntimeError("the groups are not running: call init_dist first")
        on_host = "cpu:" in dist.get_backend_config()
        token = torch.zeros(1, device="cpu" if on_host else self.device)
        try:
            dist.all_reduce(token)
            token.item()  # an accelerator's collective is only queued until its result is read
        except RuntimeError as error:
            raise CollectiveError(f"the barrier of all {self.world_size} ranks failed: {error}") from error

    def destroy(self) -> None:
        """Destroy what `init_dist` made, and leave an adopted default group running."""
        if self._is_stuck:  # shutting a communicator down would wait for the call that is blocked in it
            return
        for transport in self.transports.values():
            groups = dict.fromkeys([transport.device_group, transport.cpu_group])
            transport.close()
            if dist.is_initialized() and not self._owns_default_group:
                for group in filter(None, groups):
                    dist.destroy_process_group(group)
        if dist.is_initialized() and self._owns_default_group:
            dist.destroy_process_group()
        self.device, self._owns_default_group = None, False

    @property
    def _is_stuck(self) -> bool:
        return self._watchdog is not None and self._watchdog.has_left_a_thread

    def _comm_group(self, members: Ranks) -> CommGroup:
        ranks = tuple(sorted(members))
        if len(ranks) > 1 and ranks not in self.transports:
            self.transports[ranks] = Transport(ranks, self.global_rank)
        return CommGroup(members, self.global_rank, self.transports.get(ranks))


class _Startup:
    """One run of `init_dist`, on the watchdog's thread."""

    roll_call: RollCall
    key: str  # keeps this start's store keys apart from an earlier one's

    def __init__(
        self, view: WorkerParallelGroups, device: torch.device, strategy: Strategy, report: ProgressCallback
    ) -> None:
        self.view = view
        self.rank = view.global_rank
        self.device = device
        self.strategy = strategy
        self.report = report
        self.backend = backend_for(device.type, strategy)
        self.timeout_s = view.config.dist_timeout_s
        self.timeout = timedelta(seconds=self.timeout_s)
        self.watchdog = Watchdog(self.timeout_s)
        self.adopting = dist.is_initialized()
        self.disposal = ThreadPoolExecutor(8, "mstar-stand-ins")

    def run(self, init_method: str, store: dist.Store | None) -> None:
        select_device(self.device, self.rank)  # the current device is per thread
        self.report("rendezvous", 0)
        if self.adopting:
            self.adopt_default_group()
        else:
            self.make_default_group(store or init_method)
        steps = creation_steps(self.view.world_parallel_groups, self.rank, self.strategy)
        first_pass = [step for step in steps if step.kind in ("twin", "stand_in")]
        with self.disposal:
            self.make_twins(first_pass)
            for index, step in enumerate(steps[len(first_pass) :], start=len(first_pass)):
                self.report("device_groups", index)
                self.make_device_group(index, step)
            self.report("verifying", len(steps))
            self.verify()

    def agree(self, store: dist.Store, holder: int | None = None) -> int:
        """Meet all ranks and compare plans. Returns the largest group count among them."""
        store = dist.PrefixStore(STORE_PREFIX, store)
        self.roll_call = RollCall(
            store, self.rank, self.view.world_size, self.timeout_s, self.watchdog, holder
        )
        self.key = self.roll_call.next_key("start")
        facts = {
            "world_size": str(self.view.world_size),
            "plan": summary(self.view.world_parallel_groups),
            "node_groups": summary(
                [
                    (each.node_names, each.ranks, each.tp_size, each.sp_size)
                    for each in self.view.config.node_groups
                ]
            ),
            "group_strategy": self.strategy,
            "device": self.device.type,
            "shared_memory": str(self.view.config.shared_memory),
            "torch version": str(torch.__version__),
            "mstar version": __version__,
        }
        count = torch_private.group_count() if self.adopting else 0
        return self.roll_call.agree(self.key, "the rendezvous", facts, count)

    def adopt_default_group(self) -> None:
        if (dist.get_rank(), dist.get_world_size()) != (self.rank, self.view.world_size):
            raise GroupStartupError(
                f"this process is rank {dist.get_rank()} of {dist.get_world_size()} in the default group, "
                f"but the config makes it rank {self.rank} of {self.view.world_size}"
            )
        bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
        backends = dist.get_backend_config()
        # New groups inherit the bound device, and `barrier_all` runs on the default group.
        if bound not in (None, self.device) or not ("cpu:" in backends or f"{self.device.type}:" in backends):
            raise GroupStartupError(
                f"init_dist was given {self.device}, but the default group runs on {bound or backends}"
            )
        # Ordinary groups are named by this count, and members-only ones may have left it unequal.
        torch_private.set_group_count(self.agree(torch_private.default_store()))

    def make_default_group(self, source: dist.Store | str) -> None:
        store = self.find_peers(source)
        with self.roll_call.together(f"{self.key}/default", "the default group"):
            try:
                dist.init_process_group(
                    self.backend,
                    store=dist.PrefixStore(f"{STORE_PREFIX}/{self.key}/groups", store),
                    rank=self.rank,
                    world_size=self.view.world_size,
                    timeout=self.timeout,
                    device_id=None if self.device.type == "cpu" else self.device,
                )
            except RuntimeError:
                # torch has counted the group, and would give the next try's another name than its peers do.
                torch_private.set_group_count(0)
                raise

    def find_peers(self, source: dist.Store | str) -> dist.Store:
        if not isinstance(source, str):
            self.agree(source)
            return source
        deadline = time.monotonic() + self.timeout_s
        holder = store_holder(source)
        frozen = GroupStartupError(
            f"the store at {source} does not answer rank {self.rank} at the rendezvous: "
            f"{name_holder(holder)} is frozen or cut off",
            [] if holder is None else [holder],
        )
        while True:
            left = deadline - time.monotonic()
            self.watchdog.expect(left, frozen)
            store = open_store(source, self.rank, self.timeout_s, left)
            try:
                self.agree(store, holder)
            except StoreLostError:
                # A quick rank can reach the previous start's store just before rank 0 closes it.
                if holder in (None, self.rank) or time.monotonic() > deadline:
                    raise
            else:
                return store

    def make_twins(self, steps: list[Step]) -> None:
        stand_ins = []
        for index, step in enumerate(steps):
            self.report("cpu_groups", index)
            began = time.perf_counter()
            if step.kind == "twin":
                transport = self.view.transports[step.ranks]
                transport.torch_backend.cpu_group = self.make_twin(index, step)
                transport.creation_seconds = time.perf_counter() - began
            elif not self.adopting:
                with self.roll_call.alone(str(step)):
                    stand_ins.append(self.members_only_group(step))
        # Not sooner: up to torch 2.13, destroying a group rewinds the count that names the next twin.
        while stand_ins:
            dist.destroy_process_group(stand_ins[-1])
            # gloo takes 10 ms to let go of the last handle, which the next steps need not wait for.
            self.disposal.submit([stand_ins.pop()].clear)

    def make_twin(self, index: int, step: Step) -> dist.ProcessGroup:
        if self.adopting:  # stand-ins keep equal counters equal, but these may have started unequal
            return make_member_group(self.roll_call, step.ranks, str(step), self.timeout_s)
        with self.roll_call.together(f"{self.key}/{index}", str(step), step.ranks):
            return self.members_only_group(step)

    def members_only_group(self, step: Step) -> dist.ProcessGroup:
        # In an ordinary call, non-members would join an NCCL split that gloo's members never make.
        group: dist.ProcessGroup = dist.new_group(
            list(step.ranks), timeout=self.timeout, backend="gloo", use_local_synchronization=True
        )
        return group

    def make_device_group(self, index: int, step: Step) -> None:
        transport = self.view.transports.get(step.ranks)
        # With a device bound, every rank joins the split. Otherwise a non-member's call returns at once.
        callers = step.ranks if self.device.type == "cpu" else None
        check_in = self.roll_call.together(f"{self.key}/{index}", str(step), callers)
        began = time.perf_counter()
        with check_in if transport or callers is None else contextlib.nullcontext():
            group = dist.new_group(list(step.ranks), timeout=self.timeout, backend=self.backend)
        if transport:
            transport.torch_backend.device_type = self.device.type
            transport.torch_backend.device_group = group
            if step.kind == "mixed":
                transport.torch_backend.cpu_group, transport.creation_seconds = group, 0.0
            transport.creation_seconds += time.perf_counter() - began

    def verify(self) -> None:
        transports = list(self.view.transports.values())
        is_wanted = self.view.config.shared_memory and self.device.type == "cpu"
        candidates = [transport for transport in transports if is_wanted and transport.may_share_memory]
        with Sharing(self.roll_call, self.key, self.timeout_s) as sharing:
            sharing.offer(candidates)
            self.roll_call.meet(f"{self.key}/verify", VERIFICATION)
            sharing.attach(candidates)
            with self.roll_call.guarding(f"{self.key}/verify", VERIFICATION):
                for transport in transports:
                    if verify_members(transport, self.device, vote=sharing.can_share(transport)):
                        sharing.hand_over(transport)
                self.view.barrier_all()
