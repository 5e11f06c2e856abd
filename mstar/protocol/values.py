"""The arguments and results of steps: msgpack, plus tensors and files."""

from collections.abc import Callable
from typing import Any

from msgspec import msgpack

_TENSOR = 1
_FILE = 2
_HANDLE = 3


class ResultFile:
    """A large result that a node wrote to disk. The flow gets at it with `Session.fetch`."""

    def __init__(self, rank: int, name: str) -> None:
        self.rank = rank
        self.name = name


class Handle:
    """Stands for a large tensor, whose bytes are in the object store under `name`."""

    def __init__(self, name: str, dtype: str, shape: list[int]) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = shape


def pack(
    value: object,
    save_tensor: Callable[[Any], bytes | Handle] | None = None,
    handles: list[Handle] | None = None,
) -> bytes:
    """Each handle in `value` is also added to `handles`."""

    def extend(item: object) -> msgpack.Ext:
        if isinstance(item, ResultFile):
            return msgpack.Ext(_FILE, msgpack.encode([item.rank, item.name]))
        if not isinstance(item, Handle):
            if not save_tensor:
                raise TypeError(f"a {type(item).__name__} cannot be sent to a node")
            if isinstance(item := save_tensor(item), bytes):
                return msgpack.Ext(_TENSOR, item)
        if handles is not None:
            handles.append(item)
        return msgpack.Ext(_HANDLE, msgpack.encode([item.name, item.dtype, item.shape]))

    return msgpack.encode(value, enc_hook=extend)


def unpack(
    data: bytes,
    load_tensor: Callable[[bytes], object] | None = None,
    load_handle: Callable[[Handle], object] = lambda handle: handle,
) -> Any:
    """Without the loaders, a tensor stays an opaque value that can be passed on to another node."""

    def extend(code: int, payload: memoryview) -> object:
        if code == _FILE:
            return ResultFile(*msgpack.decode(payload))
        if code == _HANDLE:
            return load_handle(Handle(*msgpack.decode(payload)))
        return load_tensor(bytes(payload)) if load_tensor else msgpack.Ext(code, bytes(payload))

    return msgpack.decode(data, ext_hook=extend)
