"""The exact calls that `init_dist` makes for CUDA and XPU.

The double records each call to torch, then makes it on gloo and the CPU, so that the ranks really meet.
"""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mstar.config import ConfigError
from mstar.distributed import GroupStartupError
from mstar.distributed.backends.torch_distributed import TorchBackend
from mstar.distributed.devices import resolve_device_type, select_device
from mstar.distributed.startup import watchdog
from mstar.distributed.startup.group_startup import GroupStartup
from test.support.groups import running, view_of, wait_until
from test.support.meshes import mesh, overlapping

TIMEOUT = timedelta(seconds=77)
TUPLES = [[0, 1], [0, 2], [1, 3], [2, 3]]


class Recorder:
    def __init__(self, patch, device_type):
        self.calls = []
        self._labels, self._devices = {None: "default"}, {}
        self._real = {
            name: getattr(dist, name) for name in dir(self) if name in dist.__dict__ and name[0] != "_"
        }
        for name in self._real:
            patch.setattr(dist, name, getattr(self, name))
        for name in ("tensor", "zeros"):
            patch.setattr(torch, name, self._on_cpu(getattr(torch, name)))
        accelerator = getattr(torch, device_type)
        patch.setattr(accelerator, "device_count", lambda: 4)
        patch.setattr(
            accelerator, "set_device", lambda device: self.calls.append(("set_device", str(device)))
        )

    def init_process_group(self, backend, *, store, device_id, **options):
        self.calls.append(("init_process_group", backend, str(device_id), options))
        self._config = {"nccl": "cuda:nccl"}.get(backend, backend)
        self._real["init_process_group"]("gloo", store=store, **options)

    def new_group(self, ranks, *, backend, **options):
        self.calls.append(("new_group", ranks, backend, options))
        group = self._real["new_group"](ranks, backend="gloo", **options)
        self._labels[group] = (backend, ranks)
        return group

    def destroy_process_group(self, group=None):
        self.calls.append(("destroy_process_group", self._labels.pop(group)))
        self._real["destroy_process_group"](group)

    def all_reduce(self, x, group=None):
        self.calls.append(("all_reduce", self._labels[group], self._devices[id(x)]))
        self._real["all_reduce"](x, group=group)

    def get_backend_config(self):
        return self._config

    def _on_cpu(self, factory):
        def make(*args, device="cpu", **options):
            x = factory(*args, **options)
            self._devices[id(x)] = str(device)
            return x

        return make


def record(rank, url, config, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LOCAL_RANK", raising=False)
        recorder = Recorder(patch, torch.device(device).type)
        with running(config, rank, url, device) as view:
            assert not any(transport.uses_shared_memory for transport in view.transports.values())
            shared = {each.device_group is each.cpu_group for each in view.transports.values()}
            return list(recorder.calls), shared


def opening(rank, device, backend, world_size=4):
    options = {"rank": rank, "world_size": world_size, "timeout": TIMEOUT}
    # Once for the caller's thread, and once for the one that makes the groups.
    return [("set_device", device)] * 2 + [("init_process_group", backend, device, options)]


def test_cuda_makes_twins_and_stand_ins_and_then_splits_on_all_ranks(pool, url):
    members_only = {"timeout": TIMEOUT, "use_local_synchronization": True}
    for rank, (calls, shared) in enumerate(pool.run(4, record, url, mesh(2, 2, dist_timeout_s=77), "cuda")):
        device, own = f"cuda:{rank}", [ranks for ranks in TUPLES if rank in ranks]
        assert calls == [
            *opening(rank, device, "nccl"),
            *[("new_group", ranks if rank in ranks else [rank], "gloo", members_only) for ranks in TUPLES],
            *[("destroy_process_group", ("gloo", [rank]))] * 2,
            *[("new_group", ranks, "nccl", {"timeout": TIMEOUT}) for ranks in TUPLES],
            *[
                ("all_reduce", (backend, ranks), where)
                for ranks in own
                for backend, where in (("nccl", device), ("gloo", "cpu"))
            ],
            ("all_reduce", "default", device),
        ]
        assert shared == {False}


@pytest.mark.parametrize(
    ("device_type", "strategy", "backend"),
    [("xpu", "auto", "cpu:gloo,xpu:xccl"), ("cuda", "mixed", "cpu:gloo,cuda:nccl")],
)
def test_mixed_makes_one_group_for_each_tuple_and_no_gloo_group(pool, url, device_type, strategy, backend):
    config = mesh(2, 2, dist_timeout_s=77, group_strategy=strategy)
    for rank, (calls, shared) in enumerate(pool.run(4, record, url, config, device_type)):
        device, own = f"{device_type}:{rank}", [ranks for ranks in TUPLES if rank in ranks]
        assert calls == [
            *opening(rank, device, backend),
            *[("new_group", ranks, backend, {"timeout": TIMEOUT}) for ranks in TUPLES],
            *[("all_reduce", (backend, ranks), where) for ranks in own for where in (device, "cpu")],
            ("all_reduce", "default", "cpu"),
        ]
        assert shared == {True}


def test_a_rank_in_no_group_joins_the_split(pool, url):
    calls, _ = pool.run(3, record, url, overlapping([(0, 1)], 3, dist_timeout_s=77), "cuda:1")[2]
    assert calls[:3] == opening(2, "cuda:1", "nccl", 3)
    assert [call[1:3] for call in calls if call[0] == "new_group"] == [([2], "gloo"), ([0, 1], "nccl")]


def test_destroy_keeps_out_of_a_backend_in_which_a_start_is_still_blocked(monkeypatch):
    split, destroyed = threading.Event(), []
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(watchdog, "GRACE_S", 0)
    monkeypatch.setattr(GroupStartup, "run_phases", lambda *_: split.wait(60))
    view = view_of(mesh(2, 1).model_copy(update={"dist_timeout_s": 0.01}), 0)
    with pytest.raises(GroupStartupError):
        view.init_dist(device="cuda:0")
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: destroyed.append("default"))
    view.destroy()
    with pytest.raises(RuntimeError, match="still blocked on rank 0"):
        view.init_dist(device="cuda:0")
    assert not destroyed
    split.set()
    wait_until(lambda: view.destroy() or destroyed, "the destruction of the default group")


def test_xpu_refuses_two_pass_with_the_reason():
    with pytest.raises(ConfigError, match="gloo has no xpu backend"):
        view_of(mesh(2, 2, group_strategy="two_pass"), 0).init_dist(device="xpu:0")


def test_the_device_index_is_the_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert select_device(torch.device("cuda"), 6).index == 2
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert select_device(torch.device("cuda"), 6).index == 3
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert select_device(torch.device("cuda"), 6).index == 0
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ConfigError, match="finds no cuda device"):
        select_device(torch.device("cuda"), 6)


@pytest.mark.parametrize(("present", "chosen"), [("cuda xpu", "cuda"), ("xpu", "xpu"), ("", "cpu")])
def test_auto_prefers_an_accelerator(monkeypatch, present, chosen):
    for kind in ("cuda", "xpu"):
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda kind=kind: kind in present)
    assert resolve_device_type("auto") == chosen


def test_host_tensors_take_the_twin_and_device_tensors_the_device_group(monkeypatch):
    backend, used = TorchBackend((0, 1)), []
    backend.device_type, backend.device_group, backend.cpu_group = "meta", "device", "twin"
    monkeypatch.setattr(dist, "all_reduce", lambda x, group: used.append((x.device.type, group)))
    with torch.device("meta"):
        backend.all_reduce(torch.ones(1))
        backend.barrier()
    assert used == [("meta", "device"), ("cpu", "twin")]
