"""A model that is ready to accept requests, under one config. Its methods may be slow, so use a thread."""

from pathlib import Path
from typing import Any, NamedTuple

from mstar.cluster.cluster import Cluster
from mstar.cluster.local import LocalHost
from mstar.conductor.memory_check import MemoryCheck
from mstar.models import Model, Request
from mstar.scheduler.canaries import make_canary
from mstar.scheduler.intake import accept_request
from mstar.scheduler.ticket import Accepted


class OpenModel(NamedTuple):
    model: Model[Any]
    canary: Accepted | None = None
    memory: MemoryCheck | None = None

    @classmethod
    def of(cls, model: Model[Any], local: LocalHost) -> "OpenModel":
        assert local.prepared
        checkpoint, model.findings = local.prepared.checkpoint, local.prepared.findings or {}
        model.open(Path(checkpoint[0]) if checkpoint else None)
        return cls(model, make_canary(model))

    def with_memory_plan(self, cluster: Cluster) -> "OpenModel":
        if memory := MemoryCheck.of(self.model, cluster):
            memory.log_what_fits()
        return self._replace(memory=memory)

    def accept_request(self, request: Request) -> Accepted:
        accepted = accept_request(self.model, request)
        if self.memory:
            self.memory.check(accepted)
        return accepted
