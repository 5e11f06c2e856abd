"""Network addresses: resolving a host name, and writing an address with its port."""

import ipaddress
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


def is_this_machine(host: str) -> bool:
    """By its spelling alone. Connecting to 0.0.0.0 reaches this machine too."""
    if f".{host}".lower().removesuffix(".").endswith(".localhost"):
        return True
    try:
        numeric = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0]  # such as of 127.1
        address = ipaddress.ip_address(numeric)
    except (OSError, ValueError):
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
