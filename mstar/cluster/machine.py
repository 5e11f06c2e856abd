"""This machine's cores and network interfaces."""

import contextlib
import ipaddress
import math
import os
import socket
from pathlib import Path

import psutil

from mstar.config import ConfigError

LOOPBACK = "127.0.0.1"


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    folders = [cgroups]
    with contextlib.suppress(OSError):
        for part in Path(own.read_text().rpartition("0::/")[2].strip()).parts:
            folders.append(folders[-1] / part)
    version_1 = [cgroups / "cpu/cpu.cfs_quota_us", cgroups / "cpu/cpu.cfs_period_us"]
    for files in [version_1, *([folder / "cpu.max"] for folder in folders)]:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def address_towards(peer: str) -> str:
    """This machine's address on the route to the IP address `peer`. No packet is sent."""
    with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str:
    """gloo would otherwise go by the host name, which may resolve to nothing or to loopback."""
    wanted = ipaddress.ip_address(address.partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and ipaddress.ip_address(entry.address.partition("%")[0]) == wanted:
                return name
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return chosen
    raise ConfigError(
        f"no network interface has the address {address}: set GLOO_SOCKET_IFNAME to the one to use"
    )
