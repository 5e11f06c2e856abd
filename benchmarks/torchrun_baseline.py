"""What an operator would write without mstar: under torchrun, every rank loads the pipeline and a mesh."""

import os
import sys
import time

import torch
import torch.distributed as dist
from diffusers import Cosmos3OmniPipeline
from torch.distributed.device_mesh import init_device_mesh

checkpoint, device = sys.argv[1:]
pipeline = Cosmos3OmniPipeline.from_pretrained(checkpoint, dtype=torch.float32, local_files_only=True)
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]) // 2, 2), mesh_dim_names=("sp", "tp"))
pipeline.to(device)
dist.barrier()
if dist.get_rank() == 0:
    print("ready", flush=True)
time.sleep(600)  # while its memory is read
