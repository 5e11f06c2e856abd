"""The handles that flows hold. An object stays in the store for as long as anything refers to its handle."""

import asyncio
import contextlib
import weakref
from collections.abc import Collection
from typing import Any

from mstar.protocol import values
from mstar.protocol.ranks import Refusal, Stored
from mstar.protocol.values import Handle
from mstar.storage.objects import ObjectFolder, writer_of

Write = asyncio.Future[Refusal | str | None]
"""Gives None where the object is whole, else the store's refusal or the fault that ended its rank."""


class Handles:
    def __init__(self, folder: ObjectFolder) -> None:
        self._folder = folder
        self._living: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()
        self._writes: dict[str, Write] = {}

    def unpack(self, data: bytes) -> Any:
        return values.unpack(data, load_handle=self._adopt)

    def adopt_written(self, data: bytes) -> list[Handle]:
        """The handles in `data`, whose objects are whole already."""
        handles: list[Handle] = []
        values.pack(self.unpack(data), handles=handles)
        for handle in handles:
            self.finish_write(Stored(handle.name))
        return handles

    def write_of(self, handle: Handle) -> Write:
        return self._write_of(handle.name)

    def is_lost(self, handle: Handle) -> bool:
        """Whether a cleaner of temporary files has taken the object of a handle that was written."""
        return not self._folder.has(handle.name)

    def is_writing(self, ranks: Collection[int]) -> bool:
        return any(not write.done() and writer_of(name) in ranks for name, write in self._writes.items())

    def finish_write(self, stored: Stored) -> None:
        """Note a write's end. That may come before its handle, which waits for the step's other ranks."""
        if not (write := self._write_of(stored.name)).done():
            write.set_result(stored.refusal)

    def lose_ranks(self, ranks: Collection[int], reason: str) -> None:
        for name, write in self._writes.items():
            if not write.done() and writer_of(name) in ranks:
                write.set_result(reason)

    def sweep(self, ranks: Collection[int]) -> None:
        """Delete what `ranks`, which have ended, wrote for results that never arrived."""
        for name in {*self._folder.names(), *self._writes}.difference(self._living):
            if writer_of(name) in ranks:
                self._delete(name)

    def _write_of(self, name: str) -> Write:
        if name not in self._writes:
            self._writes[name] = asyncio.get_running_loop().create_future()
        return self._writes[name]

    def _adopt(self, handle: Handle) -> Handle:
        if known := self._living.get(name := handle.name):
            return known
        self._living[name], write = handle, self._write_of(name)

        def delete_once_written() -> None:  # the garbage collector may call this on any thread
            with contextlib.suppress(RuntimeError):  # the loop has closed
                write.get_loop().call_soon_threadsafe(write.add_done_callback, lambda _: self._delete(name))

        weakref.finalize(handle, delete_once_written)
        return handle

    def _delete(self, name: str) -> None:
        self._writes.pop(name, None)
        asyncio.get_running_loop().run_in_executor(None, self._folder.delete, name)
