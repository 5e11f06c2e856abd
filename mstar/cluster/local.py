"""The ranks of this machine: launching them, passing their messages on, and killing them."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import zmq
import zmq.asyncio
from msgspec import msgpack, structs

from mstar.checkpoint.kept.weight_store import WeightStore
from mstar.cluster.children import Reaper, describe_exit, unreaped_exit_code
from mstar.cluster.clock import TICK_S, Clock
from mstar.cluster.launcher import Launcher, threads_for
from mstar.cluster.machine import LOOPBACK, interface_of
from mstar.cluster.run_folder import RunFolder
from mstar.config import DeploymentConfig
from mstar.logs import logs_json
from mstar.mesh import Layout
from mstar.protocol import hosts
from mstar.protocol.ranks import Exited, FromRank, Spawned, Stack
from mstar.protocol.template import (
    Fork,
    FromTemplate,
    HostSetup,
    Kill,
    KillSent,
    Prepare,
    routing_id,
)

log = logging.getLogger("mstar.hosts")

REAP_TIMEOUT_S = 30.0
TRIM_TIMEOUT_S = 10.0
CHUNK_BYTES = 2**20
STACK_WAIT_S = 0.1
TICKS_TO_REAP = 2  # after which the host reports an exit in the template's place


@dataclass
class RankProcess:
    """A rank from its launch until the template has reaped it."""

    generation: int
    pid: int | None = None
    was_sent_kill: bool = False
    ticks_unreaped: int = 0


def _working_folder() -> str | None:
    """None if it has been removed, or if its name is not text that JSON could carry."""
    with contextlib.suppress(FileNotFoundError, UnicodeEncodeError):
        return str(Path.cwd()).encode().decode()
    return None


class LocalHost:
    """Carries out the leader's commands here, whether the leader is this process or another host."""

    def __init__(
        self,
        index: int,
        setup: HostSetup,
        folder: RunFolder,
        launcher: Launcher,
        weights: WeightStore | None,
    ) -> None:
        self.index = index
        self.host_count = setup.hosts
        self.ranks = setup.ranks
        self.paths = folder.paths
        self.address = LOOPBACK  # as the other hosts reach this one
        self.leader_address = LOOPBACK
        self.clock = Clock()
        self.events: asyncio.Queue[hosts.HostEvent] = asyncio.Queue()
        self.prepared: hosts.Prepared | None = None
        self._setup = setup
        self._folder = folder
        self._weights = weights
        self._launcher: Launcher | None = launcher
        self._living: dict[int, RankProcess] = {}
        self._orphans: dict[int, psutil.Process] = {}  # of a template that died
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.hwm = 0
        self._slow_commands: asyncio.Queue[hosts.End | hosts.DumpStacks | hosts.Trim] = asyncio.Queue()

    @classmethod
    def start(
        cls,
        config: DeploymentConfig,
        index: int = 0,
        host_count: int = 1,
        *,
        with_model: bool = True,
        share_devices: bool = False,
        ignore_sigterm: bool = False,
    ) -> Self:
        """Start the template, which goes on to find the devices and the checkpoint. Call `close` later."""
        ranks = list(Layout.of(config).ranks_by_host(host_count)[index])
        folder = RunFolder()
        level = logging.getLogger("mstar").getEffectiveLevel()
        weights = WeightStore.create(TRIM_TIMEOUT_S) if with_model and config.keep_weights else None
        setup = HostSetup(
            config.model_dump_json(),
            with_model,
            host_count,
            ranks,
            str(folder.paths.folder),
            level,
            share_devices,
            weights.descriptors if weights else None,
            folder.file_record.fileno(),
            _working_folder(),
            logs_json(),
            ignore_sigterm,
        )
        launcher = Launcher.start(setup)
        launcher.send(Prepare())
        return cls(index, setup, folder, launcher, weights)

    async def run(self) -> None:
        self._folder.listen(self._socket)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read_ranks(), name="the reader of the ranks")
            tasks.create_task(self._read_template(), name="the reader of the template")
            tasks.create_task(self._watch_template(), name="the watcher of the template")
            tasks.create_task(self._folder.keep_whole(), name="the keeper of the temporary folder")
            while True:  # a task for each, so that one domain's stuck rank delays no other's restart
                match command := await self._slow_commands.get():
                    case hosts.End():
                        tasks.create_task(self._end(command))
                    case hosts.DumpStacks():
                        tasks.create_task(self._dump_stacks(command))
                    case hosts.Trim():
                        tasks.create_task(self._trim(command))

    def send(self, command: hosts.HostCommand) -> None:
        match command:
            case hosts.Deliver():
                order = msgpack.encode(command.order)
                for rank in command.ranks:
                    self._socket.send_multipart([routing_id(command.generation, rank), order], copy=False)
            case hosts.Launch():
                self._launch(command)
            case hosts.ReadChunk():
                self.events.put_nowait(self._read_chunk(command))
            case hosts.End() | hosts.DumpStacks() | hosts.Trim():
                self._slow_commands.put_nowait(command)

    async def end_ranks(self, ranks: Collection[int], patience_s: float | None = None) -> list[int]:
        """Kill `ranks` and wait until they have gone. Returns those that survived."""
        patience_s = patience_s or REAP_TIMEOUT_S

        def is_template_behind() -> bool:
            return any(not self._living[rank].was_sent_kill for rank in ranks if rank in self._living)

        if (launcher := self._launcher) and is_template_behind():
            launcher.send(Kill(list(ranks)))
            if not await self.clock.until(lambda: not is_template_behind(), patience_s / 3):
                launcher.kill()  # it is stuck, and its death kills every rank of this host
        await self.clock.until(lambda: not self._survivors(ranks), patience_s * 2 / 3)
        return self._survivors(ranks)

    def rank_file(self, rank: int, name: str) -> Path:
        if not name.isalnum():
            raise FileNotFoundError(f"{name!r} is not the name of a result file")
        return self.paths.files_of(rank) / name

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        self._context.destroy(linger=0)
        self._folder.remove()
        if self._weights:
            self._weights.close()
            self._weights = None

    def _launch(self, command: hosts.Launch) -> None:
        assert self.prepared
        self.ranks = sorted({*self.ranks, *command.ranks})  # an edit of the config may add some
        self._folder.prepare_for(command.ranks)
        for rank in command.ranks:
            self._living[rank] = RankProcess(command.generation)
            self._orphans.pop(rank, None)
        address = self.address if command.spans_hosts else LOOPBACK
        self._launcher = self._launcher or Launcher.start(self._setup)
        if command.objects:
            command.objects = structs.replace(command.objects, address=self.leader_address)
        threads = None if "OMP_NUM_THREADS" in os.environ else threads_for(len(command.host_ranks))
        self._launcher.send(Fork(command, self.prepared, threads, address, interface_of(address)))
        self.clock.notify()

    async def _end(self, command: hosts.End) -> None:
        self.events.put_nowait(hosts.Ended(command.id, await self.end_ranks(command.ranks)))

    async def _trim(self, command: hosts.Trim) -> None:
        try:
            if self._weights and (freed := await asyncio.to_thread(self._weights.trim, command.ranks)):
                log.info("freed %.0f MB of kept weights that no rank uses", freed / 1e6)
        except OSError as error:
            log.warning("could not free the kept weights that no rank uses: %s", error)

    async def _read_ranks(self) -> None:
        decoder = msgpack.Decoder(FromRank)
        while True:
            _, message = await self._socket.recv_multipart()
            self.events.put_nowait(decoder.decode(message))

    async def _read_template(self) -> None:
        while await self.clock.until(lambda: self._launcher):
            assert self._launcher
            async for event in self._launcher.events():
                self._handle(event)
            code, self._launcher = self._launcher.close(), None
            self._lose_template(-signal.SIGKILL if code is None else code)

    def _lose_template(self, code: int) -> None:
        if not self.prepared:
            self._handle(
                hosts.HostFailed(f"the template process, which starts the ranks, {describe_exit(code)}")
            )
        note = f"It was killed because its parent, the template process, {describe_exit(code)}."
        for rank, process in list(self._living.items()):
            if process.pid:
                with contextlib.suppress(psutil.Error):
                    self._orphans[rank] = psutil.Process(process.pid)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # what the rank has started
            self._handle(FromRank(process.generation, rank, Exited(-signal.SIGKILL, note, code)))

    async def _watch_template(self) -> None:
        """A rank's exit is the template's to report, so one that does not run would keep health green."""
        reaper = Reaper()
        while True:
            reaper.reap(self.clock.now(), self._launcher.pid if self._launcher else None)
            if self._launcher and self._launcher.resume_if_stopped():
                log.warning("the template process was stopped by a signal; it has been told to continue")
            elif self._launcher:
                self._report_unreaped_ranks(self._launcher.pid)
            await asyncio.sleep(TICK_S)

    def _report_unreaped_ranks(self, template: int) -> None:
        """Report dead ranks that the template has not reaped, as happens under a debugger."""
        for rank, process in self._living.items():
            if process.pid and (code := unreaped_exit_code(process.pid, template)) is not None:
                process.ticks_unreaped += 1
                if process.ticks_unreaped == TICKS_TO_REAP:
                    log.warning("the template process does not answer: it has not reaped rank %d", rank)
                    exited = Exited(code, self._folder.stack_of(rank))
                    self.events.put_nowait(FromRank(process.generation, rank, exited))

    def _handle(self, event: FromTemplate) -> None:
        match event:
            case hosts.Prepared():
                self.prepared = event
            case hosts.HostFailed():  # the ranks that were asked for will not come
                self._living = {rank: process for rank, process in self._living.items() if process.pid}
            case KillSent():
                for rank in self._living.keys() & event.ranks:
                    self._living[rank].was_sent_kill = True
            case FromRank(rank=rank, report=Spawned(pid=pid)):
                self._living[rank] = RankProcess(event.generation, pid)
            case FromRank(rank=rank, report=Exited() as exited):
                self._living.pop(rank, None)
                exited.stack = exited.stack or self._folder.stack_of(rank)
        if not isinstance(event, KillSent):
            self.events.put_nowait(event)
        self.clock.notify()

    def _survivors(self, ranks: Collection[int]) -> list[int]:
        survivors = [rank for rank in ranks if rank in self._living]
        for rank, process in self._orphans.items():
            with contextlib.suppress(psutil.Error):
                if rank in ranks and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    survivors.append(rank)
        return survivors

    async def _dump_stacks(self, command: hosts.DumpStacks) -> None:
        """Ask ranks for their stacks, but only those that have said hello: the signal kills the others."""
        for rank, process in self._living.items():
            if process.pid and rank in command.ranks and process.generation == command.generation:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGUSR1)
        await self.clock.until(lambda: all(map(self._folder.stack_of, command.ranks)), 5 * STACK_WAIT_S)
        await asyncio.sleep(STACK_WAIT_S)  # it is written a line at a time
        for rank in command.ranks:
            self.events.put_nowait(FromRank(command.generation, rank, Stack(self._folder.stack_of(rank))))

    def _read_chunk(self, command: hosts.ReadChunk) -> hosts.Chunk:
        try:
            with self.rank_file(command.rank, command.name).open("rb") as file:
                file.seek(command.offset)
                return hosts.Chunk(command.id, file.read(CHUNK_BYTES))
        except OSError as error:
            return hosts.Chunk(command.id, b"", str(error), error.errno)
