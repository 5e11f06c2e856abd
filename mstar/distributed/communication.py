"""`init_dist`: from a deployment config to each rank's running process groups."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from mstar.config import DeploymentConfig
from mstar.distributed.backends.torch_distributed import world_barrier
from mstar.distributed.backends.transport import Transport
from mstar.distributed.comm_group import CommGroup
from mstar.distributed.device_mesh import DeviceMeshes
from mstar.distributed.devices import resolve_device_type, select_device
from mstar.distributed.startup.group_startup import GroupStartup, ProgressCallback
from mstar.distributed.startup.watchdog import Watchdog
from mstar.mesh import AXES, Axis, Instance, Layout, Ranks, resolve_strategy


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
    """One rank's groups: for each instance that it belongs to, a `CommGroup` along each mesh axis."""

    def __init__(
        self, config: DeploymentConfig, layout: Layout, rank: int, instances: list[Instance]
    ) -> None:
        self.config = config
        self.global_rank = rank
        self.world_size = layout.world_size
        self.world_parallel_groups = layout.groups
        self.device: torch.device | None = None
        self.transports: dict[Ranks, Transport] = {}
        self._owns_default_group = False
        self._meshes = DeviceMeshes(config.dist_timeout_s)
        self._watchdog: Watchdog | None = None  # the last start's, if that was on an accelerator
        self._instance_groups = [
            (instance, {axis: self._comm_group(instance.group_along(axis, rank)) for axis in AXES})
            for instance in instances
        ]
        self.transports = dict(sorted(self.transports.items()))
        self.node_to_tp_group = self._groups_by_node("tp")
        self.node_to_sp_group = self._groups_by_node("sp")
        self.node_to_cfg_group = self._groups_by_node("cfg")

    def device_mesh(self, node: str, graph_walk: str | None = None) -> DeviceMesh:
        """This rank's instance of `node` as a torch `DeviceMesh`, with the dimensions "cfg", "sp" and "tp".

        A rank's coordinates are its `CommGroup.rank`s. The call waits for no other rank, and neither does
        slicing or flattening the mesh. It lasts until `destroy`.
        """
        instance, groups = self._instance_of(node, graph_walk)
        if self.device is None or not all(each.backend.is_running for each in self.transports.values()):
            raise RuntimeError("the groups are not running: call init_dist first")
        return self._meshes.of(instance, groups, self.device.type)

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
            startup = GroupStartup(
                self.config,
                rank=self.global_rank,
                world_size=self.world_size,
                groups=self.world_parallel_groups,
                transports=self.transports,
                device=self.device,
                strategy=strategy,
                on_progress=on_progress or (lambda phase, steps_done: None),
            )
            self._owns_default_group = not startup.adopts_default_group
            self._watchdog = None if self.device.type == "cpu" else startup.watchdog
            startup.run(init_method, store)

    def barrier_all(self) -> None:
        """Wait for every rank. A deployment with no parallel group has nothing to wait on."""
        if not self.world_parallel_groups:
            return
        if self.device is None or not dist.is_initialized():
            raise RuntimeError("the groups are not running: call init_dist first")
        world_barrier(self.device, self.world_size)

    def destroy(self) -> None:
        """Destroy what `init_dist` made, and leave an adopted default group running."""
        if self._is_stuck:  # shutting a communicator down would wait for the call that is blocked in it
            return
        self._meshes.close()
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
        return self._watchdog is not None and self._watchdog.has_stuck_thread

    def _instance_of(self, node: str, graph_walk: str | None) -> tuple[Instance, dict[Axis, CommGroup]]:
        for instance, groups in self._instance_groups:
            walks = instance.graph_walks
            if node in instance.nodes and (graph_walk is None or not walks or graph_walk in walks):
                return instance, groups
        where = "" if graph_walk is None else f" in the graph walk {graph_walk}"
        raise KeyError(f"rank {self.global_rank} does not run {node}{where}")

    def _groups_by_node(self, axis: Axis) -> dict[str, CommGroup]:
        """Each node's group along `axis`. A node in several instances gets that of the first."""
        by_node: dict[str, CommGroup] = {}
        for instance, groups in self._instance_groups:
            for node in instance.nodes:
                by_node.setdefault(node, groups[axis])
        return by_node

    def _comm_group(self, members: Ranks) -> CommGroup:
        ranks = tuple(sorted(members))
        if len(ranks) > 1 and ranks not in self.transports:
            self.transports[ranks] = Transport(ranks, self.global_rank)
        return CommGroup(members, self.global_rank, self.transports.get(ranks))
