"""What a host finds out about its machine."""

import os
import shutil
from types import SimpleNamespace

import pytest

from mstar.cluster.launcher import malloc_settings
from mstar.cluster.machine import address_towards, interface_of, usable_cores
from mstar.cluster.private_folder import PrivateFolder
from mstar.config import ConfigError
from mstar.worker.prepare import check_shared_memory


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_cpu_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in (files | {"own": "0::/pod/app\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path, tmp_path / "own") == cores


def test_the_interface_comes_from_the_route_and_not_the_host_name(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert interface_of(address_towards("127.0.1.1")) == "lo"
    with pytest.raises(ConfigError, match="GLOO_SOCKET_IFNAME"):
        interface_of("127.9.9.9")


@pytest.mark.parametrize(("megabytes", "warns"), [(64, True), (8192, False)])
def test_a_small_dev_shm_gets_the_fix_for_nccl(monkeypatch, caplog, megabytes, warns):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=megabytes * 2**20))
    with caplog.at_level("WARNING", "mstar"):
        check_shared_memory()
    assert ("--shm-size" in caplog.text) == warns


def test_a_private_folder_sweeps_only_those_whose_owner_has_gone(tmp_path):
    living, dead = PrivateFolder(tmp_path), PrivateFolder(tmp_path)
    os.close(dead._lock)
    newest = PrivateFolder(tmp_path)
    assert set(tmp_path.iterdir()) == {living.path, newest.path}
    assert newest.path.stat().st_mode & 0o777 == 0o700
    living.remove()
    newest.remove()


@pytest.mark.parametrize(
    ("modes", "is_tuned"),
    [("always [madvise] never", True), ("always madvise [never]", False), (None, False)],
)
def test_malloc_is_tuned_only_where_there_are_huge_pages(modes, is_tuned, tmp_path):
    if modes:
        (tmp_path / "enabled").write_text(modes)
    assert ("GLIBC_TUNABLES" in malloc_settings(tmp_path / "enabled")) == is_tuned
