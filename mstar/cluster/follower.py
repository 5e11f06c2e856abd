"""A host other than 0: it runs its block of ranks for the leader."""

import asyncio
import logging
import uuid

import zmq
import zmq.asyncio
from msgspec import msgpack, structs
from zmq.utils.monitor import parse_monitor_message

from mstar.addresses import resolve, with_port
from mstar.cluster.channel import BEAT_S, ControlEndpoint, open_socket
from mstar.cluster.clock import REMINDER_S
from mstar.cluster.errors import Fatal
from mstar.cluster.host_process import HostProcess
from mstar.cluster.local import LocalHost
from mstar.cluster.machine import address_towards
from mstar.config import DeploymentConfig
from mstar.mesh import name_ranks
from mstar.protocol import hosts

log = logging.getLogger("mstar.hosts")

REFUSALS_TO_WARN = 3


class Follower(HostProcess):
    """A host other than the leader. It reports the leader's health for as long as it hears from it."""

    def __init__(self, config: DeploymentConfig, local: LocalHost, endpoint: ControlEndpoint) -> None:
        super().__init__(config, local)
        self.endpoint = endpoint
        self._process = uuid.uuid4().hex
        self._health = hosts.Health("starting", False, 0, config.world_size, 0, "this host is starting")
        self._obstacle = ""
        self._socket: zmq.asyncio.Socket | None = None
        self._heard_at: float | None = None  # None until the leader has admitted this host
        self._is_cut = False
        self._shutdown: hosts.Shutdown | None = None
        self._host_failure: hosts.HostFailed | None = None
        self._context = zmq.asyncio.Context()

    def current_health(self) -> hosts.Health:
        return self._health

    def is_drained(self) -> bool:
        return self._heard_at is None  # until then its ranks serve the leader's drain

    async def work(self) -> None:
        self.keep_running(self._relay(), "the relay to the leader")
        timeout_s = self.config.startup_timeout_s
        if not await self.clock.until(lambda: self.local.prepared or self._host_failure, timeout_s):
            raise Fatal(f"this host did not find its devices and the checkpoint within {timeout_s:g} s")
        while not self._host_failure:
            await self._follow()
            if self._shutdown:
                if self._shutdown.exit_code:
                    raise Fatal("the leader has stopped", self._shutdown.message, self._shutdown.exit_code)
                return
            log.warning("lost the leader at %s; ending this host's ranks to join again", self.endpoint)
            self._wait_as("recovering")
            if survivors := await self.local.end_ranks(self.local.ranks):
                raise Fatal(f"{name_ranks(survivors)} survived SIGKILL on this host")
        raise Fatal.of_host(self._host_failure)

    def notify_shutdown(self) -> None:
        self._context.destroy(linger=500)

    async def _follow(self) -> None:
        """One connection to the leader, from the first attempt until it is lost."""
        self._wait_as(self._health.status)
        self._is_cut = False
        connection = asyncio.create_task(self._connect())
        try:
            await self._wait_for_admission(connection)
            log.info("joined the leader at %s as host %d", self.endpoint, self.local.index)
            while not await self.clock.until(lambda: self._is_over() or connection.done(), BEAT_S):
                self._send(hosts.AskToDrain() if self.draining else hosts.Beat())
            if connection.done():
                connection.result()
        finally:
            connection.cancel()
            await asyncio.wait([connection])
            self._heard_at = None

    async def _wait_for_admission(self, connection: asyncio.Task[None]) -> None:
        deadline = self.clock.now() + self.config.startup_timeout_s
        while not await self.clock.until(
            lambda: self._heard_at is not None or self._shutdown or connection.done(),
            min(REMINDER_S, deadline - self.clock.now()),
        ):
            waited = f"host 0, the leader at {self.endpoint} (--master-addr, --master-port), {self._obstacle}"
            if self.clock.now() >= deadline:
                raise Fatal("the leader did not answer", f"{waited}; gave up after startup_timeout_s")
            log.warning("still waiting: %s", waited)

    def _is_over(self) -> bool:
        is_silent = self.clock.now() - (self._heard_at or 0) > self.config.heartbeat_timeout_s
        return bool(self._is_cut or is_silent or self._shutdown or self._host_failure)

    async def _connect(self) -> None:
        leader = await self._resolve_leader()
        self._obstacle = f"does not answer at {leader}"
        self._socket = channel = open_socket(self._context, self.endpoint.token, is_leader=False)
        channel.ipv6 = ":" in leader
        monitor = channel.get_monitor_socket()
        try:
            channel.connect(f"tcp://{with_port(leader, self.endpoint.port)}")
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_connection(monitor))
                decoder = msgpack.Decoder(hosts.ToFollower)
                while True:
                    self._handle(decoder.decode(await channel.recv()))
        finally:
            self._socket = None
            channel.disable_monitor()
            monitor.close(linger=0)
            channel.close(linger=200)

    async def _resolve_leader(self) -> str:
        """In Kubernetes the name resolves only once the leader's pod exists."""
        while True:
            try:
                leader = str((await asyncio.to_thread(resolve, self.endpoint.leader)).sockaddr[0])
                self.local.address, self.local.leader_address = address_towards(leader), leader
            except OSError as error:
                self._obstacle = f"cannot be found ({error})"
                await asyncio.sleep(1)
            else:
                return leader

    async def _watch_connection(self, monitor: zmq.asyncio.Socket) -> None:
        failed_handshakes = 0
        while True:
            event = parse_monitor_message(await monitor.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED and self._heard_at is None:
                assert self.local.prepared
                self._send(
                    hosts.Join(self.local.index, self._process, self.local.address, self.local.prepared)
                )
            elif event == zmq.EVENT_DISCONNECTED and self._heard_at is not None:
                await asyncio.sleep(BEAT_S)  # the leader's Shutdown may be still unread
                self._is_cut = True
                self.clock.notify()
            elif event in (zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL):
                failed_handshakes += 1
                self._obstacle = "refuses the handshake: MSTAR_CLUSTER_TOKEN must be the same on every host"
                if failed_handshakes == REFUSALS_TO_WARN:
                    log.warning("the leader at %s %s", self.endpoint, self._obstacle)

    def _handle(self, message: hosts.ToFollower) -> None:
        is_first = self._heard_at is None
        self._heard_at = self.clock.now()
        match message:
            case hosts.Beat():
                self._health = message.health or self._health
            case hosts.Dropped():
                self._is_cut = True
            case hosts.Shutdown():
                self._shutdown = message
            case _:
                self.local.send(message)
        if is_first or self._is_over():
            self.clock.notify()

    async def _relay(self) -> None:
        while True:
            event = await self.local.events.get()
            if self._heard_at is not None:
                self._send(event)
            if isinstance(event, hosts.HostFailed):
                self._host_failure = event
                self.clock.notify()

    def _send(self, message: hosts.ToLeader) -> None:
        if self._socket:
            self._socket.send(msgpack.encode(message))

    def _wait_as(self, status: hosts.Status) -> None:
        reason = f"host {self.local.index} waits for host 0, the leader at {self.endpoint}"
        self._health = structs.replace(
            self._health, status=status, groups_ready=False, ranks_ready=0, reason=reason
        )
