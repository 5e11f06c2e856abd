"""One rank: join the mesh, load its nodes, run steps, report."""

import contextlib
import faulthandler
import os
import resource
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from filelock import FileLock
from msgspec import json

from mstar.checkpoint.locate import download
from mstar.config import DeploymentConfig
from mstar.config.live import LIVE_FIELDS, with_live_fields
from mstar.distributed import CollectiveError, CommGroup, GlobalParallelConfig, GroupStartupError
from mstar.distributed.startup.rendezvous import connect_store, host_store
from mstar.layers.attention_kernel import avoid_cudnn_attention
from mstar.logs import configure_logging
from mstar.memory.plan import ACCELERATOR_MARGIN
from mstar.mesh import Instance, Ranks
from mstar.mesh.placement import find_domains
from mstar.models import Checkpoint, Node, NodeContext
from mstar.models.registry import import_class, model_class
from mstar.protocol import ranks as messages
from mstar.protocol.template import RankSetup, RunPaths
from mstar.storage.folders import remake
from mstar.storage.object_server import RemoteObjects
from mstar.storage.objects import ObjectFolder, Objects
from mstar.worker.device_trial import DeviceTrial
from mstar.worker.failures import describe_failure
from mstar.worker.link import Link
from mstar.worker.loading import load_nodes, open_source
from mstar.worker.measure import measure_groups
from mstar.worker.processes import name_process, pass_on_exec
from mstar.worker.room import free_bytes, use_groups
from mstar.worker.steps import StepRunner

# A rank that has raised waits this long for its host to end it.
LINGER_S = 120


def node_classes(model: str, instances: Iterable[Instance], ranks: Iterable[int]) -> dict[str, type[Node]]:
    """Import the nodes that run on any of `ranks`. All ranks load theirs in this one order."""
    family, ranks = model_class(model), set(ranks)
    placed = {node for each in instances if not ranks.isdisjoint(each.ranks) for node in each.nodes}
    return {node: import_class(path, Node) for node, path in family.nodes.items() if node in placed}


