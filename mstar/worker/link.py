"""A rank's connection to its host."""

import threading
import time
from collections.abc import Callable

import zmq
from msgspec import msgpack

from mstar.protocol.ranks import FromRank, Heartbeat, Hello, Order, Report
from mstar.protocol.template import RunPaths, routing_id


class Link:
    """Orders arrive on the main thread. Any thread may report, and reports keep their order."""

    def __init__(self, paths: RunPaths, generation: int, rank: int, beat_s: float) -> None:
        self._sender = generation, rank
        self._beat_s = beat_s
        self._decoder = msgpack.Decoder(Order)
        self._context = zmq.Context()
        self._orders, self._reports = self._context.socket(zmq.DEALER), self._context.socket(zmq.DEALER)
        self._orders.routing_id = routing_id(generation, rank)
        for each in (self._orders, self._reports):
            each.hwm = 0
            each.connect(paths.socket)
        self._reporting = threading.Lock()
        self.ticks = 0

    def say_hello(self, hello: Hello) -> None:
        # On the orders' socket: once the host has read this, it can send here.
        self._orders.send(msgpack.encode(FromRank(*self._sender, hello)))

    def next_order(self) -> Order | None:
        """None when a heartbeat's time has passed without one."""
        self.ticks += 1
        if not self._orders.poll(int(1000 * self._beat_s)):
            return None
        order: Order = self._decoder.decode(self._orders.recv(copy=False).buffer)
        return order

    def report(self, report: Report) -> None:
        message = msgpack.encode(FromRank(*self._sender, report))
        with self._reporting:
            self._reports.send(message)

    def start_heartbeats(self, take: Callable[[], Heartbeat]) -> None:
        def beat() -> None:
            while True:
                self.report(take())
                time.sleep(self._beat_s)

        threading.Thread(target=beat, name="heartbeat", daemon=True).start()
