"""The process that imports everything once and forks the ranks of each generation.

It never touches an accelerator or starts a thread pool: a child of such a process cannot use either.
Whatever does runs in a throwaway child.
"""

import gc
import logging
import os
import select
import shutil
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec import json

from mstar.config import ConfigError, DeploymentConfig
from mstar.logs import configure_logging
from mstar.mesh import Layout
from mstar.protocol.hosts import HostFailed
from mstar.protocol.ranks import Exited, FromRank, Paused, Report, Spawned
from mstar.protocol.template import (
    Fork,
    FromTemplate,
    HostSetup,
    Kill,
    KillSent,
    Prepare,
    RankSetup,
    ToTemplate,
)
from mstar.worker import allocator, processes

log = logging.getLogger("mstar.template")


class Template:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._unread = b""
        self._ranks: dict[int, tuple[int, int]] = {}  # generation and rank, by pid
        self._preparer: int | None = None
        self._must_spawn: bool | None = None
        self._chose_allocator = allocator.use_expandable_segments()
        self._setup = json.decode(self._read_line(), type=HostSetup)
        self._config = DeploymentConfig.model_validate_json(self._setup.config)

    def run(self, parent: int) -> NoReturn:
        # The channel's end tells of the server's death too, but only once the imports are done.
        signal.signal(processes.SERVER_DIED, lambda *_: self._leave(parent))
        processes.signal_on_parent_death(processes.SERVER_DIED, parent)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup would have the ranks ignore
        if self._setup.ignore_sigterm:  # the ranks inherit this, and are always ended with SIGKILL
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        processes.name_process("mstar-template")
        processes.pass_on_exec(self._setup.descriptors, passed=False)
        configure_logging(self._setup.log_level, as_json=self._setup.logs_json)
        wake, waker = socket.socketpair()
        waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        gc.disable()  # imports leave little garbage, and a collection in a child would copy every page
        while True:
            ready = [self._channel] if self._unread else select.select([self._channel, wake], [], [])[0]
            try:
                if wake in ready:
                    wake.recv(4096)
                    self._reap()
                if self._channel in ready:
                    self._handle(json.decode(self._read_line(), type=ToTemplate))
            except (EOFError, ConnectionError):
                self._leave(parent)

    def _handle(self, command: ToTemplate) -> None:
        try:
            match command:
                case Prepare():
                    self._prepare()
                case Fork():
                    self._fork_ranks(command)
                case Kill():
                    for pid, (_, rank) in self._ranks.items():
                        if rank in command.ranks:
                            processes.kill(pid)
                    self._send(KillSent(command.ranks))
        except ConfigError as error:
            self._send(HostFailed(str(error), is_bad_config=True))

    def _prepare(self) -> None:
        from mstar.worker.prepare import prepare_host

        self._preparer = processes.fork(lambda: self._send(prepare_host(self._setup, self._config)))
        self._import_rank_code()

    def _import_rank_code(self) -> None:
        from mstar.worker.rank import node_classes

        if self._setup.with_model:
            node_classes(self._config.model, Layout.of(self._config).instances, self._setup.ranks)
        gc.freeze()

    def _fork_ranks(self, fork: Fork) -> None:
        from mstar.worker.prepare import forked_child_can_use

        if folder := self._setup.new_working_folder():
            os.chdir(folder)
        self._import_rank_code()
        if self._must_spawn is None:
            device_type = fork.prepared.device_type
            self._must_spawn = device_type == "xpu" or not forked_child_can_use(device_type)
            if self._must_spawn:
                log.warning("a forked process cannot use %s here, so each rank starts afresh", device_type)
                if self._chose_allocator:
                    allocator.drop_expandable_segments()
        for rank in fork.launch.ranks:
            pid = processes.fork(partial(self._become_rank, RankSetup(self._setup, fork, rank)))
            self._ranks[pid] = fork.launch.generation, rank
            self._report(pid, Spawned(pid))

    def _become_rank(self, setup: RankSetup) -> None:
        from mstar.worker.rank import run_rank

        self._channel.close()
        if self._must_spawn:
            file = Path(self._setup.folder, f"rank-{setup.rank}.json")
            file.write_bytes(json.encode(setup))
            processes.pass_on_exec(self._setup.descriptors, passed=True)
            os.execv(sys.executable, [sys.executable, "-P", "-m", "mstar.worker.rank", str(file)])
        gc.enable()
        run_rank(setup)

    def _reap(self) -> None:
        for pid in list(self._ranks):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not changed:
                continue
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                self._report(pid, Paused(os.WIFSTOPPED(status)))
            else:
                processes.kill_group(pid)
                self._report(pid, Exited(os.waitstatus_to_exitcode(status)))
                del self._ranks[pid]
        if self._preparer:
            changed, status = os.waitpid(self._preparer, os.WNOHANG)
            if changed:
                self._preparer = None
                if code := os.waitstatus_to_exitcode(status):
                    self._send(
                        HostFailed(f"the process that finds the devices and the checkpoint ended with {code}")
                    )

    def _leave(self, parent: int) -> NoReturn:
        """If the server has died, it had no chance to tidy up. If it lives, it still needs the folder."""
        for pid in self._ranks:
            processes.kill(pid)
        deadline = time.monotonic() + 1  # its threads end one by one, and only the last makes us an orphan
        while os.getppid() == parent and time.monotonic() < deadline:
            time.sleep(0.01)
        if os.getppid() != parent:
            shutil.rmtree(self._setup.folder, ignore_errors=True)
        os._exit(0)

    def _report(self, pid: int, report: Report) -> None:
        self._send(FromRank(*self._ranks[pid], report))

    def _send(self, event: FromTemplate) -> None:
        self._channel.sendall(json.encode(event) + b"\n")

    def _read_line(self) -> bytes:
        while b"\n" not in self._unread:
            if not (received := self._channel.recv(2**16)):
                raise EOFError
            self._unread += received
        line, self._unread = self._unread.split(b"\n", 1)
        return line


if __name__ == "__main__":
    Template(socket.socket(fileno=int(sys.argv[1]))).run(parent=int(sys.argv[2]))
