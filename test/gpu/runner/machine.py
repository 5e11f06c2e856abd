"""What the report says of the machine. A child looks at the GPU, so that the runner holds no CUDA context."""

import importlib.metadata
import json
import platform
import subprocess
import sys

from test.gpu.runner.stage import ROOT

PROBE_S = 90
MEMORY = "device memory (GB)"


class UnusableError(Exception):
    """The device cannot be tested here. The message is one line."""


def describe(device):
    if device == "cpu":
        facts = {"device": f"CPU ({platform.machine()})", "torch": _version("torch")}
    else:
        facts = _ask_a_child()
    libraries = {name: _version(name) for name in ("diffusers", "transformers")}
    return facts | libraries | {"Python": platform.python_version()}


def _version(package):
    return _or_why_not(lambda: importlib.metadata.version(package))


def _ask_a_child():
    command = [sys.executable, "-m", __name__]
    try:
        probe = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PROBE_S)
    except subprocess.TimeoutExpired:
        raise UnusableError(f"torch did not find its devices within {PROBE_S} s") from None
    if probe.returncode:
        last_line = probe.stderr.strip().rpartition("\n")[2]
        raise UnusableError(last_line or f"the search for a device exited with {probe.returncode}")
    return json.loads(probe.stdout.splitlines()[-1])


def _driver():
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()[0]


def _or_why_not(find):
    try:
        return find()
    except Exception as error:
        return f"unknown ({error})"


def _gpu_facts():
    import torch

    try:
        gpu = torch.cuda.get_device_properties(0)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        sys.exit(f"torch {torch.__version__} finds no GPU ({reason}). DEVICE=cpu runs it on the CPU")
    return {
        "device": gpu.name,
        MEMORY: round(gpu.total_memory / 1e9),
        "driver": _or_why_not(_driver),
        "torch": str(torch.__version__),
        "NCCL": _or_why_not(lambda: ".".join(map(str, torch.cuda.nccl.version()))),
        "cuDNN": _or_why_not(torch.backends.cudnn.version),
    }


if __name__ == "__main__":
    print(json.dumps(_gpu_facts()))
