"""`mstar configs` and `mstar schema`."""

import json

from mstar.config import bundled_configs, config_schema, load_config


def configs() -> None:
    """List the bundled deployment files."""
    for name, path in bundled_configs().items():
        config = load_config(path)
        mesh = max(config.node_groups, key=lambda entry: entry.ranks_per_replica)
        ranks = f"{config.world_size} rank{'s' * (config.world_size > 1)}"
        replicas = len(mesh.ranks) // mesh.ranks_per_replica
        shape = f"TP {mesh.tp_size} x SP {mesh.sp_size}" + " x CFG 2" * (mesh.cfg_size > 1)
        shape += f", {replicas} replicas" * (replicas > 1)
        print(f"{name:<28} {config.model:<14} {shape:<24} {ranks:<8} {path}")


def schema() -> None:
    """Print the JSON Schema of deployment files, for editors."""
    print(json.dumps(config_schema(), indent=2))
