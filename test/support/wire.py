"""Clients that write HTTP by hand, to a test's own server."""

import contextlib
import http.client
import socket

import httpx

from mstar.server.process import raise_descriptor_limit
from test.support.server import MSTAR

FORM = "multipart/form-data; boundary=edge"


def with_descriptors(count):
    """As `Server`'s command. It sets the hard limit too."""
    return ["sh", "-c", f'ulimit -n {count} && exec "$@"', "sh", *MSTAR]


def connect(server, first_bytes=b""):
    client = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 120)
    client.sendall(first_bytes)
    return client


@contextlib.contextmanager
def crowd(server, count, first_bytes=b""):
    """Connections that send this much, and then nothing."""
    raise_descriptor_limit()
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(server, first_bytes)) for _ in range(count)]


def head(route, length, content_type="application/json", *more):
    """Of a POST. With no length it is chunked."""
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    lines = [f"POST {route} HTTP/1.1", "Host: localhost", f"Content-Type: {content_type}", framing, *more]
    return "\r\n".join([*lines, "", ""]).encode()


def reply_to(client):
    with contextlib.closing(http.client.HTTPResponse(client)) as reply:
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def post(server, route, body, content_type="application/json"):
    """Like most clients, it reads nothing until it has sent all."""
    with connect(server, head(route, len(body), content_type)) as client:
        client.sendall(body)
        return reply_to(client)


def form(*parts):
    """A body of the type `FORM`, from pairs of a name and a value. Bytes are a file."""
    pieces = []
    for name, value in parts:
        file, data = ('; filename="a"', value) if isinstance(value, bytes) else ("", str(value).encode())
        pieces += [
            f'--edge\r\nContent-Disposition: form-data; name="{name}"{file}\r\n\r\n'.encode(),
            data,
            b"\r\n",
        ]
    return b"".join([*pieces, b"--edge--\r\n"])
