"""The conductor's state as the body of `/status`."""

from typing import Any

from msgspec import structs

from mstar import __version__
from mstar.conductor.conductor import Conductor
from mstar.conductor.generation import Generation
from mstar.conductor.rank_state import RankState
from mstar.mesh import Layout, Ranks


def rank_states(conductor: Conductor) -> list[RankState]:
    if conductor.generation:
        return conductor.generation.ranks
    return [
        RankState(rank, conductor.roster.host_of(rank), 0.0) for rank in range(conductor.config.world_size)
    ]


def status(conductor: Conductor) -> dict[str, Any]:
    layout, queue = Layout.of(conductor.config), conductor.queue
    last = conductor.last_fault
    return structs.asdict(conductor.health()) | {
        "model": conductor.config.model,
        "modalities": sorted(conductor.model.modalities),
        "version": __version__,
        "ranks": [_rank(conductor, layout, state) for state in rank_states(conductor)],
        "groups": [_group(conductor.generation, ranks) for ranks in layout.groups],
        "instances": [
            {"nodes": each.nodes, "ranks": each.ranks, "tp_size": each.tp_size, "sp_size": each.sp_size}
            for each in layout.instances
        ],
        "requests": dict(zip(("running", "queued"), queue.counts(), strict=True)),
        "last_fault": last
        and {
            "generation": last.generation,
            "time": last.unix_time,
            **{
                name: getattr(last.fault, name)
                for name in ("reason", "ranks", "exit_code", "signal", "error", "stack")
            },
        },
    }


def _rank(conductor: Conductor, layout: Layout, state: RankState) -> dict[str, Any]:
    generation = conductor.generation
    host = (generation.hosts if generation else conductor.roster.present).get(state.host)
    download = state.heartbeat.download
    return {
        "rank": state.rank,
        "host": host and host.name,
        "node_rank": state.host,
        "pid": state.pid,
        "device": state.hello and state.hello.device,
        "phase": state.phase,
        "nodes": sorted(
            {node for each in layout.instances if state.rank in each.ranks for node in each.nodes}
        ),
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
    members = [generation.ranks[rank] for rank in ranks] if generation and not generation.is_troubled else []
    made = [each for state in members for each in state.groups or [] if each.ranks == ranks]
    return {
        "ranks": ranks,
        "ready": len(made) == len(ranks),
        "transport": made[0].transport if made else None,
        "creation_s": max((round(each.creation_s, 4) for each in made), default=None),
    }
