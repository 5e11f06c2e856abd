"""Network addresses: resolving a host name, and writing an address with its port."""

import socket
from typing import Any, NamedTuple


class Address(NamedTuple):
    family: socket.AddressFamily
    protocol: int
    sockaddr: tuple[Any, ...]


def resolve(host: str, port: int | None = None) -> Address:
    """One TCP address, and IPv4 where there is a choice: `localhost` often has an IPv6 one that is off."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, protocol, _, sockaddr = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(family, protocol, sockaddr)


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
