"""Arithmetic on meshes. Nothing here starts a process or needs a device."""

from mstar.mesh.layout import AXES, Axis, Instance, Layout, Ranks
from mstar.mesh.placement import Domain, Placement
from mstar.mesh.shards import HeadShare, share, split_sizes
from mstar.mesh.steps import Step, Strategy, creation_steps, resolve_strategy
from mstar.mesh.words import name_ranks

__all__ = [
    "AXES",
    "Axis",
    "Domain",
    "HeadShare",
    "Instance",
    "Layout",
    "Placement",
    "Ranks",
    "Step",
    "Strategy",
    "creation_steps",
    "name_ranks",
    "resolve_strategy",
    "share",
    "split_sizes",
]
