"""Group start-up, as `init_dist` runs it: rendezvous, gloo twins, device groups, verification.

A *twin* is the gloo group with the same members as a device group. A *stand-in* is the one-rank group that
a non-member makes meanwhile, so that torch's group counters stay equal. docs/process-groups.md says why.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from mstar import __version__
from mstar.config import DeploymentConfig
from mstar.distributed import torch_private
from mstar.distributed.backends.torch_distributed import world_barrier
from mstar.distributed.backends.transport import Transport
from mstar.distributed.devices import backend_for, select_device
from mstar.distributed.errors import GroupStartupError
from mstar.distributed.startup.member_groups import STORE_PREFIX, make_member_group, summary
from mstar.distributed.startup.rendezvous import open_store, store_holder
from mstar.distributed.startup.shm_negotiation import ShmNegotiation
from mstar.distributed.startup.store_barrier import StoreBarrier, StoreLostError, name_holder
from mstar.distributed.startup.verification import verify_members
from mstar.distributed.startup.watchdog import Watchdog
from mstar.mesh import AXES, Ranks, Step, Strategy, creation_steps

# Called with the phase and the number of creation steps done.
ProgressCallback = Callable[[str, int], None]
VERIFICATION = "the verification of the groups"


class GroupStartup:
    """One rank's run of `init_dist`. It makes all `groups`, and fills in this rank's `transports`."""

    # Both are set at the rendezvous.
    barrier: StoreBarrier
    key: str  # the prefix that keeps this start's store keys apart from an earlier one's

    def __init__(
        self,
        config: DeploymentConfig,
        *,
        rank: int,
        world_size: int,
        groups: Sequence[Ranks],
        transports: Mapping[Ranks, Transport],
        device: torch.device,
        strategy: Strategy,
        on_progress: ProgressCallback,
    ) -> None:
        self.config = config
        self.rank = rank
        self.world_size = world_size
        self.groups = groups
        self.transports = transports
        self.device = device
        self.strategy = strategy
        self.on_progress = on_progress
        self.backend_name = backend_for(device.type, strategy)
        self.timeout_s = config.dist_timeout_s
        self.timeout = timedelta(seconds=self.timeout_s)
        self.watchdog = Watchdog(self.timeout_s)
        self.adopts_default_group = dist.is_initialized()

    def run(self, init_method: str, store: dist.Store | None) -> None:
        """Raises `GroupStartupError` where it would otherwise hang."""
        self.watchdog.run(lambda: self.run_phases(init_method, store))

    def run_phases(self, init_method: str, store: dist.Store | None) -> None:
        select_device(self.device, self.rank)  # the current device is per thread, and this is the watchdog's
        self.on_progress("rendezvous", 0)
        if self.adopts_default_group:
            self.adopt_default_group()
        else:
            self.make_default_group(store or init_method)
        steps = creation_steps(self.groups, self.rank, self.strategy)
        first_pass = [step for step in steps if step.kind in ("twin", "stand_in")]
        with ThreadPoolExecutor(8, "mstar-stand-ins") as cleanup:
            self.make_twins(first_pass, cleanup)
            for index, step in enumerate(steps[len(first_pass) :], start=len(first_pass)):
                self.on_progress("device_groups", index)
                self.make_device_group(index, step)
            self.on_progress("verifying", len(steps))
            self.verify()

    def compare_settings(self, store: dist.Store, holder: int | None = None) -> int:
        """Wait for all ranks, and raise if their settings differ. Returns their largest `group_count`."""
        store = dist.PrefixStore(STORE_PREFIX, store)
        self.barrier = StoreBarrier(store, self.rank, self.world_size, self.timeout_s, self.watchdog, holder)
        self.key = self.barrier.next_key("start")
        meshes = [
            (entry.node_names, entry.ranks, *(getattr(entry, f"{axis}_size") for axis in AXES))
            for entry in self.config.node_groups
        ]
        settings = {
            "world_size": str(self.world_size),
            "plan": summary(self.groups),
            "node_groups": summary(meshes),
            "group_strategy": self.strategy,
            "device": self.device.type,
            "shared_memory": str(self.config.shared_memory),
            "torch version": str(torch.__version__),
            "mstar version": __version__,
        }
        count = torch_private.group_count() if self.adopts_default_group else 0
        return self.barrier.wait_and_compare(self.key, "the rendezvous", settings, count)

    def adopt_default_group(self) -> None:
        if (dist.get_rank(), dist.get_world_size()) != (self.rank, self.world_size):
            raise GroupStartupError(
                f"this process is rank {dist.get_rank()} of {dist.get_world_size()} in the default group, "
                f"but the config makes it rank {self.rank} of {self.world_size}"
            )
        bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
        backends = dist.get_backend_config()
        # New groups inherit the bound device, and `barrier_all` runs on the default group.
        if bound not in (None, self.device) or not ("cpu:" in backends or f"{self.device.type}:" in backends):
            raise GroupStartupError(
                f"init_dist was given {self.device}, but the default group runs on {bound or backends}"
            )
        # torch names ordinary groups by this count, which earlier members-only groups may have left unequal.
        torch_private.set_group_count(self.compare_settings(torch_private.default_store()))

    def make_default_group(self, source: dist.Store | str) -> None:
        store = self.rendezvous(source)
        with self.barrier.joint_call(f"{self.key}/default", "the default group"):
            try:
                dist.init_process_group(
                    self.backend_name,
                    store=dist.PrefixStore(f"{STORE_PREFIX}/{self.key}/groups", store),
                    rank=self.rank,
                    world_size=self.world_size,
                    timeout=self.timeout,
                    device_id=None if self.device.type == "cpu" else self.device,
                )
            except RuntimeError:
                # torch may have counted the failed group. A retry would then name it unlike its peers.
                torch_private.set_group_count(0)
                raise

    def rendezvous(self, source: dist.Store | str) -> dist.Store:
        """Open the store, unless `source` is one, and wait there for all ranks."""
        if not isinstance(source, str):
            self.compare_settings(source)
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
            self.watchdog.set_deadline(left, frozen)
            store = open_store(source, self.rank, self.timeout_s, left)
            try:
                self.compare_settings(store, holder)
            except StoreLostError:
                # A quick rank can reach the previous start's store just before rank 0 closes it.
                if holder in (None, self.rank) or time.monotonic() > deadline:
                    raise
            else:
                return store

    def make_twins(self, steps: list[Step], cleanup: Executor) -> None:
        stand_ins = []
        for index, step in enumerate(steps):
            self.on_progress("cpu_groups", index)
            began = time.perf_counter()
            if step.kind == "twin":
                transport = self.transports[step.ranks]
                transport.torch_backend.cpu_group = self.make_twin(index, step)
                transport.creation_seconds = time.perf_counter() - began
            elif not self.adopts_default_group:
                with self.barrier.local_call(str(step)):
                    stand_ins.append(self.make_members_only_group(step))
        # Only after the last twin: up to torch 2.13, destroying a group rewinds the count that names them.
        while stand_ins:
            dist.destroy_process_group(stand_ins[-1])
            # Dropping the last reference to a gloo group blocks for 10 ms, so another thread drops it.
            cleanup.submit([stand_ins.pop()].clear)

    def make_twin(self, index: int, step: Step) -> dist.ProcessGroup:
        if self.adopts_default_group:  # the counters may be unequal already, which stand-ins cannot repair
            return make_member_group(self.barrier, step.ranks, str(step), self.timeout_s)
        with self.barrier.joint_call(f"{self.key}/{index}", str(step), step.ranks):
            return self.make_members_only_group(step)

    def make_members_only_group(self, step: Step) -> dist.ProcessGroup:
        # In an ordinary call, non-members would join an NCCL split that gloo's members never make.
        group: dist.ProcessGroup = dist.new_group(
            list(step.ranks), timeout=self.timeout, backend="gloo", use_local_synchronization=True
        )
        return group

    def make_device_group(self, index: int, step: Step) -> None:
        transport = self.transports.get(step.ranks)
        # With a device bound, every rank joins the split. Otherwise a non-member's call returns at once.
        callers = step.ranks if self.device.type == "cpu" else None
        joint_call = self.barrier.joint_call(f"{self.key}/{index}", str(step), callers)
        began = time.perf_counter()
        with joint_call if transport or callers is None else contextlib.nullcontext():
            group = dist.new_group(list(step.ranks), timeout=self.timeout, backend=self.backend_name)
        if transport:
            transport.torch_backend.device_type = self.device.type
            transport.torch_backend.device_group = group
            if step.kind == "mixed":
                transport.torch_backend.cpu_group, transport.creation_seconds = group, 0.0
            transport.creation_seconds += time.perf_counter() - began

    def verify(self) -> None:
        transports = list(self.transports.values())
        is_wanted = self.config.shared_memory and self.device.type == "cpu"
        candidates = [transport for transport in transports if is_wanted and transport.may_share_memory]
        with ShmNegotiation(self.barrier, self.key, self.timeout_s) as negotiation:
            negotiation.offer(candidates)
            self.barrier.wait(f"{self.key}/verify", VERIFICATION)
            negotiation.attach(candidates)
            with self.barrier.guard(f"{self.key}/verify", VERIFICATION):
                for transport in transports:
                    if verify_members(transport, self.device, vote=negotiation.is_attached(transport)):
                        negotiation.accept(transport)
                world_barrier(self.device, self.world_size)
