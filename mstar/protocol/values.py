"""The arguments and results of steps: msgpack, plus tensors and files."""

from collections.abc import Callable
from typing import Any

from msgspec import msgpack

_TENSOR = 1
_FILE = 2


class ResultFile:
    """A large result that a node wrote to disk. The flow gets at it with `Session.fetch`."""

    def __init__(self, rank: int, name: str) -> None:
        self.rank = rank
        self.name = name


def pack(value: object, save_tensor: Callable[[Any], bytes] | None = None) -> bytes:
    def extend(item: object) -> msgpack.Ext:
        if isinstance(item, ResultFile):
            return msgpack.Ext(_FILE, msgpack.encode([item.rank, item.name]))
        if save_tensor:
            return msgpack.Ext(_TENSOR, save_tensor(item))
        raise TypeError(f"a {type(item).__name__} cannot be sent to a node")

    return msgpack.encode(value, enc_hook=extend)


def unpack(data: bytes, load_tensor: Callable[[bytes], object] | None = None) -> Any:
    """Without `load_tensor`, a tensor stays an opaque value that can be passed on to another node."""

    def extend(code: int, payload: memoryview) -> object:
        if code == _FILE:
            return ResultFile(*msgpack.decode(payload))
        return load_tensor(bytes(payload)) if load_tensor else msgpack.Ext(code, bytes(payload))

    return msgpack.decode(data, ext_hook=extend)
