"""The only file that touches torch's private names."""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, cast

import torch
from torch.distributed import ProcessGroup, Store, distributed_c10d
from torch.nn.attention import SDPBackend

from mstar.distributed.devices import NEWEST_TESTED_TORCH
from mstar.distributed.errors import GroupStartupError
from mstar.mesh import Ranks


def _moved(what: str) -> GroupStartupError:
    return GroupStartupError(
        f"torch {torch.__version__} has moved or changed the private name distributed_c10d.{what}, which "
        f"mstar needs to name groups. Use torch 2.9 to {NEWEST_TESTED_TORCH}, or a newer mstar."
    )


def _private(path: str) -> Any:
    found: Any = distributed_c10d
    for name in path.split("."):
        if not hasattr(found, name):
            raise _moved(path)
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


def attention_backend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> str:
    """The name of the `SDPBackend` that attention would take. The public checks are only for CUDA."""
    return SDPBackend(torch._fused_sdp_choice(q, k, v, mask)).name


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
