"""Host 0's end of the control channel."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass

import zmq
import zmq.asyncio
from msgspec import DecodeError, msgpack

from mstar.addresses import with_port
from mstar.cluster.channel import BEAT_S, ControlEndpoint, open_socket
from mstar.cluster.clock import Clock
from mstar.cluster.errors import Fatal
from mstar.cluster.machine import LOOPBACK
from mstar.protocol import hosts
from mstar.storage.object_server import ObjectServer
from mstar.storage.objects import ObjectFolder

log = logging.getLogger("mstar.hosts")

LINGER_MS = 1000


@dataclass
class Connection:
    routing_id: bytes
    join: hosts.Join
    heard_at: float


@dataclass(frozen=True)
class FollowerJoined:
    join: hosts.Join


@dataclass(frozen=True)
class FollowerSaid:
    host: int
    message: hosts.HostEvent | hosts.AskToDrain


@dataclass(frozen=True)
class HostLost:
    host: int
    how: str  # continues the sentence "host 1 ..."


class LeaderLink:
    """Knows which followers are connected, and passes messages to and from them."""

    def __init__(
        self,
        endpoint: ControlEndpoint,
        host_count: int,
        clock: Clock,
        silence_s: float,
        objects: ObjectFolder,
    ) -> None:
        self.object_access: hosts.ObjectAccess | None = None  # once it listens
        self.events: asyncio.Queue[FollowerJoined | FollowerSaid | HostLost] = asyncio.Queue()
        self._followers: dict[int, Connection] = {}
        self._shutdown: hosts.Shutdown | None = None  # for those that join too late
        self._endpoint = endpoint
        self._host_count = host_count
        self._clock = clock
        self._silence_s = silence_s
        self._context = zmq.asyncio.Context()
        self._socket = open_socket(self._context, endpoint.token, is_leader=True)
        self._object_server = ObjectServer(objects)

    async def run(self, health: Callable[[], hosts.Health]) -> None:
        """Listen, and send the followers a heartbeat that carries the server's health."""
        self._listen()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read(), name="the reader of the followers")
            while True:
                beat = hosts.Beat(health())
                for host in list(self._followers):
                    if self.silent_for(host) > self._silence_s:
                        self._lose(host, f"has been silent for {self._silence_s:g} s")
                    self.send(host, beat)
                await asyncio.sleep(BEAT_S)

    def silent_for(self, host: int) -> float:
        return self._clock.now() - self._followers[host].heard_at if host in self._followers else 0.0

    def send(self, host: int, message: hosts.ToFollower) -> None:
        if host in self._followers and not self._send(self._followers[host].routing_id, message):
            self._lose(host, "has closed its connection")

    def dismiss(self, host: int, shutdown: hosts.Shutdown) -> None:
        if follower := self._followers.pop(host, None):
            self._send(follower.routing_id, shutdown)

    def dismiss_all(self, shutdown: hosts.Shutdown) -> None:
        self._shutdown = shutdown
        for host in list(self._followers):
            self.dismiss(host, shutdown)

    def close(self) -> None:
        self._socket.close(linger=LINGER_MS)
        self._context.term()
        self._object_server.close()

    def _listen(self) -> None:
        address = _listening_address(self._endpoint.leader)
        self._socket.ipv6 = ":" in address or (address == "*" and socket.has_dualstack_ipv6())
        try:
            self._socket.bind(f"tcp://{with_port(address, self._endpoint.port)}")
            self.object_access = self._object_server.start(address, ipv6=bool(self._socket.ipv6))
        except zmq.ZMQError as error:
            flag = "--master-port" if error.errno == zmq.EADDRINUSE else "--master-addr"
            why = zmq.strerror(error.errno or 0)
            raise Fatal(f"{flag}: host 0 cannot listen on {self._endpoint}: {why}") from None

    async def _read(self) -> None:
        decoder = msgpack.Decoder(hosts.ToLeader)
        while True:
            connection, *frames = await self._socket.recv_multipart()
            try:
                message = decoder.decode(frames[-1])
            except DecodeError:
                self._send(connection, hosts.Shutdown(2, "the hosts differ in mstar version"))
                continue
            host = next(
                (host for host, each in self._followers.items() if each.routing_id == connection), None
            )
            if host is not None:
                self._followers[host].heard_at = self._clock.now()
                if not isinstance(message, hosts.Beat | hosts.Join):
                    self.events.put_nowait(FollowerSaid(host, message))
            elif self._shutdown:
                self._send(connection, self._shutdown)
            elif isinstance(message, hosts.Join):
                self._admit(connection, message)
            elif isinstance(message, hosts.Beat):
                self._send(connection, hosts.Dropped())

    def _admit(self, connection: bytes, join: hosts.Join) -> None:
        self.send(join.host, hosts.Beat())  # shows whether an earlier holder of this number is still there
        holder = self._followers.get(join.host)
        refusal = None
        if not 0 < join.host < self._host_count:
            refusal = f"the hosts differ in --nnodes: host 0 has {self._host_count}, too few for this one"
        elif holder and holder.join.process != join.process and self.silent_for(join.host) < 8 * BEAT_S:
            refusal = f"--node-rank {join.host} is already taken by {holder.join.prepared.name}"
        if refusal:
            log.warning("turned %s away: %s", join.prepared.name, refusal)
            self._send(connection, hosts.Shutdown(2, refusal))
            return
        if holder:
            self._lose(join.host, "has lost its connection")
        log.info("host %d (%s at %s) has joined", join.host, join.prepared.name, join.address)
        self._followers[join.host] = Connection(connection, join, self._clock.now())
        self.events.put_nowait(FollowerJoined(join))
        self.send(join.host, hosts.Beat())

    def _lose(self, host: int, how: str) -> None:
        del self._followers[host]
        self.events.put_nowait(HostLost(host, how))

    def _send(self, connection: bytes, message: hosts.ToFollower) -> bool:
        # With no high-water mark a send never waits, so its future is done on return.
        sent = self._socket.send_multipart([connection, msgpack.encode(message)], zmq.DONTWAIT)
        return asyncio.ensure_future(sent).exception() is None


def _listening_address(leader: str) -> str:
    """A name may resolve to loopback on its own machine, or to nothing yet, so it means every interface."""
    try:
        return str(ipaddress.ip_address(leader))
    except ValueError:
        return LOOPBACK if leader == "localhost" else "*"
