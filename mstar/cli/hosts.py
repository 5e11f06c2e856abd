"""The flags and variables that tell a host where the others are."""

import os

from mstar.cluster.channel import ControlEndpoint
from mstar.config import ConfigError

TOKEN = "MSTAR_CLUSTER_TOKEN"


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
