"""mstar's groups inside a program that has its own.

torchrun --standalone --nproc-per-node 4 examples/embed_torchrun.py
"""

import torch
import torch.distributed as dist

from mstar.config import DeploymentConfig, NodeGroup
from mstar.distributed import GlobalParallelConfig, new_member_group


def main() -> None:
    # The program's own groups. The second leaves the ranks' counters unequal, so stand-ins would hang.
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    dist.new_group([0, 1], use_local_synchronization=True)

    mesh = NodeGroup(node_names=["dit"], ranks=[0, 1, 2, 3], tp_size=2, sp_size=2)
    config = DeploymentConfig(model="mine", node_groups=[mesh], dist_timeout_s=60)
    view = GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]
    view.init_dist(device="cpu")  # adopts the default group

    tp, sp = view.node_to_tp_group["dit"], view.node_to_sp_group["dit"]
    total, ranks = int(tp.all_reduce(torch.tensor([rank]))), sp.all_gather(torch.tensor([rank])).tolist()
    print(f"rank {rank}: TP {tp.group_members} sums to {total}, SP {sp.group_members} gathers {ranks}")

    if rank in (1, 2, 3):  # rank 0 makes no call
        group = new_member_group((1, 2, 3), timeout_s=60)
        speaker = torch.tensor([rank])
        dist.broadcast(speaker, src=1, group=group)
        print(f"rank {rank}: heard rank {int(speaker)} on the group (1, 2, 3)")

    view.barrier_all()
    view.destroy()  # leaves the default group running
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
