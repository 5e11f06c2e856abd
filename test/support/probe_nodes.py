"""The nodes of `probe_model`.

A misdeed is {"do": ..., "rank": R, "at": STEP, "once": PATH, "until": PATH}. With "once" it happens only
while that file is absent, and creates it. "wait" and "hold_gil" last until the file "until" exists.
"""

import ctypes
import errno
import logging
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from mstar.config import ConfigError
from mstar.models import Node, Refused, batched_step, step


def misbehave(misdeed, rank, index=0, advance=lambda: None):
    if not misdeed or misdeed.get("rank", rank) != rank or misdeed.get("at", 0) != index:
        return
    if "only_if" in misdeed and not Path(misdeed["only_if"]).exists():
        return
    if "once" in misdeed:
        if Path(misdeed["once"]).exists():
            return
        Path(misdeed["once"]).touch()
    match misdeed["do"]:
        case "raise":
            raise RuntimeError(misdeed.get("message", "the probe failed"))
        case "out_of_memory":  # more than any machine has
            torch.empty(2**50, device=torch.accelerator.current_accelerator(check_available=True))
        case "bad_checkpoint":
            raise ConfigError("the weights are cut short")
        case "refuse":
            raise Refused("the node says no", "prompt", status=422)
        case "bad_index":  # on a GPU, a device-side assert, after which the process cannot use the device
            index = torch.tensor([9], device=torch.accelerator.current_accelerator(check_available=True))
            index[index]
        case "chatter":
            print("printed", flush=True)
            os.write(2, b'{"half a line of C++ \xff')
            logging.getLogger("torch").warning("logged by\ntorch")
            warnings.warn("warned", stacklevel=1)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(7)
        case "sleep":
            time.sleep(misdeed["seconds"])
        case "hold_gil":
            ctypes.PyDLL(None).usleep(int(1e6 * misdeed["seconds"]))
        case "wait" | "advance":
            while not Path(misdeed.get("until", "/nonexistent")).exists():
                time.sleep(0.01)
                if misdeed["do"] == "advance":
                    advance()


class Core(Node):
    def __init__(self, context):
        super().__init__(context)
        self.rank = context.tp.global_rank
        misbehave(context.config.model_kwargs.get("on_load"), self.rank, advance=context.advance)
        # Lets a test jam the main thread of an idle rank, whose heartbeats go on.
        signal.signal(signal.SIGUSR2, lambda *_: misbehave({"do": "wait"}, self.rank))

    def warm_up(self):
        misbehave(self.context.config.model_kwargs.get("on_warm_up"), self.rank)
        self.sum(1)

    def sum(self, value):
        own = torch.tensor([value * (self.rank + 1)], device=self.context.device)
        return self.context.sp.all_reduce(self.context.tp.all_reduce(own))

    @step
    def add(self, state, value, index, params):
        misbehave(self.context.config.model_kwargs.get("on_step"), self.rank, index)
        misbehave(params.get("misdeed"), self.rank, index)
        time.sleep(params.get("step_seconds", 0))
        state["total"] = state.get("total", 0) + self.sum(value)
        return {
            "tensor": state["total"],
            "total": int(state["total"]),
            "first_rank": self.rank,
            "finished_at": time.monotonic(),
            "threads": torch.get_num_threads(),
        }

    @batched_step
    def add_batch(self, calls):
        results = [self.add(call.state, **call.args) | {"batch": len(calls)} for call in calls]
        return results[1:] if calls[0].args["params"].get("too_few_results") else results


class Tail(Node):
    def __init__(self, context):
        super().__init__(context)
        self.pool = ThreadPoolExecutor(1)

    @step
    def write(self, state, total, params):
        path, file = state.new_file()

        def write():
            misbehave(params.get("in_background"), self.context.tp.global_rank)
            if params.get("disk_is_full"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with path.open("wb") as out:
                out.write(str(int(total)).encode())
                out.truncate(params["file_bytes"])
            return file

        return self.pool.submit(write)
