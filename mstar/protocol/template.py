"""Between a host and the template process that forks its ranks: a line of JSON each."""

import os
from pathlib import Path

from msgspec import Struct

from mstar.protocol.hosts import HostFailed, Launch, Prepared
from mstar.protocol.ranks import FromRank, Message


class HostSetup(Struct, frozen=True):
    """The template's first line."""

    config: str  # as JSON
    with_model: bool  # `mstar check` runs none
    hosts: int
    ranks: list[int]
    folder: str
    log_level: int
    share_devices: bool = False
    weight_store: tuple[int, int] | None = None  # its descriptors, which the template and the ranks inherit
    file_record: int | None = None  # likewise
    working_folder: str | None = None  # the server's, when it started
    logs_json: bool = False
    ignore_sigterm: bool = False  # Slurm sends it to every process of a step, and a drain needs the ranks

    @property
    def descriptors(self) -> list[int]:
        return [each for each in (*(self.weight_store or ()), self.file_record) if each is not None]

    def new_working_folder(self) -> str | None:
        """None while this process still has one. torch cannot be imported without."""
        try:
            Path.cwd()
        except FileNotFoundError:
            is_back = self.working_folder and os.access(self.working_folder, os.X_OK)
            return self.working_folder if is_back else self.folder
        return None


class Prepare(Message):
    pass


class Fork(Message):
    launch: Launch
    prepared: Prepared
    threads: int | None  # for each rank, unless the operator has chosen
    address: str  # of this host, as the others reach it
    interface: str


class Kill(Message):
    ranks: list[int]


class KillSent(Message):
    """Answers `Kill`. If a rank then lives on, it is the rank that is stuck and not the template."""

    ranks: list[int]


ToTemplate = Prepare | Fork | Kill
FromTemplate = Prepared | HostFailed | FromRank | KillSent


class RankSetup(Struct, frozen=True):
    host: HostSetup
    fork: Fork
    rank: int


class RunPaths:
    """What a host and its ranks keep in their private folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.socket_file = self.folder / "ranks"
        self.socket = f"ipc://{self.socket_file}"
        self.download_lock = self.folder / "download.lock"
        self.outputs = self.folder / "outputs"
        self.objects = self.folder / "objects"

    def files_of(self, rank: int) -> Path:
        """Emptied each time that the rank is launched."""
        return self.folder / "files" / str(rank)

    def stack(self, rank: int) -> Path:
        return self.files_of(rank) / "stack.txt"


def routing_id(generation: int, rank: int) -> bytes:
    return f"{generation}/{rank}".encode()
