"""Run functions on several real processes, forked from one that has imported torch."""

import contextlib
import multiprocessing
import os
import socket
import time
import traceback
from multiprocessing.connection import wait

CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = []


def preload(*modules):
    """Have these imported once, and not by every rank. Call it on import, before any rank has run."""
    _PRELOADED.extend(modules)
    CONTEXT.set_forkserver_preload([*_PRELOADED, "test.support.frozen_heap"])


preload("torch", "mstar.distributed", "psutil", "pytest")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def held_port():
    """A port on which a store can listen, and that the kernel meanwhile gives to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _serve(rank, pipe):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    while pipe.poll(3600):  # stay, with any store this rank holds, until the others are done
        try:
            function, args = pipe.recv()
            pipe.send((True, function(rank, *args)))
        except BaseException:
            if not _try_to_send(pipe, (False, traceback.format_exc())):
                return


def _try_to_send(pipe, message):
    try:
        pipe.send(message)
    except OSError:
        return False
    return True


class RankPool:
    """Processes that serve one case after another. After a case that fails, the next gets new ones."""

    def __init__(self):
        self.processes, self._pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def run(self, world_size, function, *args, timeout_s=90, wait_for=None):
        """Call `function(rank, *args)` on each rank, and return the results of `wait_for` (all) in order."""
        try:
            while len(self.processes) < world_size:
                self._start_one()
            for pipe in self._pipes[:world_size]:
                pipe.send((function, args))
            return self._collect(list(range(world_size) if wait_for is None else wait_for), timeout_s)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join(30)
        for pipe in self._pipes:
            pipe.close()
        self.processes, self._pipes = [], []

    def _start_one(self):
        ours, theirs = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_serve, args=(len(self.processes), theirs), daemon=True)
        process.start()
        theirs.close()
        self.processes.append(process)
        self._pipes.append(ours)

    def _collect(self, expected, timeout_s):
        results, deadline = {}, time.monotonic() + timeout_s
        while pending := {self._pipes[rank]: rank for rank in expected if rank not in results}:
            ready = wait(list(pending), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {sorted(pending.values())} did not finish within {timeout_s} s"
            for pipe in ready:
                try:
                    succeeded, results[pending[pipe]] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise AssertionError(f"rank {pending[pipe]} died") from None
                assert succeeded, f"rank {pending[pipe]} raised:\n{results[pending[pipe]]}"
        return [results[rank] for rank in expected]


def run_ranks(world_size, function, *args, timeout_s=90, wait_for=None):
    """`RankPool.run` on processes of its own."""
    with RankPool() as pool:
        return pool.run(world_size, function, *args, timeout_s=timeout_s, wait_for=wait_for)