class Rank:
    def __init__(self, setup: RankSetup) -> None:
        self.setup = setup
        self.launch = launch = setup.fork.launch
        own, leaders = map(DeploymentConfig.model_validate_json, (setup.host.config, launch.config))
        self.config = config = with_live_fields(own, leaders)
        for adapter, file in zip(config.adapters, setup.fork.prepared.adapter_files, strict=False):
            adapter.path = file
        self.paths = RunPaths(setup.host.folder)
        self.device = _device_of(setup)
        # The domain is this process's torch world. Whatever leaves the view is put in the config's numbers.
        (domain,) = find_domains(launch.instances or [Instance(("none",), (setup.rank,), 1, 1)])
        self.domain = domain
        views = GlobalParallelConfig(domain.torch_config(config)).per_worker_config
        self.view = views[f"worker-{domain.ranks.index(setup.rank)}"]
        self.transports = {domain.config_ranks(ranks): each for ranks, each in self.view.transports.items()}
        # Often enough that the counts are fresh when either deadline passes.
        beat_s = max(0.02, min(1.0, config.heartbeat_timeout_s / 5, config.step_deadline_s / 5))
        self.link = Link(self.paths, launch.generation, setup.rank, beat_s)
        self.runner: StepRunner | None = None
        self.trial: DeviceTrial | None = None
        self.files = self.paths.files_of(setup.rank)
        self.store: torch.distributed.Store | None = None
        self.step: int | None = None
        self.advances = 0
        self.downloaded: tuple[int, int] | None = None

    def run(self) -> None:
        self.link.start_heartbeats(self.heartbeat)
        try:
            self.say_hello()
            with torch.inference_mode():
                while True:
                    self.handle(self.link.next_order())
        except BaseException as error:
            self.report_failure(error)
            time.sleep(LINGER_S)

    def report_failure(self, error: BaseException) -> None:
        failed = describe_failure(error, self.step)
        if isinstance(error, CollectiveError | GroupStartupError):
            failed.message, failed.traceback = map(
                self.domain.in_config_numbers, (failed.message, failed.traceback)
            )
        if isinstance(error, GroupStartupError):
            failed.missing_ranks = self.domain.config_ranks(error.missing_ranks)
        self.link.report(failed)

    def say_hello(self) -> None:
        address = None
        if self.view.global_rank == 0 and self.view.world_parallel_groups:
            self.store = store = host_store(self.setup.fork.address, 0, self.config.dist_timeout_s)
            address = self.setup.fork.address, store.port
        self.link.say_hello(messages.Hello(str(self.device), address))

    def handle(self, order: messages.Order | None) -> None:
        match order:
            case messages.RunStep() if self.runner:
                self.step = order.id
                with contextlib.suppress(OSError):  # a step that writes no file need not fail for that
                    remake(self.files, self.paths.folder)
                self.runner.run(order)
                self.step = None
            case messages.Release() if self.runner:
                self.runner.release(order.request)
            case messages.TryDevice() if self.trial:
                self.link.report(messages.TryingDevice(True))
                self.trial.run()
                self.link.report(messages.TryingDevice(False))
            case messages.Reconfigure():  # in place, since the nodes hold this object
                edited = DeploymentConfig.model_validate_json(order.config)
                for name in LIVE_FIELDS:
                    setattr(self.config, name, getattr(edited, name))
            case messages.Rendezvous():
                self.join_mesh(order.store)
            case messages.Load():
                self.load(self.config.offload is True or self.setup.rank in order.offloading_ranks)
            case messages.FindRoom():
                shared = sorted(self.view.transports.items())
                use_groups(
                    (CommGroup(ranks, self.view.global_rank, each) for ranks, each in shared), self.device
                )
                self.link.report(messages.FoundRoom(free_bytes(self.device)))
            case messages.Measure():
                self.link.report(messages.Measured(measure_groups(self.view, self.domain, self.device)))
        if self.runner:
            self.runner.drop_released()

    def join_mesh(self, address: tuple[str, int] | None) -> None:
        self.enter("rendezvous")
        if address and self.store is None:
            self.store = connect_store(*address, self.config.dist_timeout_s, self.config.dist_timeout_s)
        for ranks, transport in self.transports.items():
            transport.may_share_memory = set(ranks) <= set(self.launch.host_ranks)
        self.view.init_dist(device=self.device, store=self.store, on_progress=self.enter)
        groups = [
            messages.GroupFacts(
                ranks,
                each.creation_seconds,
                "shared_memory" if each.uses_shared_memory else "torch",
            )
            for ranks, each in self.transports.items()
        ]
        self.link.report(messages.GroupsReady(groups))

    def load(self, offloads: bool) -> None:
        classes = node_classes(self.config.model, self.launch.instances, [self.setup.rank])
        located = self.setup.fork.prepared.checkpoint
        checkpoint = Checkpoint(*located) if located else None
        if checkpoint and checkpoint.repo:
            chosen = self.setup.fork.prepared.weight_files or {}
            files = [file for name, node in classes.items() for file in chosen.get(name, node.weight_files)]
            with FileLock(self.paths.download_lock):  # the host's first rank downloads, and the rest find it
                download(checkpoint, files, self.note_download)
            self.enter("loading")
        self.hold_to_device_memory()
        self.trial = DeviceTrial(self.device)

        def context_of(name: str) -> NodeContext:
            return NodeContext(
                self.config,
                Path(checkpoint.folder) if checkpoint else None,
                self.device,
                getattr(torch, self.config.dtype_on(self.device.type)),
                self.view.node_to_tp_group[name].renumbered(self.domain.ranks),
                self.view.node_to_sp_group[name].renumbered(self.domain.ranks),
                self.view.node_to_cfg_group[name].renumbered(self.domain.ranks),
                lambda: self.view.device_mesh(name),
                self.advance,
                offloads,
            )

        # A rank that only tries its device must not count as a load that needs no weights.
        nodes = load_nodes(open_source(self.setup, self.config), classes, context_of) if classes else {}
        self.runner = StepRunner(
            nodes, self.setup.rank, self.files, self.open_objects(), self.link.report, self.count_collectives
        )
        self.link.report(messages.Loaded(self.runner.batched_methods()))

    def hold_to_device_memory(self) -> None:
        """So that a rank that the plan is wrong about fails a request, and not a neighbour on its device."""
        if self.device.type == "cuda" and self.config.device_memory and self.setup.host.share_devices:
            allowed = max(0, self.config.device_memory - ACCELERATOR_MARGIN.fixed)
            total = torch.cuda.get_device_properties(self.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), self.device)

    def count_collectives(self) -> dict[Ranks, int]:
        return {ranks: transport.collectives_entered for ranks, transport in self.transports.items()}

    def open_objects(self) -> Objects:
        if not self.launch.objects:
            return ObjectFolder(self.paths.objects)
        # Longer than a host may be silent, so that a cut link counts as a lost host and not as an error here.
        return RemoteObjects(self.launch.objects, 2 * self.config.heartbeat_timeout_s + 5)

    def enter(self, phase: str, creation_steps_done: int = 0) -> None:
        self.link.report(messages.Progress(phase, creation_steps_done))

    def advance(self) -> None:
        self.advances += 1

    def note_download(self, done: int, total: int) -> None:
        if (done, total) != self.downloaded:
            self.downloaded = done, total
            self.advance()

    def heartbeat(self) -> messages.Heartbeat:
        return messages.Heartbeat(
            self.link.ticks,
            self.advances,
            self.count_collectives(),
            self.downloaded,
            self.peak_memory(),
            self.runner.requests_held if self.runner else 0,
        )

    def peak_memory(self) -> int:
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
                1 if sys.platform == "darwin" else 1024
            )
        accelerator = getattr(torch, self.device.type)
        # Not before the main thread has chosen the device, or this thread would open a context on another.
        return int(accelerator.max_memory_allocated(self.device)) if self.runner else 0


def _device_of(setup: RankSetup) -> torch.device:
    kind, local_rank = setup.fork.prepared.device_type, setup.fork.launch.host_ranks.index(setup.rank)
    if kind == "cpu":
        return torch.device("cpu")
    if setup.host.share_devices:
        local_rank %= getattr(torch, kind).device_count()
    return torch.device(kind, local_rank)


def run_rank(setup: RankSetup) -> None:
    name_process(f"mstar-rank-{setup.rank}")
    pass_on_exec(setup.host.descriptors, passed=False)  # or a program that a node starts would hold them
    configure_logging(setup.host.log_level, setup.rank, as_json=setup.host.logs_json)
    if setup.fork.threads and setup.fork.threads != torch.get_num_threads():  # the number of ranks was edited
        torch.set_num_threads(setup.fork.threads)
    avoid_cudnn_attention()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", setup.fork.interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={setup.fork.interface}")  # without "=", eth1 matches eth10
    if setup.host.share_devices:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ["NCCL_HOSTID"] = f"mstar-rank-{setup.rank}"
    paths = RunPaths(setup.host.folder)
    remake(paths.files_of(setup.rank), paths.folder)
    with paths.stack(setup.rank).open("a") as stacks:
        # faulthandler needs no GIL, so it answers from inside a stuck C call and from a crash.
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        Rank(setup).run()


if __name__ == "__main__":
    run_rank(json.decode(Path(sys.argv[1]).read_bytes(), type=RankSetup))
