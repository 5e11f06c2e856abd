"""Which jobs this server can run, and what the others wait for."""

from mstar.conductor.conductor import Conductor
from mstar.jobs.records import JobRecord
from mstar.protocol.hosts import SERVING_STATUSES


def why_unfit(job: JobRecord, conductor: Conductor) -> str | None:
    """Why this server cannot run the job. None if it can, or is not far enough in its start to tell."""
    if job.model != conductor.config.model:
        return f"it needs the model {job.model}, and this server has {conductor.config.model}"
    ours = conductor.identity
    differences = [name for name, value in job.identity.items() if ours and ours.get(name) != value]
    if "checkpoint" in differences:
        needed, served = _name_checkpoint(job.details["checkpoint"]), _name_checkpoint(conductor.checkpoint)
        return f"it needs {needed}, and this server has {served}"
    if "dtype" in differences:
        return f"it needs dtype {job.identity['dtype']}, and this server has {ours['dtype']}"
    if differences:
        return f"it needs the {differences[0]} that it was accepted with, and this server has others"
    if conductor.supervisor.health().status not in SERVING_STATUSES:
        return None
    serving = {n for n in conductor.cluster.placement.layout.nodes if conductor.scheduler.serving_replicas(n)}
    reasons = (conductor.model.why_node_is_missing(node, serving) for node in sorted(job.optional_nodes))
    return next(filter(None, reasons), None)


def _name_checkpoint(checkpoint: dict[str, str] | None) -> str:
    return f"the checkpoint {checkpoint['name']} (digest {checkpoint['digest']})" if checkpoint else "none"
