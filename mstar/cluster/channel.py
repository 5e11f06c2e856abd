"""The control channel between hosts: ZeroMQ over TCP, encrypted with keys made from the shared token."""

import hashlib
from dataclasses import dataclass, field

import zmq
import zmq.asyncio
from zmq.utils import z85

from mstar.addresses import with_port

BEAT_S = 0.25


@dataclass(frozen=True)
class ControlEndpoint:
    """Where host 0 listens for the other hosts, and the token that lets them in."""

    leader: str
    port: int
    token: str = field(repr=False)

    def __str__(self) -> str:
        return with_port(self.leader, self.port)


def open_socket(context: zmq.asyncio.Context, token: str, *, is_leader: bool) -> zmq.asyncio.Socket:
    """A CURVE handshake needs the leader's public key, which is never sent: only the token gives it."""
    seed = hashlib.scrypt(
        token.encode(errors="surrogateescape"), salt=b"mstar cluster", n=2**14, r=8, p=1, dklen=32
    )
    leader_secret = z85.encode(seed)
    socket = context.socket(zmq.ROUTER if is_leader else zmq.DEALER)
    socket.hwm = 0
    if is_leader:
        socket.curve_secretkey = leader_secret
        socket.curve_server = True
        socket.router_mandatory = True  # a send to a follower that has gone then raises
    else:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = zmq.curve_public(leader_secret)
    return socket
