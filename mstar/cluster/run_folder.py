"""What a host keeps in its private folder, which anyone's cleaner may empty or remove while it serves."""

import asyncio
import contextlib
import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import zmq
import zmq.asyncio

from mstar.cluster.errors import Fatal
from mstar.cluster.private_folder import PrivateFolder
from mstar.protocol.template import RunPaths
from mstar.threads import on_daemon_thread

log = logging.getLogger("mstar.hosts")

CHECK_S = 0.5
SETTLE_S = 0.5  # for the cleaner to finish, or it would fail on a folder that is not empty
STACK_BYTES = 20_000
# The cleaner is still at work, or something is short for now.
PASSING_ERRORS = (errno.ENOENT, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class RunFolder:
    """Folders and the socket are made again. The files that cannot be are held open."""

    def __init__(self) -> None:
        self._private = PrivateFolder.in_temporary_folder()
        self.paths = RunPaths(self._private.path)
        self.file_record = tempfile.TemporaryFile("a+b", dir=self.paths.folder)  # noqa: SIM115
        self._stacks: dict[int, int] = {}  # descriptors, by rank
        self._socket: zmq.asyncio.Socket | None = None
        self._has_warned = False

    def listen(self, socket: zmq.asyncio.Socket) -> None:
        self._socket = socket
        try:
            self._restore()
        except OSError as error:
            raise self._lost(error) from None

    async def keep_whole(self) -> None:
        """Raises `Fatal` where it cannot be made again, since no request or recovery could then succeed."""
        while True:
            await asyncio.sleep(CHECK_S)
            if await on_daemon_thread(self._is_whole):
                continue
            if not self._has_warned:
                log.warning(
                    "some or all of %s is gone or cannot be written; making it again", self.paths.folder
                )
            await asyncio.sleep(SETTLE_S)
            try:
                self._restore()
            except OSError as error:
                if error.errno not in PASSING_ERRORS:
                    raise self._lost(error) from None
                if not self._has_warned:
                    log.error("%s", self._lost(error))
                self._has_warned = True
            else:
                self._has_warned = False

    def prepare_for(self, ranks: Iterable[int]) -> None:
        """Before their launch. An error here is left to `keep_whole`, or to the rank that then meets it."""
        with contextlib.suppress(OSError):
            self._restore()
        for rank in ranks:
            if rank in self._stacks:
                os.close(self._stacks.pop(rank))
            if self._private.is_in_place():
                shutil.rmtree(self.paths.files_of(rank), ignore_errors=True)
                with contextlib.suppress(OSError):
                    self.paths.files_of(rank).mkdir(parents=True, exist_ok=True)
                    self._stacks[rank] = os.open(self.paths.stack(rank), os.O_RDONLY | os.O_CREAT, 0o600)

    def stack_of(self, rank: int) -> str:
        """The end of what the rank's faulthandler has written."""
        with contextlib.suppress(OSError, KeyError):
            start = max(0, os.fstat(self._stacks[rank]).st_size - STACK_BYTES)
            return os.pread(self._stacks[rank], STACK_BYTES, start).decode(errors="replace")
        return ""

    def remove(self) -> None:
        while self._stacks:
            os.close(self._stacks.popitem()[1])
        self.file_record.close()
        self._private.remove()

    def _subfolders(self) -> list[Path]:
        return [self.paths.outputs, self.paths.objects, *map(self.paths.files_of, list(self._stacks))]

    def _is_whole(self) -> bool:
        parts = [self.paths.socket_file, *self._subfolders()]
        return self._private.is_in_place() and all(os.access(part, os.W_OK) for part in parts)

    def _lost(self, error: OSError) -> Fatal:
        return Fatal(
            "the temporary folder cannot be used",
            f"the temporary folder {self.paths.folder} cannot be used: {error.strerror}. "
            "Set TMPDIR to a local folder that stays writable",
        )

    def _restore(self) -> None:
        self._private.restore()
        for folder in self._subfolders():
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                tempfile.TemporaryFile(dir=folder).close()  # for its error, which says why
        if self._socket and not self.paths.socket_file.exists():
            try:
                self._socket.bind(self.paths.socket)  # beside the old one: unbinding would cut its ranks off
            except zmq.ZMQError as error:
                raise OSError(error.errno, error.strerror) from None
