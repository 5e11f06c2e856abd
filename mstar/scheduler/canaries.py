"""Canaries: requests that are known to be good, with which to try a domain that keeps failing."""

import logging
from collections.abc import Iterable, Set
from typing import Any

from mstar.models import Model, Refused
from mstar.scheduler.intake import make_job
from mstar.scheduler.ticket import Job

log = logging.getLogger("mstar.requests")


def make_canary(model: Model[Any]) -> Job | None:
    """The model's own. Call it on a thread, once the model is open."""
    try:
        if request := model.canary():
            return make_job(model, request)
        log.info(
            "the model has no canary(), so a bad device passes for a bad request until one has succeeded"
        )
    except Refused as refusal:
        log.info("the model's canary request cannot be used in this deployment: %s", refusal.message)
    return None


class Canaries:
    def __init__(self, needed_nodes: Set[str]) -> None:
        self.models_own: Job | None = None
        self._needed_nodes = needed_nodes
        self._cheapest: dict[str, tuple[tuple[float, float], Job]] = {}  # by node, with its cost and seconds

    def record_success(self, job: Job, nodes: Iterable[str], seconds: float) -> None:
        price = job.cost, seconds
        for node in nodes:
            if node not in self._cheapest or price < self._cheapest[node][0]:
                self._cheapest[node] = price, job

    def forget(self, job: Job) -> None:
        """It has been refused, so it can show nothing."""
        if job is self.models_own:
            self.models_own = None
        self._cheapest = {node: kept for node, kept in self._cheapest.items() if kept[1] is not job}

    def choose(self, nodes: Iterable[str]) -> Job | None:
        """One that will use some of `nodes`."""
        nodes = set(nodes)
        if self.models_own and nodes & self._needed_nodes:
            return self.models_own
        known = [kept for node, kept in self._cheapest.items() if node in nodes]
        return min(known, key=lambda kept: kept[0])[1] if known else None
