"""A second load gives a node what the first did, or raises `CheckpointChanged`."""

import contextlib
import json
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from mstar.checkpoint import manifest
from mstar.checkpoint.kept.file_record import FileRecord
from mstar.checkpoint.kept.open_watch import watch_opens
from mstar.checkpoint.kept.weight_source import WeightSource
from mstar.checkpoint.kept.weight_store import UNLIMITED, WeightStore
from mstar.checkpoint.manifest import CheckpointChanged, check_small_files, take_manifest
from mstar.checkpoint.weight_files import CheckpointError
from mstar.config import ConfigError
from mstar.layers.weights import Slice, Weights
from mstar.models import Node
from mstar.models.checkpoint import read_json
from mstar.worker.loading import load_nodes
from test.support.contexts import context_of
from test.support.server import wait_until

CPU = torch.device("cpu")
A = torch.arange(24.0).view(4, 6)


def save(folder, shift=0, name="model"):
    folder.mkdir(exist_ok=True)
    save_file({"a": A + shift, "b": -A - shift}, folder / f"{name}.safetensors")


def weights_in(folder, dtype=torch.float32):
    return Weights(folder, "model", CPU, dtype)


def through_weights(folder):
    return weights_in(folder).whole("a", 4, 6).tolist()


class Host:
    """What a host keeps between the loads of a rank."""

    def __init__(self, tmp_path):
        self.folder, self.outside = tmp_path / "checkpoint", tmp_path / "outside"
        self.record = FileRecord(os.open(tmp_path / "record", os.O_RDWR | os.O_CREAT | os.O_APPEND))
        self.store = WeightStore.create(10)
        for folder in self.folder, self.outside:
            save(folder)
        (self.folder / "config.json").write_text('{"eps": 1}')
        (self.folder / "tokenizer.json").write_text("{}")

    def start(self, keeps=True, capacity=UNLIMITED):
        self.manifest, self.started_ns = take_manifest(self.folder, ["*.json"]), time.time_ns()
        self.keeping = self.store if keeps else None, capacity
        clock = self.outside / "clock"  # files' times are coarse
        wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > self.started_ns, "the clock to tick")
        return self

    def load(self, read, **members):
        """What `read(folder)` gives in a node's constructor."""

        def construct(node, context):
            node.value = read(context.checkpoint)

        self.store.attach(0)
        source = WeightSource(self.folder, self.manifest, self.record, self.started_ns, *self.keeping)
        context = context_of(None, self.folder, CPU, torch.float32, None, None)
        node = type("Reader", (Node,), {"__init__": construct, **members})
        return load_nodes(source, {"node": node}, lambda _: context)["node"].value


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    with contextlib.closing(host.store):
        yield host


