"""Large tensors by handle: from a rank to the object store, near or far, and how long they stay."""

import asyncio
import contextlib
import errno
import queue

import pytest
import torch
import zmq
from msgspec import structs
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor

from mstar.protocol import values
from mstar.protocol.ranks import Stored
from mstar.scheduler.handles import Handles
from mstar.storage.object_server import PIECE_BYTES, ObjectServer, RemoteObjects
from mstar.storage.objects import ObjectFolder, new_name
from mstar.worker.tensors import TensorCodec
from test.support.server import wait_until


@pytest.fixture
def folder(tmp_path):
    return ObjectFolder(tmp_path / "objects")


@pytest.fixture
def access(folder):
    with contextlib.closing(ObjectServer(folder)) as server:
        yield structs.replace(server.start("127.0.0.1", ipv6=False), address="127.0.0.1")


@pytest.fixture(params=["near", "far"])
def objects(request, folder):
    return folder if request.param == "near" else RemoteObjects(request.getfixturevalue("access"), 30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_large_tensor_goes_by_handle_as_it_was_when_the_step_ended(objects, dtype):
    reports = queue.Queue()
    codec = TensorCodec(3, objects, reports.put)
    large = (torch.rand(PIECE_BYTES // 2 + 1, 3) > 0.5).to(dtype).t()
    expected = large.clone()
    packed = codec.pack({"large": large, "small": torch.arange(3)})
    large.zero_()
    assert len(packed) < 300
    assert reports.get(timeout=30).refusal is None
    found = codec.unpack(values.pack(values.unpack(packed)))  # as it passes through a flow
    assert torch.equal(found["large"], expected) and found["small"].tolist() == [0, 1, 2]


def test_a_step_may_return_what_dtensor_gathered_but_no_dtensor(folder):
    codec = TensorCodec(0, folder, print)
    assert codec.unpack(codec.pack(AsyncCollectiveTensor(torch.arange(3)))).tolist() == [0, 1, 2]
    sharded = DTensor.from_local(torch.ones(3), DeviceMesh("cpu", [0], _init_backend=False, _rank=0))
    with pytest.raises(TypeError, match=r"call its full_tensor\(\)"):
        codec.pack(sharded)


def test_a_full_disk_is_reported_as_a_507(objects, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ObjectFolder, "write", write)
    reports = queue.Queue()
    TensorCodec(0, objects, reports.put).pack(torch.zeros(2**16))
    refusal = reports.get(timeout=30).refusal
    assert (refusal.status, "No space left" in refusal.message) == (507, True)


def test_only_whole_objects_of_the_store_are_read(objects, tmp_path):
    (tmp_path / "other").write_bytes(b"1234")
    objects.write(name := new_name(0), memoryview(b"12"))
    for wrong, words in (name, "cut short"), ("../other", "not the name"), (new_name(0), "No such file"):
        with pytest.raises(OSError, match=words):
            objects.read_into(wrong, memoryview(bytearray(4)))


def test_a_client_without_the_key_is_never_answered(access, folder):
    another_key, _ = zmq.curve_keypair()
    stranger = RemoteObjects(structs.replace(access, key=another_key.decode()), 0.3)
    with pytest.raises(TimeoutError, match=r"object store at 127\.0\.0\.1"):
        stranger.write(new_name(0), memoryview(b"12"))
    assert folder.names() == []


def test_an_object_lasts_as_long_as_its_handle_and_an_orphan_as_long_as_its_rank(folder):
    async def scenario():
        handles, names = Handles(folder), [new_name(rank) for rank in (1, 1, 2)]
        for name in names:
            folder.write(name, memoryview(b"12"))
            handles.finish_write(Stored(name))
        held = handles.unpack(values.pack(values.Handle(names[0], "uint8", [2])))
        assert handles.unpack(values.pack(held)) is held
        handles.sweep([1])
        await asyncio.to_thread(wait_until, lambda: set(folder.names()) == set(names[::2]), "the sweep")
        del held
        await asyncio.to_thread(wait_until, lambda: folder.names() == names[2:], "the handle's object to go")

    asyncio.run(scenario())
