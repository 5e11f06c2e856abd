"""The conductor's state as the body of `/status`."""

from typing import Any

from msgspec import structs

from mstar import __version__
from mstar.conductor.conductor import Conductor
from mstar.mesh import Instance, Ranks
from mstar.scheduler.routing import Replica
from mstar.supervisor.domain import DomainSupervisor
from mstar.supervisor.generation import Generation
from mstar.supervisor.rank_state import RankState
from mstar.supervisor.states import State
from mstar.supervisor.supervisor import PastFault


def status(conductor: Conductor) -> dict[str, Any]:
    supervisor = conductor.supervisor
    faults, watcher = [_fault(each) for each in supervisor.recent_faults], conductor.watcher
    slowdowns = conductor.scheduler.slowdowns()
    return structs.asdict(conductor.health()) | {
        "model": conductor.config.model,
        "modalities": sorted(conductor.model.modalities),
        "job_modality": conductor.model.job_modality,
        "takes_prompt": conductor.model.takes_prompt,
        "example_prompt": conductor.model.example_prompt,
        "introduction": conductor.model.introduction,
        "version": __version__,
        "ranks": [_rank(conductor, state) for state in supervisor.rank_states()],
        "groups": [
            _group(each.generation, ranks)
            for each in supervisor.domains
            for ranks in each.domain.layout.groups
        ],
        "instances": [
            {
                "nodes": each.nodes,
                "ranks": each.ranks,
                "left_out": _left_out(conductor, each),
                **{f"{axis}_size": size for axis, size in each.shape.items()},
                "domain": domain.index,
                "slowdown": _slowdown(slowdowns, each),
            }
            for domain in (each.domain for each in supervisor.domains)
            for each in domain.instances
        ],
        "domains": [_domain(each, conductor.clock.now()) for each in supervisor.domains],
        "requests": dict(zip(("running", "queued"), conductor.scheduler.queue.counts(), strict=True)),
        "config": watcher and watcher.status,
        "last_fault": faults[0] if faults else None,
        "recent_faults": faults,
    }


def _fault(past: PastFault) -> dict[str, Any]:
    names = ("reason", "ranks", "exit_code", "signal", "error", "stack")
    return {"generation": past.generation, "time": past.unix_time} | {
        name: getattr(past.fault, name) for name in names
    }


def _slowdown(slowdowns: dict[Replica, float], instance: Instance) -> float | None:
    """That of its slowest node."""
    own = (
        ratio
        for each, ratio in slowdowns.items()
        if each.ranks == instance.ranks and each.node in instance.nodes
    )
    return max((round(ratio, 2) for ratio in own), default=None)


def _domain(supervisor: DomainSupervisor, now: float) -> dict[str, Any]:
    return {
        "domain": supervisor.domain.index,
        "ranks": supervisor.domain.ranks,
        "nodes": supervisor.domain.layout.nodes,
        "state": supervisor.state,
        "reason": None if supervisor.state is State.SERVING else supervisor.why_not_serving(),
        "generation": supervisor.generation.number if supervisor.generation else 0,
        "faults_charged": supervisor.policy.charged(now),
    }


def _left_out(conductor: Conductor, instance: Instance) -> list[int]:
    """The ranks that the config gives this mesh, and that it has shrunk by."""
    for whole in conductor.cluster.placement.layout.instances:
        if whole.nodes == instance.nodes and whole.min_sp_size and {*instance.ranks} < {*whole.ranks}:
            return sorted({*whole.ranks} - {*instance.ranks})
    return []


def _rank(conductor: Conductor, state: RankState) -> dict[str, Any]:
    supervisor = conductor.supervisor.supervisor_of(state.rank)
    generation, instances = (supervisor.generation, supervisor.domain.instances) if supervisor else (None, ())
    host = (generation.hosts if generation else conductor.cluster.present).get(state.host)
    download = state.heartbeat.download
    return {
        "rank": state.rank,
        "host": host and host.name,
        "node_rank": state.host,
        "domain": supervisor and supervisor.domain.index,
        "pid": state.pid,
        "device": state.hello and state.hello.device,
        "phase": state.phase,
        "nodes": sorted({node for each in instances if state.rank in each.ranks for node in each.nodes}),
        "at_fault": bool(generation and generation.fault and state.rank in generation.fault.ranks),
        "stopped": state.paused_at is not None,
        "download": download and {"bytes": download[0], "total_bytes": download[1]},
        "requests": state.heartbeat.requests,
        "collectives": sum(state.heartbeat.collectives.values()),
        "peak_memory_bytes": state.heartbeat.peak_memory_bytes,
        "timeline": [
            {"phase": phase, "start_s": round(start, 3), "seconds": round(seconds, 3)}
            for phase, start, seconds in state.phase_spans(conductor.clock.now())
        ],
    }


def _group(generation: Generation | None, ranks: Ranks) -> dict[str, Any]:
    members = [generation.ranks[rank] for rank in ranks] if generation and not generation.has_failed else []
    made = [each for state in members for each in state.groups or [] if each.ranks == ranks]
    return {
        "ranks": ranks,
        "ready": len(made) == len(ranks),
        "transport": made[0].transport if made else None,
        "creation_s": max((round(each.creation_s, 4) for each in made), default=None),
    }
