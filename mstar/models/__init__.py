"""A model is a flow, which runs in the HTTP process, and its nodes, which run on the ranks."""

from mstar.checkpoint.locate import Checkpoint
from mstar.models.memory import MemoryModel, Place, ShapeFlags, Usage
from mstar.models.model import Model, Output, Request, Session, WeightSet
from mstar.models.node import Call, Node, NodeContext, RequestState, batched_step, step
from mstar.protocol.values import ResultFile
from mstar.refusal import Refused

__all__ = [
    "Call",
    "Checkpoint",
    "MemoryModel",
    "Model",
    "Node",
    "NodeContext",
    "Output",
    "Place",
    "Refused",
    "Request",
    "RequestState",
    "ResultFile",
    "Session",
    "ShapeFlags",
    "Usage",
    "WeightSet",
    "batched_step",
    "step",
]
