"""What the variables of a Slurm job step say about its hosts."""

import math
import os
import re
from typing import NamedTuple

from mstar.config import ConfigError

NODE_LIST = "SLURM_STEP_NODELIST"  # the job's list may have nodes that the step does not use

_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_BRACKETS = re.compile(rf"\[({_RANGE}(?:,{_RANGE})*)\]")
_PATTERN = re.compile(rf"(?:[\w.:-]|{_BRACKETS.pattern})+", re.ASCII)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


class Step(NamedTuple):
    nodes: int
    node_id: int
    first_node: str


def read_step() -> Step:
    """The step that runs this process. Slurm numbers its nodes in the order of its list."""
    if not (node_list := os.environ.get(NODE_LIST)):
        where = (
            "this is a job's script or shell, and not one of its steps"
            if "SLURM_JOB_ID" in os.environ
            else "this is not a Slurm step"
        )
        raise ConfigError(
            f"--slurm: {where} ({NODE_LIST} is not set). Start it with `srun --ntasks-per-node=1 mstar ...`"
        )
    try:
        first_node, nodes = read_node_list(node_list)
    except ValueError as error:
        raise ConfigError(f"--slurm: cannot read {NODE_LIST}={node_list}: {error}") from None
    if "SLURM_STEP_NUM_NODES" in os.environ and (count := _number("SLURM_STEP_NUM_NODES")) != nodes:
        raise ConfigError(
            f"--slurm: SLURM_STEP_NUM_NODES is {count}, but {NODE_LIST}={node_list} has {nodes}"
        )
    if (node_id := _number("SLURM_NODEID")) >= nodes:
        raise ConfigError(f"--slurm: SLURM_NODEID is {node_id}, but {NODE_LIST}={node_list} has only {nodes}")
    # Such as 1(x3),2. Every node reads all of it, so that none waits for one that has refused.
    tasks = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1")
    if any(entry.partition("(")[0] != "1" for entry in tasks.split(",")):
        raise ConfigError(
            f"--slurm: the step has several tasks on a node (SLURM_STEP_TASKS_PER_NODE={tasks}), but mstar "
            "starts its own ranks: launch one per host, with srun --ntasks-per-node=1"
        )
    return Step(nodes, node_id, first_node)


def nodes_in_step() -> int:
    """0 outside a step. It never raises, since without --slurm these variables must not stop a server."""
    try:
        return read_node_list(os.environ[NODE_LIST])[1]
    except (KeyError, ValueError):
        return 0


def read_node_list(text: str) -> tuple[str, int]:
    """The first name in a list such as `rack[1-2]gpu[08-10,12]-ib,login`, and how many it has.

    `scontrol show hostnames` would do, but a container such as our image has no `scontrol`.
    """
    patterns = _COMMA_OUTSIDE_BRACKETS.split(text.strip())
    count = 0
    for pattern in patterns:
        if not _PATTERN.fullmatch(pattern):
            raise ValueError(f"{pattern!r} is not a name, or one with ranges such as gpu[01-04,07]")
        count += math.prod(sum(map(_length, ranges.split(","))) for ranges in _BRACKETS.findall(pattern))
    # A range's lower bound is written with its padding.
    return _BRACKETS.sub(lambda found: re.split("[,-]", found[1])[0], patterns[0]), count


def _length(span: str) -> int:
    low, _, high = span.partition("-")
    if (length := int(high or low) - int(low) + 1) < 1:
        raise ValueError(f"the range {span} runs backwards")
    return length


def _number(variable: str) -> int:
    value = os.environ.get(variable)
    if value is None or not re.fullmatch("[0-9]{1,9}", value):
        found = "is not set" if value is None else f"is {value!r}"
        raise ConfigError(f"--slurm: {variable} {found}, where srun gives a number")
    return int(value)
