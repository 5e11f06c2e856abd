"""What the scheduler times. `/metrics` adds the present state."""

from prometheus_client import CollectorRegistry, Histogram

SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 180, 600, 1800)


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.queue_wait = Histogram(
            "mstar_queue_wait_seconds",
            "From acceptance to the first step.",
            buckets=SECONDS,
            registry=registry,
        )
        self.requests = Histogram(
            "mstar_request_seconds",
            "From acceptance to the answer.",
            ["modality", "status"],
            buckets=SECONDS,
            registry=registry,
        )
        self.steps = Histogram(
            "mstar_step_seconds",
            "From sending a step to its last reply.",
            ["step"],
            buckets=SECONDS,
            registry=registry,
        )
