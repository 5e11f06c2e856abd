"""Snapshots on disk."""

import pytest

from mstar.jobs import snapshot_file
from mstar.jobs.snapshot_file import SnapshotFile, Unusable, read_snapshot
from mstar.protocol import values
from mstar.scheduler.ticket import Snapshot
from mstar.storage.objects import ObjectFolder, new_name

MADE_BY = {"version": "1", "checkpoint": "a"}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot_file, "PIECE_BYTES", 4)
    objects, handle = ObjectFolder(tmp_path / "old"), values.Handle(new_name(3), "uint8", [10])
    objects.write(handle.name, memoryview(b"0123\n56789"))
    snapshot = Snapshot(values.pack({"done": 5, "tensors": [handle, handle]}), [handle] * 2, 0.5, 0, 0)
    SnapshotFile(MADE_BY, objects).write(path := tmp_path / "snapshot", snapshot)
    return path


def test_it_comes_back_in_another_servers_object_store(path, tmp_path):
    packed, progress = read_snapshot(path, MADE_BY, objects := ObjectFolder(tmp_path / "new"))
    value = values.unpack(packed)
    assert (value["done"], progress, [each.name for each in value["tensors"]]) == (
        5,
        0.5,
        objects.names() * 2,
    )
    objects.read_into(value["tensors"][0].name, memoryview(data := bytearray(10)))
    assert data == b"0123\n56789"


def test_any_damage_is_found_and_leaves_nothing_behind(path, tmp_path):
    whole, objects = path.read_bytes(), ObjectFolder(tmp_path / "new")
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole)))]:
        path.write_bytes(damaged)
        with pytest.raises(Unusable):
            read_snapshot(path, MADE_BY, objects)
    assert objects.names() == []


@pytest.mark.parametrize("name", MADE_BY)
def test_another_makers_is_refused(path, tmp_path, name):
    with pytest.raises(Unusable, match=f"made with another {name}$"):
        read_snapshot(path, MADE_BY | {name: "b"}, ObjectFolder(tmp_path / "new"))


def test_a_growing_snapshot_is_appended_to_and_a_kill_costs_only_its_last_record(tmp_path):
    objects, path, handles, contents = ObjectFolder(tmp_path / "old"), tmp_path / "snapshot", [], []
    file = SnapshotFile(MADE_BY, objects)
    for step in range(3):
        handles.append(values.Handle(new_name(0), "uint8", [1000]))
        objects.write(handles[-1].name, memoryview(bytes([step]) * 1000))
        file.write(path, Snapshot(values.pack(handles), list(handles), step, 0, 0))
        contents.append(path.read_bytes())
    assert contents[2].startswith(contents[1]) and contents[2].count(b"\1" * 1000) == 1

    for length in range(len(contents[1]), len(contents[2]) + 1, len(contents[2]) - len(contents[1]) - 1):
        path.write_bytes(contents[2][:length])
        assert read_snapshot(path, MADE_BY, theirs := ObjectFolder(tmp_path / f"{length}"))[1] == 1
        assert len(theirs.names()) == 2
    path.write_bytes(contents[2])
    packed, progress = read_snapshot(path, MADE_BY, theirs := ObjectFolder(tmp_path / "new"))
    theirs.read_into(values.unpack(packed)[0].name, memoryview(data := bytearray(b"x" * 1000)))
    assert (progress, len(theirs.names()), data) == (2, 3, bytes(1000))

    file.write(path, Snapshot(values.pack(handles[2:]), handles[2:], 3, 0, 0))  # it has dropped some
    assert path.stat().st_size < 1500
