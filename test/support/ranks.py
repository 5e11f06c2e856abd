"""Run a function on several real processes, forked from one that has imported torch."""

import multiprocessing
import os
import socket
import time
import traceback
from multiprocessing.connection import wait

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "mstar.distributed", "pytest"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(function, rank, args, pipe):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        pipe.send((True, function(rank, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.poll(600)  # stay, with any store this rank holds, until the others are done


def run_ranks(world_size, function, *args, timeout_s=90, wait_for=None):
    """Call `function(rank, *args)` on each rank, and return the results of `wait_for` (all) in order."""
    pipes, processes, results = {}, [], {}
    expected = list(range(world_size) if wait_for is None else wait_for)
    try:
        for rank in range(world_size):
            pipes[rank], theirs = CONTEXT.Pipe()
            processes.append(CONTEXT.Process(target=_main, args=(function, rank, args, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
        deadline = time.monotonic() + timeout_s
        while pending := {pipes[rank]: rank for rank in expected if rank not in results}:
            ready = wait(list(pending), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {sorted(pending.values())} did not finish within {timeout_s} s"
            for pipe in ready:
                succeeded, results[pending[pipe]] = pipe.recv()
                assert succeeded, f"rank {pending[pipe]} raised:\n{results[pending[pipe]]}"
        return [results[rank] for rank in expected]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join(30)
        for pipe in pipes.values():
            pipe.close()
