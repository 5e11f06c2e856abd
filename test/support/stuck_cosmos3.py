"""Cosmos3 whose rank 1 hangs once inside its compiled graph, when the file named in STUCK_FILE appears."""

from typing import ClassVar

from mstar.models.cosmos3.model import Cosmos3


class StuckCosmos3(Cosmos3):
    nodes: ClassVar = {**Cosmos3.nodes, "dit": "test.support.stuck_nodes:StuckDit"}
