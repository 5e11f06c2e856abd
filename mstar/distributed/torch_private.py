"""The only file that touches torch's private names."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch.distributed import ProcessGroup, Store, Work, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mstar.distributed.devices import NEWEST_TESTED_TORCH
from mstar.distributed.errors import GroupStartupError
from mstar.mesh import Ranks

T = TypeVar("T")
DispatchMode = TorchDispatchMode

# What `ProcessGroup`'s methods are called now, and what earlier releases call in their place.
_EARLIER_SPELLINGS = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}
# Not `pg_names`: up to torch 2.13 its length names members-only groups, so an entry would set ranks apart.
_GROUP_TABLES = ("pg_group_ranks", "pg_map", "pg_backend_config")


def _moved(what: str, owner: str = "distributed_c10d") -> GroupStartupError:
    return GroupStartupError(
        f"torch {torch.__version__} has moved or changed the private name {owner}.{what}, which "
        f"mstar needs for its groups. Use torch 2.9 to {NEWEST_TESTED_TORCH}, or a newer mstar."
    )


def _private(path: str, owner: Any = distributed_c10d) -> Any:
    found = owner
    for name in path.split("."):
        if not hasattr(found, name):
            raise _moved(path, owner.__name__.rpartition(".")[2])
        found = getattr(found, name)
    return found


def default_store() -> Store:
    store: Store = _private("_get_default_store")()
    return store


def group_count() -> int:
    """The counter by which torch names this process's next ordinary group."""
    return int(_private("_world.group_count"))


def set_group_count(count: int) -> None:
    _private("_world").group_count = count


def new_named_gloo_group(ranks: Ranks, rank: int, name: str, timeout: timedelta) -> ProcessGroup:
    """Make a gloo group with the given `name`. Only members call, and no counter is read."""
    make, group_ranks = _private("_new_process_group_helper"), _private("_world.pg_group_ranks")
    gloo = distributed_c10d.Backend("gloo")
    try:
        made = make(len(ranks), ranks.index(rank), list(ranks), gloo, default_store(), name, timeout=timeout)
    except TypeError as error:
        raise _moved("_new_process_group_helper") from error
    group: ProcessGroup = made[0]
    # Collectives that take a global rank, such as broadcast(src=...), look it up here.
    group_ranks[group] = {member: group_rank for group_rank, member in enumerate(ranks)}
    return group


def register_group(group: ProcessGroup, ranks: Sequence[int], backend: str) -> None:
    """Have torch find a group that it did not make, with `ranks` in the order of their group ranks."""
    tables = [_private(f"_world.{table}") for table in _GROUP_TABLES]
    entries = {rank: at for at, rank in enumerate(ranks)}, (backend, default_store()), backend
    _private("_register_process_group")(group.group_name, group)
    for table, entry in zip(tables, entries, strict=True):
        table[group] = entry


def unregister_group(group: ProcessGroup) -> None:
    """Undo `register_group`, unless the end of the default group has done so."""
    if group in _private("_world.pg_group_ranks"):
        for table in _GROUP_TABLES:
            del _private(f"_world.{table}")[group]
        _private("_unregister_process_group")(group.group_name)


def with_all_spellings(group_class: type[T]) -> type[T]:
    """Give a subclass of `ProcessGroup` its methods under their earlier names too."""
    for name, earlier in _EARLIER_SPELLINGS.items():
        setattr(group_class, earlier, getattr(group_class, name))
    return group_class


def finished_work(result: Sequence[torch.Tensor]) -> Work:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(list(result))
    work: Work = _private("_distributed_c10d._create_work_from_future", torch._C)(future)
    return work


def with_private_reshaping(mesh_class: type[T]) -> type[T]:
    """Put a `DeviceMesh` subclass's `flatten` and `unflatten` in place of torch's, which make groups."""
    for name in "flatten", "unflatten":
        setattr(mesh_class, f"_{name}", getattr(mesh_class, name))
    return mesh_class


def set_mesh_apart(mesh: DeviceMesh, serial: int) -> None:
    """Make it equal only to meshes with this `serial`, to DTensor and to the compiler's guards alike."""
    if not hasattr(mesh, "_thread_id"):
        raise _moved("_thread_id", "DeviceMesh")
    mesh._thread_id = -serial  # torch sets it only in its tests, for ranks that are threads


def check_mesh_names() -> None:
    """So that a moved name fails before anything is registered, and not in the middle of a collective."""
    for name, earlier in _EARLIER_SPELLINGS.items():
        if not hasattr(ProcessGroup, earlier):
            _private(name, ProcessGroup)
    for name in "_register_process_group", "_unregister_process_group":
        _private(name)
    _private("_flatten", DeviceMesh)
    finished_work([])


def attention_backend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> str:
    """The name of the `SDPBackend` that attention would take. The public checks are only for CUDA."""
    return SDPBackend(torch._fused_sdp_choice(q, k, v, mask, enable_gqa=q.size(1) != k.size(1))).name


def attention_with_log_sum(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, on_cudnn: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return attention, and the logarithm of each query's softmax sum as [1, heads, queries, 1]."""
    if q.is_cpu:
        found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    elif on_cudnn:
        found = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)
    else:
        found = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)
    return found[0], found[1].reshape(*q.shape[:3], 1)


def scaled_product(
    x: torch.Tensor,
    y: torch.Tensor,
    row_scales: torch.Tensor,
    column_scales: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Multiply two FP8 matrices."""
    return torch._scaled_mm(x, y, row_scales, column_scales, out_dtype=dtype)


tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


def mutates(op: Any) -> bool:
    """Whether an op that has reached a `DispatchMode` writes to one of its arguments."""
    return bool(op._schema.is_mutable)


def mark_dynamic(x: torch.Tensor, dim: int, typical: int) -> None:
    """Have the compiler take any length along `dim`, and tune its kernels for the `typical` one."""
    torch._dynamo.mark_dynamic(x, dim, hint_override=typical)


def compiler_settings(**settings: object) -> AbstractContextManager[None]:
    """Inductor's, for all of a compilation. `torch.compile(options=...)` holds for only a part of one."""
    from torch._inductor import config

    return cast(AbstractContextManager[None], config.patch(settings))


def compiler_cache_hits() -> int:
    """How many graphs this process has found in the compiler's cache on disk."""
    return int(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
