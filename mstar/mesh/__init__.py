"""Arithmetic on meshes. Nothing here starts a process or needs a device."""

from mstar.mesh.layout import Instance, Layout, Ranks
from mstar.mesh.shards import HeadShare, share, split_sizes
from mstar.mesh.steps import Step, Strategy, creation_steps, resolve_strategy
from mstar.mesh.words import name_ranks

__all__ = [
    "HeadShare",
    "Instance",
    "Layout",
    "Ranks",
    "Step",
    "Strategy",
    "creation_steps",
    "name_ranks",
    "resolve_strategy",
    "share",
    "split_sizes",
]
