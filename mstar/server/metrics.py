"""The gauges of `/metrics`, read off the conductor at each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mstar.conductor.conductor import Conductor
from mstar.protocol.hosts import Status
from mstar.protocol.ranks import PHASES
from mstar.supervisor.states import State


class PresentState(Collector):
    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._health()
        yield from self._ranks()
        yield from self._load()

    def _health(self) -> Iterator[GaugeMetricFamily]:
        health, domains = self._conductor.health(), self._conductor.supervisor.domains
        counts = Counter(each.state for each in domains)
        statuses = {status: status == health.status for status in get_args(Status)}
        states = {(each.domain.index, state): each.state is state for each in domains for state in State}
        yield _gauge("state", "1 for the present status.", statuses, "state")
        yield _gauge("domains", "Failure domains in each state.", {s: counts[s] for s in State}, "state")
        yield _gauge("domain_state", "1 for a failure domain's present state.", states, "domain", "state")
        yield _gauge("generation", "Restarts of all failure domains.", {(): health.generation})

    def _ranks(self) -> Iterator[GaugeMetricFamily]:
        ranks = self._conductor.supervisor.rank_states()
        phases = Counter(state.phase for state in ranks)
        slowest: dict[str, float] = {}
        for state in ranks:
            for phase, _, seconds in state.phase_spans(self._conductor.clock.now()):
                slowest[phase] = max(seconds, slowest.get(phase, 0))
        peaks = {state.rank: state.heartbeat.peak_memory_bytes for state in ranks}
        yield _gauge("ranks", "Ranks in each phase.", {phase: phases[phase] for phase in PHASES}, "phase")
        yield _gauge("startup_phase_seconds", "The slowest rank's time in each phase.", slowest, "phase")
        yield _gauge(
            "rank_peak_memory_bytes", "Peak device memory, or on CPU resident memory.", peaks, "rank"
        )

    def _load(self) -> Iterator[GaugeMetricFamily]:
        scheduler, model = self._conductor.scheduler, self._conductor.model
        running, queued = scheduler.queue.counts()
        slowdowns = {(each.node, each.index): ratio for each, ratio in scheduler.slowdowns().items()}
        replicas = {each.index for node in model.needed_nodes() for each in scheduler.serving_replicas(node)}
        caches = {index: use for index in replicas if (use := model.kv_cache_use(index)) is not None}
        yield _gauge("requests_running", "Requests that are running.", {(): running})
        yield _gauge("queue_depth", "Requests that wait for their first step.", {(): queued})
        yield _gauge(
            "queued_work_seconds",
            "One replica's time for all unfinished work.",
            {(): scheduler.work_left_s()},
        )
        yield _gauge("replica_slowdown", "Step time over the fastest peer's.", slowdowns, "node", "replica")
        yield _gauge("kv_cache_usage_ratio", "The share of the KV cache that is reserved.", caches, "replica")


def _gauge(name: str, description: str, samples: Mapping[Any, float], *labels: str) -> GaugeMetricFamily:
    """`samples` are by the value of the label, or by a tuple if there is not just one."""
    family = GaugeMetricFamily(f"mstar_{name}", description, labels=labels)
    for key, sample in samples.items():
        family.add_metric([str(value) for value in (key if isinstance(key, tuple) else [key])], float(sample))
    return family
