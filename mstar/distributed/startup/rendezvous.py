"""The rendezvous: hosting or connecting to the store that an `init_method` names."""

import errno
import os
import socket
import time
from datetime import timedelta
from urllib.parse import unquote, urlparse

from torch.distributed import FileStore, PrefixStore, Store, TCPStore

from mstar.addresses import resolve
from mstar.distributed.errors import GroupStartupError


def store_holder(init_method: str) -> int | None:
    """The rank whose process holds the store. None for a file, and for the store of torchrun's agent."""
    url = urlparse(init_method)
    at_master_port = url.scheme == "env" or str(url.port) == os.environ.get("MASTER_PORT")
    agent_holds_it = at_master_port and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return None if url.scheme == "file" or agent_holds_it else 0


def open_store(init_method: str, rank: int, timeout_s: float, patience_s: float) -> Store:
    """Rank 0 hosts a TCP store and the others connect, unless torchrun's agent hosts it."""
    url = urlparse(init_method)
    if url.scheme == "file":
        return FileStore(unquote(url.path), -1)  # -1: no rank deletes the file under a slower one
    if url.scheme == "env":
        host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
        if not host or not port.isdigit():
            raise ValueError("init_method env:// needs MASTER_ADDR and MASTER_PORT in the environment")
        address = host, int(port)
    elif url.scheme == "tcp" and url.hostname and url.port:
        address = url.hostname, url.port
    else:
        raise ValueError(f"init_method {init_method!r} is not tcp://HOST:PORT, env:// or file:///PATH")
    if store_holder(init_method) is None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return PrefixStore(f"attempt-{attempt}", connect_store(*address, timeout_s, patience_s))
    return host_store(*address, timeout_s) if rank == 0 else connect_store(*address, timeout_s, patience_s)


def host_store(host: str, port: int, timeout_s: float) -> TCPStore:
    """Listen on `host` alone: left to itself, TCPStore listens on every interface."""
    listener_fd = None
    try:
        family, _, address = resolve(host, port)
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        listener_fd = listener.detach()
    except OSError as error:
        # Two errors are left to TCPStore. A port in use may belong to this process's last store, which
        # multi_tenant reuses. An address that is not local, as behind NAT, needs every interface.
        if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            raise GroupStartupError(f"rank 0 cannot listen on {host}:{port}: {error}") from error
    try:
        return TCPStore(
            host,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener_fd,
        )
    except RuntimeError as error:
        raise GroupStartupError(f"rank 0 cannot listen on {host}:{port}: {error}") from error


def connect_store(host: str, port: int, timeout_s: float, patience_s: float) -> TCPStore:
    """Keep trying for `patience_s`, which is what is left of `timeout_s`."""
    # torch's own retries back off for seconds and overrun the timeout, so probe with a plain socket first.
    deadline = time.monotonic() + patience_s
    pause = 0.001
    while True:
        try:
            with socket.create_connection((host, port), max(0.1, deadline - time.monotonic())) as probe:
                answered = probe.getpeername()[0]
            return TCPStore(answered, port, timeout=timedelta(seconds=timeout_s), wait_for_workers=False)
        except (OSError, RuntimeError) as error:
            if time.monotonic() + pause > deadline:
                raise GroupStartupError(
                    f"rank 0 did not reach the rendezvous within {timeout_s:g} s: "
                    f"no store answers at {host}:{port} ({error})",
                    [0],
                ) from error
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
