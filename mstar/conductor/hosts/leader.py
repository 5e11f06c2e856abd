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

from mstar.conductor.clock import Clock
from mstar.conductor.errors import Fatal
from mstar.conductor.hosts.channel import BEAT_S, Cluster, open_socket
from mstar.conductor.hosts.machine import LOOPBACK, with_port
from mstar.protocol import hosts

log = logging.getLogger("mstar.hosts")

FAREWELL_MS = 1000


@dataclass
class Joined:
    connection: bytes
    join: hosts.Join
    heard_at: float


class LeaderLink:
    """Knows which followers are there, and passes messages to and from them."""

    def __init__(self, cluster: Cluster, host_count: int, clock: Clock, silence_s: float) -> None:
        self.followers: dict[int, Joined] = {}
        self.on_event: Callable[[int, hosts.HostEvent | hosts.AskToDrain], None] = lambda host, event: None
        self.on_lost: Callable[[int, str], None] = lambda host, how: None
        self.farewell: hosts.Shutdown | None = None  # for those that join too late
        self._host_count = host_count
        self._clock = clock
        self._silence_s = silence_s
        self._context = zmq.asyncio.Context()
        self._socket = open_socket(self._context, cluster.token, is_leader=True)
        address = _listening_address(cluster.leader)
        self._socket.ipv6 = ":" in address or (address == "*" and socket.has_dualstack_ipv6())
        try:
            self._socket.bind(f"tcp://{with_port(address, cluster.port)}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            flag = "--master-port" if error.errno == zmq.EADDRINUSE else "--master-addr"
            raise Fatal(
                f"{flag}: host 0 cannot listen on {cluster}: {zmq.strerror(error.errno or 0)}"
            ) from None

    async def run(self, health: Callable[[], hosts.Health]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read(), name="the reader of the followers")
            while True:
                beat = hosts.Beat(health())
                for host in list(self.followers):
                    if self.silent_for(host) > self._silence_s:
                        self._lose(host, f"has been silent for {self._silence_s:g} s")
                    self.send(host, beat)
                await asyncio.sleep(BEAT_S)

    def silent_for(self, host: int) -> float:
        return self._clock.now() - self.followers[host].heard_at if host in self.followers else 0.0

    def send(self, host: int, message: hosts.ToFollower) -> None:
        if host in self.followers and not self._send(self.followers[host].connection, message):
            self._lose(host, "has closed its connection")

    def dismiss(self, host: int, farewell: hosts.Shutdown) -> None:
        self._send(self.followers.pop(host).connection, farewell)

    def close(self) -> None:
        self._socket.close(linger=FAREWELL_MS)
        self._context.term()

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
                (host for host, each in self.followers.items() if each.connection == connection), None
            )
            if host is not None:
                self.followers[host].heard_at = self._clock.now()
                if not isinstance(message, hosts.Beat | hosts.Join):
                    self.on_event(host, message)
            elif self.farewell:
                self._send(connection, self.farewell)
            elif isinstance(message, hosts.Join):
                self._admit(connection, message)
            elif isinstance(message, hosts.Beat):
                self._send(connection, hosts.Dropped())

    def _admit(self, connection: bytes, join: hosts.Join) -> None:
        self.send(join.host, hosts.Beat())  # shows whether an earlier holder of this place is still there
        holder = self.followers.get(join.host)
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
        self.followers[join.host] = Joined(connection, join, self._clock.now())
        self.send(join.host, hosts.Beat())
        self._clock.notify()

    def _lose(self, host: int, how: str) -> None:
        del self.followers[host]
        self.on_lost(host, how)
        self._clock.notify()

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
