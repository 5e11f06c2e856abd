"""How glibc's allocator should behave in the ranks, where on CPU it holds every tensor."""

import contextlib
from pathlib import Path

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
TUNABLES = {"hugetlb": 1, "mmap_threshold": 2 * 2**20, "trim_threshold": 32 * 2**20}


def malloc_settings(huge_pages: Path = HUGE_PAGES) -> dict[str, str]:
    """Large tensors get mappings of their own, which go back to the system when they are freed.

    By default they share a heap, whose gaps grow a rank by half again and which never shrinks. Without huge
    pages, faulting the mappings in would cost more than that is worth.
    """
    with contextlib.suppress(OSError):
        if "[never]" not in huge_pages.read_text():
            return {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{key}={to}" for key, to in TUNABLES.items())}
    return {}
