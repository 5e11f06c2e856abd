"""Every collective of `CommGroup` on the device, with the cases that hold gloo to plain arithmetic."""

import random
from unittest import mock

import pytest
import torch

from mstar.distributed import CommGroup
from mstar.worker.room import use_groups
from test.modular.distributed import test_collectives as cases
from test.support.device_ranks import run_on_mesh
from test.support.meshes import overlapping
from test.support.ranks import preload

preload(__name__)

# Few, since ranks on one GPU wait for each other's time slices. Even seeds are in bfloat16, and odd ones
# draw their dtype.
SEEDS = {"two_pass": range(10), "mixed": range(10, 20)}


class OnDevice:
    """A `CommGroup` for cases that are written for the CPU. Tensors keep their strides on the way."""

    def __init__(self, group, device):
        self._group, self._device = group, device
        self.rank, self.world_size, self.group_members = group.rank, group.world_size, group.group_members
        self.seen = set()

    def _moved(self, collective, x):
        self.seen.add((collective, x.dtype if x.numel() else "empty"))
        storage = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
        return storage.to(self._device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())

    def exchange(self, sends, shapes, like):
        sends = {peer: self._moved("exchange", x) for peer, x in sends.items()}
        received = self._group.exchange(sends, shapes, like.to(self._device))
        assert all(x.device == self._device for x in received.values())
        return {peer: x.cpu() for peer, x in received.items()}

    def __getattr__(self, collective):
        def call(x, *args):
            result = getattr(self._group, collective)(self._moved(collective, x), *args)
            assert result.device == self._device
            if any(isinstance(sizes, list) and 0 in sizes and any(sizes) for sizes in args):
                self.seen.add((collective, "uneven"))
            return result.cpu()

        return call


def run_case(collective, seed, group):
    if seed % 2:
        return collective(random.Random(seed), group)
    with mock.patch.multiple(cases, SUMMED=[torch.bfloat16], MOVED=[torch.bfloat16]):
        return collective(random.Random(seed), group)


def run_cases(view, note, seeds, folder):
    """A wrong result is kept for the end, so that the ranks stay in step and it hides no other."""
    wrong, seen, count = [], set(), 0
    for node, group in view.node_to_tp_group.items():
        if node == "alone":
            continue
        on_device = OnDevice(group, view.device)
        for collective in cases.COLLECTIVES:
            for seed in seeds:
                note(case := f"{collective.__name__} with seed {seed} on {group}")
                found, expected = run_case(collective, seed, on_device)
                count += 1
                if found.dtype != expected.dtype or not torch.equal(found, expected):
                    wrong.append(f"{case} gave\n{found!r:.300}\nand not\n{expected!r:.300}")
        seen |= on_device.seen
        note(f"large tensors on {group}")
        cases.large_cases(on_device)
        note(f"the barrier of {group}")
        cases.mark_then_barrier(group, folder)
    note("a use of every group, as before a rank measures its room")
    use_groups(
        (CommGroup(ranks, view.global_rank, each) for ranks, each in sorted(view.transports.items())),
        view.device,
    )
    backends = {torch.distributed.get_backend_config(each.device_group) for each in view.transports.values()}
    return wrong, seen, count, backends


@pytest.mark.parametrize("strategy", SEEDS)
def test_any_dtype_stride_shard_and_order_of_ranks(device, strategy, tmp_path, record_property):
    config = overlapping(cases.ORDERS, shared_memory=False, group_strategy=strategy)
    wrong, seen, counts, backends = zip(
        *run_on_mesh(config, device, tmp_path, run_cases, SEEDS[strategy], tmp_path), strict=True
    )
    record_property("random cases on rank 0", counts[0])
    record_property("wrong results", sum(map(len, wrong)))
    record_property("backends", ", ".join(sorted(set().union(*backends))))
    wrong = [each for own in wrong for each in own]
    assert not wrong, f"{len(wrong)} results are wrong. The first:\n" + "\n".join(wrong[:5])
    assert all(("cpu:gloo" if device == "cpu" else "cuda:nccl") in each for each in set().union(*backends))
    wanted = {(each.__name__, kind) for each in cases.COLLECTIVES for kind in (torch.bfloat16, "empty")}
    wanted |= {(name, "uneven") for name in ("all_gather", "reduce_scatter", "all_to_all")}
    missed = wanted.difference(*seen)
    assert not missed, f"the seeds no longer reach {missed}"
