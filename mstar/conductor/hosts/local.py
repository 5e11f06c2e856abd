"""The ranks of this machine."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil
import zmq
import zmq.asyncio
from msgspec import msgpack

from mstar.conductor.clock import Clock
from mstar.conductor.hosts.launcher import Launcher
from mstar.conductor.hosts.machine import LOOPBACK, interface_of
from mstar.conductor.private_folder import PrivateFolder
from mstar.config import DeploymentConfig
from mstar.mesh import Layout
from mstar.protocol import hosts
from mstar.protocol.ranks import Exited, FromRank, Spawned, Stack
from mstar.protocol.template import Fork, HostSetup, Kill, Prepare, RunPaths, routing_id

REAP_TIMEOUT_S = 30.0
CHUNK_BYTES = 2**20
STACK_WAIT_S = 0.1
LONGEST_TEMP_PATH = 70  # a socket's whole path must fit in about 100 bytes


class LocalHost:
    """Carries out the conductor's commands here, whether it is in this process or on the leader."""

    def __init__(
        self,
        config: DeploymentConfig,
        index: int = 0,
        host_count: int = 1,
        *,
        with_model: bool = True,
        share_devices: bool = False,
        launcher: Callable[[HostSetup], Launcher] = Launcher,
    ) -> None:
        self.index = index
        self.host_count = host_count
        self.ranks = list(Layout.of(config).ranks_by_host(host_count)[index])
        self.address = LOOPBACK
        self.clock = Clock()
        self.on_event: Callable[[hosts.HostEvent], None] = lambda event: None
        self.prepared: hosts.Prepared | None = None

        parent = tempfile.gettempdir()
        self._folder = PrivateFolder(parent if len(os.fsencode(parent)) <= LONGEST_TEMP_PATH else "/tmp")
        self.paths = RunPaths(self._folder.path)
        self.paths.outputs.mkdir()
        level = logging.getLogger("mstar").getEffectiveLevel()
        self._setup = HostSetup(
            config.model_dump_json(),
            with_model,
            host_count,
            self.ranks,
            str(self.paths.folder),
            level,
            share_devices,
        )
        self._new_launcher = launcher
        self._launcher: Launcher | None = launcher(self._setup)
        self._launcher.send(Prepare())

        self._generation = 0
        self._living: dict[int, int | None] = {}  # each rank's pid, once it has one
        self._orphans: dict[int, psutil.Process] = {}  # of a template that died
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.hwm = 0
        self._socket.bind(self.paths.socket)
        self._async_socket: zmq.asyncio.Socket | None = None
        self._slow_commands: asyncio.Queue[hosts.End | hosts.DumpStacks] = asyncio.Queue()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read_ranks(), name="the reader of the ranks")
            tasks.create_task(self._read_template(), name="the reader of the template")
            while True:
                match command := await self._slow_commands.get():
                    case hosts.End():
                        self.on_event(await self.end_ranks())
                    case hosts.DumpStacks():
                        await self._dump_stacks(command)

    def send(self, command: hosts.HostCommand) -> None:
        match command:
            case hosts.Deliver() if self._async_socket:
                order = msgpack.encode(command.order)
                for rank in command.ranks:
                    self._async_socket.send_multipart(
                        [routing_id(command.generation, rank), order], copy=False
                    )
            case hosts.Launch():
                self._launch(command.generation)
            case hosts.ReadChunk():
                self.on_event(self._read_chunk(command))
            case hosts.End() | hosts.DumpStacks():
                self._slow_commands.put_nowait(command)

    async def end_ranks(self, patience_s: float | None = None) -> hosts.Ended:
        patience_s = patience_s or REAP_TIMEOUT_S
        if (launcher := self._launcher) and self._living:
            launcher.send(Kill())
            if not await self.clock.until(lambda: not self._living, patience_s / 3):
                launcher.kill()  # it may be the one that is stuck, and its death kills its ranks too
        await self.clock.until(lambda: not self._survivors(), patience_s * 2 / 3)
        return hosts.Ended(self._survivors())

    def rank_file(self, name: str) -> Path:
        if not name.isalnum():
            raise FileNotFoundError(f"{name!r} is not the name of a result file")
        return self.paths.rank_files / name

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        self._context.destroy(linger=0)
        self._folder.remove()

    def _launch(self, generation: int) -> None:
        assert self.prepared
        shutil.rmtree(self.paths.rank_files, ignore_errors=True)
        self.paths.rank_files.mkdir(parents=True, exist_ok=True)
        self._generation, self._living, self._orphans = generation, dict.fromkeys(self.ranks), {}
        self._launcher = self._launcher or self._new_launcher(self._setup)
        self._launcher.send(Fork(generation, self.prepared, self.address, interface_of(self.address)))
        self.clock.notify()

    async def _read_ranks(self) -> None:
        self._async_socket = zmq.asyncio.Socket.from_socket(self._socket)
        decoder = msgpack.Decoder(FromRank)
        while True:
            _, message = await self._async_socket.recv_multipart()
            self.on_event(decoder.decode(message))

    async def _read_template(self) -> None:
        while await self.clock.until(lambda: self._launcher):
            assert self._launcher
            async for event in self._launcher.events():
                self._from_template(event)
            code, self._launcher = self._launcher.close(), None
            if not self.prepared:
                self.on_event(hosts.HostFailed(f"the process that starts the ranks ended with {code}"))
            for rank, pid in list(self._living.items()):
                with contextlib.suppress(psutil.Error):
                    self._orphans |= {rank: psutil.Process(pid)} if pid else {}
                note = f"It was killed because its parent, the template process, ended with {code}."
                self._from_template(FromRank(self._generation, rank, Exited(-signal.SIGKILL, note)))

    def _from_template(self, event: hosts.HostEvent) -> None:
        match event:
            case hosts.Prepared():
                self.prepared = event
            case hosts.HostFailed():  # it came in place of the ranks
                self._living = {rank: pid for rank, pid in self._living.items() if pid}
            case FromRank(rank=rank, report=Spawned(pid=pid)):
                self._living[rank] = pid
            case FromRank(rank=rank, report=Exited(code=code, stack=note)):
                self._living.pop(rank, None)
                event = FromRank(event.generation, rank, Exited(code, note or self._stack_of(rank)))
        self.on_event(event)
        self.clock.notify()

    def _survivors(self) -> list[int]:
        survivors = list(self._living)
        for rank, process in self._orphans.items():
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    survivors.append(rank)
        return survivors

    async def _dump_stacks(self, command: hosts.DumpStacks) -> None:
        for rank in command.ranks:
            # The file appears just before the handler is installed; until then the signal would kill.
            if (pid := self._living.get(rank)) and self.paths.stack(rank).exists():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGUSR1)
        await self.clock.until(lambda: all(map(self._stack_of, command.ranks)), 5 * STACK_WAIT_S)
        await asyncio.sleep(STACK_WAIT_S)  # it is written a line at a time
        for rank in command.ranks:
            self.on_event(FromRank(command.generation, rank, Stack(self._stack_of(rank))))

    def _stack_of(self, rank: int) -> str:
        try:
            return self.paths.stack(rank).read_text(errors="replace")[-20_000:]
        except OSError:
            return ""

    def _read_chunk(self, command: hosts.ReadChunk) -> hosts.Chunk:
        try:
            with self.rank_file(command.name).open("rb") as file:
                file.seek(command.offset)
                return hosts.Chunk(command.id, file.read(CHUNK_BYTES))
        except OSError as error:
            return hosts.Chunk(command.id, b"", str(error))
