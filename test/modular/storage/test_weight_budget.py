"""`keep_weights`: the memory that cgroups leave, the size of the weights, and the choice."""

import psutil
import pytest

from mstar.checkpoint.kept.weight_store import UNLIMITED
from mstar.checkpoint.manifest import take_manifest
from mstar.cluster.memory import available_memory
from mstar.cluster.weight_budget import choose_budget, estimate_bytes
from mstar.config import ConfigError, DeploymentConfig
from test.support.kept_model import Summer
from test.support.kept_nodes import SIZE, save_weights

GB = 10**9
V2_STAT = "file 450\nshmem 150\nactive_file 100\ninactive_file 200\n"
V1_STAT = "cache 450\ntotal_shmem 150\ntotal_active_file 100\ntotal_inactive_file 200\n"


def room_under(folder, own, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}".rstrip() + "\n")
    (folder / "own").write_text(own)
    return available_memory(folder, folder / "own")


@pytest.mark.parametrize(
    ("own", "files", "room"),
    [
        ("0::/", {"memory.max": 1000, "memory.current": 600, "memory.stat": V2_STAT}, 700),
        ("0::/", {"memory.max": "max", "memory.high": 900, "memory.current": 600}, 300),
        ("0::/", {"memory.max": 500, "memory.current": 600}, 0),
        ("0::/a/b", {"a/memory.max": 800, "a/memory.current": 500, "a/b/memory.max": 700}, 300),
        ("0::/a/b", {"a/memory.max": "max", "a/b/memory.max": 700, "a/c/memory.max": 1}, 700),
        (
            "5:cpu,cpuacct:/x\n4:memory:/docker/id\n0::/",  # a container sees its own cgroup as the root
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 600,
                "memory/memory.stat": V1_STAT,
            },
            700,
        ),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": 2**63, "memory/job/memory.limit_in_bytes": 9}, 9),
    ],
)
def test_the_tightest_limit_counts_less_what_cannot_be_reclaimed(tmp_path, own, files, room):
    assert room_under(tmp_path, own, files) == room


@pytest.mark.parametrize("files", [{}, {"memory.max": "max"}, {"memory/memory.limit_in_bytes": 2**63 - 4096}])
def test_with_no_limit_the_machine_counts(tmp_path, files):
    assert 0 < room_under(tmp_path, "0::/", files) <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("setting", "device", "estimate", "available", "capacity", "words"),
    [
        ("auto", "cuda", 125, 200, 168, "auto keeps about 125.0 GB of weights, up to 168.0 GB"),
        (
            "auto",
            "cuda",
            125,
            150,
            1 / GB,
            "offloaded blocks, since about 125.0 GB of weights would not fit in 118.0",
        ),
        ("auto", "xpu", None, 40, 8, "auto keeps the weights, up to 8.0 GB"),
        ("auto", "xpu", None, 30, 1 / GB, "auto keeps nothing but"),
        ("auto", "cpu", 30, 36, 6, "auto keeps about 30.0 GB of weights, which CPU ranks share"),
        ("auto", "cpu", 30, 24, 0, "would not fit in 24.0 GB"),
        (True, "cuda", 125, 1, UNLIMITED / GB, "true keeps about 125.0 GB"),
        (False, "cuda", 1, 999, 0, "a recovery reads the weights from disk"),
    ],
)
def test_the_choice_and_its_reason(setting, device, estimate, available, capacity, words):
    sizes = {"estimate": estimate and estimate * GB, "available": available * GB}
    budget = choose_budget(setting, device, has_memfd=True, ranks=4, **sizes)
    assert budget.capacity / GB == capacity
    assert words in budget.explanation


def test_without_memfd_auto_keeps_nothing_and_true_is_refused():
    facts = {"has_memfd": False, "estimate": 1, "available": GB, "ranks": 1}
    assert choose_budget("auto", "cpu", **facts).capacity == 0
    with pytest.raises(ConfigError, match="needs Linux's memfd_create"):
        choose_budget(True, "cpu", **facts)


class Declared(Summer):
    def weight_bytes(self, node, tp_size, place):
        return 1000 // tp_size


@pytest.mark.parametrize(("ranks", "copies"), [(range(8), 1), ([0, 1], 1), ([0, 2, 4], 0.5)])
def test_the_estimate_counts_each_shard_once_and_in_the_served_dtype(tmp_path, ranks, copies):
    save_weights(tmp_path, 1.0)
    entry = {"node_names": ["sum"], "ranks": list(range(8)), "tp_size": 2, "sp_size": 2}
    fields = {"model": "test.support.kept_model:Summer", "dtype": "bfloat16", "node_groups": [entry]}
    config, manifest = DeploymentConfig.model_validate(fields), take_manifest(tmp_path, [])
    assert estimate_bytes(Declared(config), ranks, manifest) == 1000 * copies
    assert estimate_bytes(Summer(config), ranks, manifest) == 2 * (SIZE**2 + 7) * copies
    assert estimate_bytes(Summer(config), ranks, None) is None
