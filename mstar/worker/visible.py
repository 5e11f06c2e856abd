"""`python -m mstar.worker.visible DEVICE` prints the devices' kind, their count and the least memory."""

import json
import sys

import torch

from mstar.distributed.devices import resolve_device_type

if __name__ == "__main__":
    kind = resolve_device_type(sys.argv[1])
    module = getattr(torch, kind)
    indexes = range(module.device_count() if kind != "cpu" else 0)
    sizes = [module.get_device_properties(index).total_memory for index in indexes]
    print(json.dumps([kind, len(sizes), min(sizes, default=0)]))
