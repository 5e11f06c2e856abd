"""The flags and variables that tell a host where the others are."""

import logging
import os
import re

import typer

from mstar.cli import slurm
from mstar.cluster.channel import ControlEndpoint
from mstar.config import ConfigError

log = logging.getLogger("mstar")

TOKEN = "MSTAR_CLUSTER_TOKEN"
# Each launcher's variables for a process's number on its host and for their count, and how to start just one.
LAUNCHERS = {
    "torchrun": ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "without torchrun"),
    "srun": ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "with srun --ntasks-per-node=1"),
    "mpirun": ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "with mpirun --map-by ppr:1:node"),
}


def launcher_advice() -> str | None:
    """What to say if a launcher has started this command several times on one host."""
    for launcher, (index, count, cure) in LAUNCHERS.items():
        if _number_in(index) > 0 or _number_in(count) > 1:
            return (
                f"{launcher} has started several copies on this host, but mstar starts its own ranks: "
                f"launch one per host, {cure}"
            )
    return None


def _number_in(variable: str) -> int:
    """Slurm writes 8(x2) for eight tasks on each of two hosts."""
    found = re.match(r"[0-9]{1,9}", os.environ.get(variable, ""))
    return int(found[0]) if found else 0


def apply_slurm(
    context: typer.Context, use_slurm: bool, count: int, index: int | None, leader: str | None
) -> tuple[int, int | None, str | None]:
    """--nnodes, --node-rank and --master-addr: the step's with --slurm, and otherwise as they were given."""
    if not use_slurm:
        if count == 1 and (nodes := slurm.nodes_in_step()) > 1:
            log.warning(
                "this Slurm step has %d nodes, but without --slurm this %s stands alone: "
                "all its ranks are on this host, and it does not reach the others",
                nodes,
                "server" if context.info_name == "serve" else context.info_name,
            )
        return count, index, leader
    step = slurm.read_step()
    for parameter, flag, variable, given, found in (
        ("hosts", "--nnodes", "LWS_GROUP_SIZE", count, step.nodes),
        ("host_index", "--node-rank", "LWS_WORKER_INDEX", index, step.node_id),
    ):
        source = context.get_parameter_source(parameter)
        if source and source.name != "DEFAULT" and given != found:
            what = f"{variable}={given}" if source.name == "ENVIRONMENT" else f"{flag} {given}"
            raise ConfigError(f"{what} conflicts with --slurm, whose step gives {flag} {found}: drop one")
    if step.nodes > 1 and TOKEN not in os.environ:
        raise ConfigError(f"--slurm: a step of {step.nodes} nodes needs {TOKEN}: export a secret before srun")
    # --master-addr is no conflict: a node's name in Slurm may not resolve, or may be on the slow network.
    return step.nodes, step.node_id, leader or step.first_node


def find_endpoint(count: int, index: int | None, leader: str | None, port: int) -> ControlEndpoint | None:
    """None for a single host."""
    token = os.environ.get(TOKEN)
    if token is not None and not token.strip():
        raise ConfigError(f"{TOKEN} is empty: set it to a secret, the same on every host")
    if index is not None and index >= count:
        raise ConfigError(f"--node-rank {index} needs --nnodes of at least {index + 1}, not {count}")
    if count == 1:
        return None
    given = {"--node-rank": index is not None, "--master-addr": leader, TOKEN: token}
    if not all(given.values()) or not leader or not token:
        missing = " and ".join(name for name, is_given in given.items() if not is_given)
        raise ConfigError(f"--nnodes {count} also needs {missing}")
    return ControlEndpoint(leader.strip("[]"), port, token.strip())
