"""`Node`: a model component on the ranks. A step is one call of one of its methods by a flow."""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from mstar.config import DeploymentConfig
from mstar.protocol.values import ResultFile

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    from mstar.distributed import CommGroup

Method = TypeVar("Method", bound=Callable[..., Any])

STEP_MARK = "_mstar_batched"


def step(method: Method) -> Method:
    """Let flows call `method(self, state, **args)`.

    It may return a `concurrent.futures.Future` for work that needs no collective, such as encoding a
    video. The ranks are then free for other steps, and the flow gets the result when it is done.
    """
    setattr(method, STEP_MARK, False)
    return method


def batched_step(method: Method) -> Method:
    """Merge waiting calls into one `method(self, calls)`, which returns a result or a `Refused` for each."""
    setattr(method, STEP_MARK, True)
    return method


class RequestState(dict[str, Any]):
    """What a node keeps for one request between steps. It is dropped however the request ends."""

    def __init__(self, rank: int = 0, folder: Path = Path()) -> None:
        """The defaults suit a warm-up, which writes no file."""
        super().__init__()
        self._rank = rank
        self._folder = folder

    @cached_property
    def cleanup(self) -> contextlib.ExitStack:
        """Closes when the request ends."""
        return contextlib.ExitStack()

    @property
    def is_unused(self) -> bool:
        """Whether the node has kept nothing here, so that any replica could take the request's next step."""
        return not self and vars(self).keys() == {"_rank", "_folder"}

    def new_file(self) -> tuple[Path, ResultFile]:
        """A path for a large result, and the value to return to the flow once it is written."""
        path = self._folder / uuid.uuid4().hex
        self.cleanup.callback(path.unlink, missing_ok=True)
        return path, ResultFile(self._rank, path.name)


class Call(NamedTuple):
    state: RequestState
    args: dict[str, Any]


@dataclass(frozen=True)
class NodeContext:
    """Everything a node is given. There are no global groups."""

    config: DeploymentConfig
    checkpoint: Path | None
    device: "torch.device"
    dtype: "torch.dtype"
    tp: "CommGroup"
    sp: "CommGroup"
    cfg: "CommGroup"
    """This rank, and with `cfg_size: 2` the one that has the same shards in the other half."""
    device_mesh: Callable[[], "DeviceMesh"]
    """Gives `cfg`, `sp` and `tp` as a torch `DeviceMesh`, for DTensor. Its ranks are in torch's numbers."""
    advance: Callable[[], None]
    """Reports progress during a long load, which resets the `startup_timeout_s` timer."""
    offloads: bool = False
    """Whether this rank is to leave its `Blocks` in the host's memory."""

    @property
    def is_first(self) -> bool:
        """Whether this rank's results are the ones that the flow gets."""
        return self.is_in_first_sp_group and self.sp.rank == 0

    @property
    def is_in_first_sp_group(self) -> bool:
        """Whether the first rank is in `sp`, so that what `sp` gathers can reach the flow."""
        return self.tp.rank == 0 and self.cfg.rank == 0


class Node:
    """A model component. Its constructor loads its weights, and steps run one at a time without autograd."""

    weight_files: ClassVar[tuple[str, ...]] = ()
    """The files to download from a hub checkpoint before this node loads."""
    reads_only_through_mstar: ClassVar[bool] = False
    """Whether the constructor reads the checkpoint only with `Weights` and `read_json`. Not inherited.

    With kept weights, such a node recovers whatever has become of the checkpoint's files.
    """

    def __init__(self, context: NodeContext) -> None:
        self.context = context

    def warm_up(self) -> None:
        """Run something small on all ranks of the instance, once every rank has loaded."""
