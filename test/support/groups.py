"""What the tests of `mstar.distributed` do inside a rank."""

import contextlib
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
import torch.distributed as dist

from mstar.distributed import GlobalParallelConfig, GroupStartupError
from mstar.distributed.startup.rendezvous import open_store
from test.support.ranks import RankPool, held_port

needs_dev_shm = pytest.mark.skipif(
    shutil.disk_usage("/dev/shm").free < 256 * 2**20, reason="/dev/shm is too small for shared memory"
)


def view_of(config, rank):
    return GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]


@contextlib.contextmanager
def running(config, rank, url, device="cpu", **options):
    view = view_of(config, rank)
    view.init_dist(url, torch.device(device), **options)
    yield view
    view.barrier_all()
    view.destroy()


@contextlib.contextmanager
def default_group(rank, world_size, url):
    """A default group that the program has made by itself."""
    init_default_group(rank, world_size, url)
    yield
    dist.barrier()
    dist.destroy_process_group()


def init_default_group(rank, world_size, url):
    store = open_store(url, rank, 60, 60)  # on loopback alone, which torch's tcp:// is not
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60)
    )
    return store


def members_of(group):
    """Who really answers on a process group."""
    bits = torch.tensor([1 << dist.get_rank()])
    dist.all_reduce(bits, group=group)
    return tuple(rank for rank in range(dist.get_world_size()) if int(bits) >> rank & 1)


def assert_groups_work(view):
    for group in [*view.node_to_tp_group.values(), *view.node_to_sp_group.values()]:
        assert group.group_members[group.rank] == view.global_rank
    for ranks, transport in view.transports.items():
        assert members_of(transport.device_group) == members_of(transport.cpu_group) == ranks


def holdings():
    """This process's threads, descriptors and mappings of /dev/shm."""
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), Path("/proc/self/maps").read_text().count("/dev/shm/")


def wait_until(condition, what, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"{what} did not come about within {timeout_s} s"
        time.sleep(0.01)


def freeze(*_, **__):
    signal.raise_signal(signal.SIGSTOP)  # after os.kill, a thread other than the main one runs on a little


def die(*_, **__):
    signal.raise_signal(signal.SIGKILL)


class Failure(NamedTuple):
    message: str
    missing_ranks: list[int]
    seconds: float


def failure_of(call, expected=GroupStartupError):
    began = time.monotonic()
    try:
        call()
    except expected as error:
        return Failure(str(error), getattr(error, "missing_ranks", []), time.monotonic() - began)
    raise AssertionError(f"no {expected.__name__} was raised")


def _import(rank, function):
    """Unpickling `function` has imported its module."""


def side_by_side(cases):
    """Run cases that mostly wait for a timeout at once, and return a finished future for each.

    A case is `(world_size, wait_for, function, *args)`, and runs as `function(rank, url, *args)`. Its
    processes are all up before it begins, so that starting them takes nothing from a timeout.
    """
    with contextlib.ExitStack() as stack:
        threads, futures = stack.enter_context(ThreadPoolExecutor(len(cases))), {}
        for name, (world_size, wait_for, function, *args) in cases.items():
            pool = stack.enter_context(RankPool())
            pool.run(world_size, _import, function)
            url = f"tcp://127.0.0.1:{stack.enter_context(held_port())}"
            futures[name] = threads.submit(pool.run, world_size, function, url, *args, wait_for=wait_for)
        threads.shutdown()
    return futures