CHANGES = {
    "rewritten": lambda folder: save(folder, 1),
    "deleted": lambda folder: (folder / "model.safetensors").unlink(),
    "cut short": lambda folder: os.truncate(folder / "model.safetensors", 10),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("matrix", [False, True])
@pytest.mark.parametrize(
    "parts", [(), (range(1, 3),), (range(4), range(2, 5)), (range(1), range(2, 3)), (range(4, 4),)]
)
def test_kept_tensors_have_the_values_and_layout_of_those_from_files(host, dtype, matrix, parts):
    def read(folder):
        slices = [Slice(key, (4, 6), parts) for key in "ab"]
        return weights_in(folder, dtype).load_slices(slices, matrix=matrix)

    plain, first = read(host.folder), host.start().load(read)
    CHANGES["deleted"](host.folder)
    for kept in first, host.load(read):
        assert torch.equal(kept, plain) and kept.dtype == dtype
        assert kept.stride() == plain.stride() or not plain.numel()


@pytest.mark.parametrize("where", ["folder", "outside"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("keeps", [True, False])
def test_changed_weights_are_served_from_memory_or_refused(host, where, change, keeps):
    folder = getattr(host, where)
    assert host.start(keeps).load(lambda _: through_weights(folder)) == A.tolist()
    CHANGES[change](folder)
    if keeps:
        assert host.load(lambda _: through_weights(folder)) == A.tolist()
    else:
        with pytest.raises(CheckpointChanged, match=r"model\.safetensors.* changed after the server started"):
            host.load(lambda _: through_weights(folder))


def test_a_second_load_opens_no_file(host):
    def read(folder):
        return through_weights(folder), read_json(folder / "config.json")

    first = host.start().load(read)
    with watch_opens({file.name: file for file in host.folder.iterdir()}) as opened:
        assert host.load(read) == first
        assert opened() == set()
        load_file(host.folder / "model.safetensors")
        assert opened() == {"model.safetensors"}


def test_a_link_that_is_pointed_at_other_weights_is_a_change(host, tmp_path):
    (link := tmp_path / "current").symlink_to(host.folder)
    host.start(keeps=False).load(lambda _: through_weights(link))
    save(host.outside, 1)
    link.unlink()
    link.symlink_to(host.outside)
    with pytest.raises(CheckpointChanged):
        host.load(lambda _: through_weights(link))


def test_an_index_that_is_added_later_is_not_followed(host):
    host.start(keeps=False).load(through_weights)
    save(host.folder, 1, "new")
    (host.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "new.safetensors"}}')
    assert host.load(through_weights) == A.tolist()


def test_an_edit_in_place_is_not_applied_twice(host):
    host.start()
    for _ in range(2):
        assert torch.equal(host.load(lambda folder: weights_in(folder).whole("a", 4, 6).mul_(2)), 2 * A)


def mixed(folder):
    return through_weights(folder), load_file(folder / "model.safetensors")["b"].tolist()


def optional(folder):
    return [load_file(file)["a"].tolist() for file in folder.glob("*.safetensors")]


def forgiving(folder):
    with contextlib.suppress(ConfigError):
        return through_weights(folder)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("read", "keeps"), [(mixed, True), (optional, True), (forgiving, False)])
def test_a_node_that_reads_in_its_own_way_never_gets_other_weights(host, read, keeps, change):
    assert host.start(keeps).load(read) == host.load(read)
    CHANGES[change](host.folder)
    with pytest.raises(CheckpointChanged):
        host.load(read)


def test_a_small_file_counts_only_for_a_node_that_reads_it_itself(host):
    def direct(folder):
        return json.loads((folder / "config.json").read_text())

    def kept(folder):
        return read_json(folder / "config.json")

    assert host.start().load(direct) == host.load(kept) == {"eps": 1}
    check_small_files(host.manifest)
    (host.folder / "tokenizer.json").write_text("[]")
    assert host.load(direct) == {"eps": 1}
    (host.folder / "config.json").write_text('{"eps": 2}')
    assert host.load(kept) == {"eps": 1}
    with pytest.raises(CheckpointChanged, match=r"config\.json changed"):
        host.load(direct)
    with pytest.raises(CheckpointChanged, match=r"config\.json, .*tokenizer\.json changed"):
        check_small_files(host.manifest)


def test_only_a_node_that_says_how_it_reads_can_lose_the_whole_folder(host):
    host.start().load(through_weights)
    shutil.rmtree(host.folder)
    assert host.load(through_weights, reads_only_through_mstar=True) == A.tolist()
    with pytest.raises(CheckpointChanged, match=r"tokenizer\.json \(deleted\)"):
        host.load(through_weights)


def test_errors_that_no_change_explains_stay_as_they_are(host):
    def fail(folder):
        through_weights(folder)
        raise MemoryError

    host.start().load(through_weights)
    with pytest.raises(CheckpointError, match="has no tensor c"):
        host.load(lambda folder: weights_in(folder).whole("c", 1))
    CHANGES["deleted"](host.folder)
    with pytest.raises(MemoryError):
        host.load(fail)


def test_copies_beyond_the_capacity_come_from_checked_files(host, caplog):
    def copied(folder):
        return weights_in(folder).read_into(torch.empty(4, 6), "b", (4, 6)).tolist()

    assert host.start(capacity=1).load(copied) == (-A).tolist()
    assert "some weights are not kept" in caplog.text
    host.load(through_weights)
    save(host.folder, 1)
    assert host.load(through_weights) == A.tolist(), "what is used in place needs no room"
    with pytest.raises(CheckpointChanged):
        host.load(copied)


def test_a_subclass_that_reads_in_its_own_way_is_still_asked(host):
    class Doubled(Weights):
        def read_into(self, out, *arguments):
            return super().read_into(out, *arguments).mul_(2)

    host.start()
    for shift in 1, 2:
        loaded = host.load(lambda folder: Doubled(folder, "model", CPU, torch.float32).whole("a", 4, 6))
        assert torch.equal(loaded, 2 * A)
        save(host.folder, shift)


def test_what_a_node_writes_itself_or_a_step_loads_is_read_anew(host, tmp_path):
    host.start()
    for shift in 1, 2:
        converted = tmp_path / "converted"
        loaded = host.load(lambda _: save(converted, shift) or through_weights(converted))  # noqa: B023
        save(host.folder, shift)
        assert loaded == through_weights(host.folder) == (A + shift).tolist()


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_copy_with_its_times_is_no_change_and_other_bytes_with_them_are(host, monkeypatch, is_sampled):
    if is_sampled:
        monkeypatch.setattr(manifest, "WHOLE_BYTES", 0)
    file, backup = host.folder / "model.safetensors", host.outside / "backup"
    shutil.copy2(file, backup)
    host.start(keeps=False)
    save(host.folder, 1)
    shutil.copystat(backup, file)
    with pytest.raises(CheckpointChanged):
        host.load(through_weights)
    backup.replace(file)
    assert host.load(through_weights) == A.tolist()
