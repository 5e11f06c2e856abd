"""`Transport`: the process groups of one set of ranks, and the backend that runs its collectives."""

import torch.distributed as dist

from mstar.distributed.backends.base import Backend
from mstar.distributed.backends.shm import SharedMemoryBackend
from mstar.distributed.backends.torch_distributed import TorchBackend
from mstar.mesh import Ranks


class Transport:
    """Shared by every `CommGroup` with the same members, in whatever order. `ranks` ascend."""

    def __init__(self, ranks: Ranks, rank: int) -> None:
        self.ranks = ranks
        self.group_rank = ranks.index(rank)
        self.torch_backend = TorchBackend(ranks)  # holds the process groups, whichever backend is in use
        self.backend: Backend = self.torch_backend
        self.may_share_memory = True  # set it to False on all members before `init_dist` to stay on gloo
        self.creation_seconds = 0.0

    @property
    def device_group(self) -> dist.ProcessGroup | None:
        return self.torch_backend.device_group

    @property
    def cpu_group(self) -> dist.ProcessGroup | None:
        return self.torch_backend.cpu_group

    @property
    def uses_shared_memory(self) -> bool:
        return isinstance(self.backend, SharedMemoryBackend)

    @property
    def collectives_entered(self) -> int:
        """Never reset. In a stalled group, the member with the lowest count holds up the others."""
        return self.backend.collectives_entered

    def switch_to(self, backend: Backend) -> None:
        """All members must switch before the next collective."""
        backend.collectives_entered = self.collectives_entered
        self.backend = backend

    def close(self) -> None:
        self.backend.close()
        self.torch_backend.close()
        self.switch_to(self.torch_backend)
