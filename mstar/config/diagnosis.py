"""From a failed validation to every fault that can be told, each with its mend."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from mstar.config.errors import MOST_FAULTS, Fault, FieldPath, closest, name_value
from mstar.config.rules import Entry, entry_faults, mesh_faults, read_entries
from mstar.config.schema import Adapter, DeploymentConfig, Limits, NodeGroup, Results, Section
from mstar.config.spellings import read_text

SECTIONS: dict[str | int, type[Section]] = {
    "node_groups": NodeGroup,
    "limits": Limits,
    "results": Results,
    "adapters": Adapter,
}
OTHER_NAMES = {
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "sp": "sp_size",
    "sequence_parallel_size": "sp_size",
    "ulysses_degree": "sp_size",
    "cfg": "cfg_size",
    "cfg_parallel_size": "cfg_size",
    "node": "node_names",
    "nodes": "node_names",
    "gpus": "ranks",
    "devices": "ranks",
    "model_path": "checkpoint",
    "lora": "adapters",
    "loras": "adapters",
    "max_model_len": "max_seq_len",
}
EXAMPLES: dict[str | int, str] = {
    "model": "cosmos3",
    "node_groups": "[{node_names: [dit], ranks: [0]}]",
    "node_names": "[dit]",
    "ranks": "[0]",
    "path": "style.safetensors",
}


def field_faults(error: ValidationError) -> Iterator[Fault]:
    """The faults of single fields. `rule_faults` finds more of the others than validation reaches."""
    errors = error.errors(include_url=False)[:MOST_FAULTS]
    misspelt = {(*each["loc"][:-1], meant_key(each["loc"])) for each in errors if _is_unknown(each)}
    for each in errors:
        path, kind = each["loc"], each["type"]
        if _is_unknown(each):
            yield Fault(path, f"unknown key; {_mend_key(path)}")
        elif kind == "missing":
            if path not in misspelt:
                yield Fault(path, f"this key is missing; add it, as in {path[-1]}: {EXAMPLES[path[-1]]}")
        elif kind == "model_type":
            keys = ", ".join(SECTIONS[path[0]].model_fields)
            yield Fault(
                path, f"{name_value(each['input'])} stands where a mapping belongs; its keys are {keys}"
            )
        elif kind not in ("rule", "environment"):
            yield Fault(path, each["msg"].removeprefix("Value error, "))


def rule_faults(entries: list[Entry]) -> Iterator[Fault]:
    for at, entry in enumerate(entries):
        yield from (_under(("node_groups", at), fault) for fault in entry_faults(entry))
    yield from (_under(("node_groups",), fault) for fault in mesh_faults(entries))


def readable_entries(data: dict[str, Any]) -> list[Entry]:
    try:
        return [Entry.of(entry) for entry in read_entries(data.get("node_groups"))]
    except ValueError:
        return []


def outline(data: dict[str, Any], entries: list[Entry]) -> DeploymentConfig | None:
    """The model and the node names of a faulty config, which is enough to see what is placed."""
    try:
        model = read_text(data.get("model"))
    except ValueError:
        return None
    groups = [NodeGroup.model_construct(node_names=entry.node_names or [], ranks=[0]) for entry in entries]
    return DeploymentConfig.model_construct(model=model, node_groups=groups) if groups else None


def meant_key(path: FieldPath, cutoff: float = 0.7) -> str | None:
    """The key of the same section that an unknown one is near to."""
    key, known = str(path[-1]), _section(path).model_fields
    return OTHER_NAMES[key] if OTHER_NAMES.get(key) in known else closest(key, known, cutoff)


def _mend_key(path: FieldPath) -> str:
    key, section = str(path[-1]), _section(path)
    homes = [f"under {name}" for name, each in SECTIONS.items() if key in each.model_fields]
    if key in DeploymentConfig.model_fields:
        return "it belongs at the top level, without indentation"
    if homes:
        return f"it belongs {homes[0]}".replace("under node_groups", "in an entry of node_groups")
    if key.isdigit():
        return "inside { }, several ranks need brackets, as in ranks: [0, 1]"
    if ":" in key or "=" in key:
        return "write key: value, with a space after the colon"
    if key in ("host", "port", "api_key", "nnodes", "master_addr", "master_port"):
        return f"pass --{key.replace('_', '-')} to `mstar serve`"
    if meant := meant_key(path):
        return f"did you mean {meant}?"
    return f"remove it, or use one of {', '.join(section.model_fields)}"


def _section(path: FieldPath) -> type[Section]:
    return SECTIONS[path[0]] if path[1:] else DeploymentConfig


def _is_unknown(error: Any) -> bool:
    return bool(error["type"] == "extra_forbidden")


def _under(prefix: FieldPath, fault: Fault) -> Fault:
    return Fault(prefix + fault.path, fault.message, tuple(prefix + path for path in fault.involves))
