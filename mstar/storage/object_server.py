"""The object store over the network, for the ranks of other hosts.

It has a socket and a thread of its own, so a snapshot delays neither the probes nor the next step's order.
"""

import contextlib
import errno
import threading
from collections.abc import Iterator

import zmq
from msgspec import DecodeError, Struct, msgpack

from mstar.addresses import with_port
from mstar.protocol.hosts import ObjectAccess
from mstar.storage.objects import ObjectFolder

PIECE_BYTES = 4 * 2**20


class Piece(Struct):
    """Comes with the bytes to write, or else asks for `wanted` bytes."""

    name: str
    offset: int
    wanted: int = 0


class ObjectServer:
    """Serves objects to other hosts. Only a client that has been told its public key can connect."""

    def __init__(self, folder: ObjectFolder) -> None:
        self._folder = folder
        self._context = zmq.Context()

    def start(self, address: str, *, ipv6: bool) -> ObjectAccess:
        public, secret = zmq.curve_keypair()
        socket = self._context.socket(zmq.REP)
        socket.linger, socket.ipv6, socket.maxmsgsize = 0, ipv6, 2 * PIECE_BYTES
        socket.curve_secretkey, socket.curve_server = secret, True
        try:
            socket.bind(f"tcp://{with_port(address, 0)}")
        except zmq.ZMQError:
            socket.close()
            raise
        port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        threading.Thread(target=self._serve, args=(socket,), name="objects", daemon=True).start()
        return ObjectAccess(port, public.decode())

    def close(self) -> None:
        self._context.term()

    def _serve(self, socket: zmq.Socket[bytes]) -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                frames = socket.recv_multipart(copy=False)
                failure, data = None, bytearray()
                try:
                    data = self._answer(msgpack.decode(frames[0].buffer, type=Piece), frames[-1].buffer)
                except (OSError, DecodeError) as error:
                    failure = getattr(error, "errno", None), getattr(error, "strerror", None) or str(error)
                # With a copy, which CURVE makes anyway. Without, pyzmq starts three threads of its own.
                socket.send_multipart([msgpack.encode(failure), data])

    def _answer(self, piece: Piece, data: memoryview) -> bytearray:
        out = bytearray(min(piece.wanted, PIECE_BYTES))
        if out:
            self._folder.read_into(piece.name, memoryview(out), piece.offset)
        else:
            self._folder.write(piece.name, data, piece.offset)
        return out


class RemoteObjects:
    def __init__(self, access: ObjectAccess, timeout_s: float) -> None:
        self._access = access
        self._timeout_s = timeout_s
        self._context = zmq.Context()

    def write(self, name: str, data: memoryview) -> None:
        with self._connect() as socket:
            for offset in range(0, len(data), PIECE_BYTES):
                self._ask(socket, Piece(name, offset), data[offset : offset + PIECE_BYTES])

    def read_into(self, name: str, out: memoryview) -> None:
        with self._connect() as socket:
            for offset in range(0, len(out), PIECE_BYTES):
                part = out[offset : offset + PIECE_BYTES]
                part[:] = self._ask(socket, Piece(name, offset, len(part)), memoryview(b""))

    @contextlib.contextmanager
    def _connect(self) -> Iterator[zmq.Socket[bytes]]:
        """A connection for each transfer, since threads cannot share a socket."""
        with self._context.socket(zmq.REQ) as socket:
            socket.linger, socket.ipv6 = 0, ":" in self._access.address
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = self._access.key.encode()
            socket.connect(f"tcp://{with_port(self._access.address, self._access.port)}")
            yield socket

    def _ask(self, socket: zmq.Socket[bytes], piece: Piece, data: memoryview) -> memoryview:
        socket.send_multipart([msgpack.encode(piece), data], copy=False)
        if not socket.poll(int(1000 * self._timeout_s)):
            where = with_port(self._access.address, self._access.port)
            message = f"host 0's object store at {where} did not answer within {self._timeout_s:g} s"
            raise TimeoutError(errno.ETIMEDOUT, message)
        status, answer = socket.recv_multipart(copy=False)
        if failure := msgpack.decode(status.buffer):
            raise OSError(*failure)
        return answer.buffer
