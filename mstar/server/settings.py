"""What the command line says about the HTTP server."""

from dataclasses import dataclass

KEEP_ALIVE_S = 120  # longer than gateways pool a connection, or they would send on one that is being closed


@dataclass(frozen=True)
class HttpSettings:
    api_key: str | None = None
    root_path: str = ""  # with a slash before it and none after
    allowed_origins: tuple[str, ...] = ()
    keep_alive_s: int = KEEP_ALIVE_S
    model_names: tuple[str, ...] = ()  # with none, a request may name any model
    allowed_hosts: tuple[str, ...] = ()  # with no key: the names besides localhost and addresses, or *
