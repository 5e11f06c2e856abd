"""What a robot's websocket adds to the model's own steps, on the tiny Cosmos3 as the DROID policy.

The steps' time is that of the nodes, whose first step fits the pictures to the canvas. OpenPI's client takes
its own time to pack and mask the pictures, which is measured against a server that answers at once.
"""

import contextlib
import json
import tempfile
import threading
import time
from collections.abc import Iterator

import httpx
import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from benchmarks.report import Row, main
from test.support import cosmos3
from test.support.server import Server

ROUNDS, BUDGET_MS = 100, 10
STATE = {
    "prompt": "open the drawer",
    "observation/joint_position": np.zeros(7),
    "observation/gripper_position": 0,
}
VIEWS = ("wrist_image", "exterior_image_1", "exterior_image_2")
CAMERAS = {
    "one camera of 640x540": {"observation/image": np.asarray(cosmos3.photo(640, 540))},
    "three cameras of 640x360": {
        f"observation/{each}_left": np.asarray(cosmos3.photo(640, 360)) for each in VIEWS
    },
}


@contextlib.contextmanager
def empty_policy() -> Iterator[WebsocketClientPolicy]:
    def answer(socket: ServerConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                socket.send(b"\x80")  # an empty map
                socket.recv()

    with serve(answer, "127.0.0.1", 0, compression=None, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield WebsocketClientPolicy("127.0.0.1", server.socket.getsockname()[1])


def run(device: str) -> list[Row]:
    small = {"request_defaults": {"resolution_tier": 256}, "device": device}
    fields = cosmos3.deployment(cosmos3.checkpoint(), model="cosmos3_droid", **small)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server(fields, scratch, "--log-format=json") as server,
        empty_policy() as empty,
    ):
        policy = WebsocketClientPolicy("127.0.0.1", httpx.URL(server.url).port)

        def one_round_ms(observation: dict[str, object]) -> list[float]:
            lines, began = server.log.count("node_seconds"), time.perf_counter()
            in_server_ms = policy.infer(observation)["server_timing"]["infer_ms"]
            in_all_ms = 1000 * (time.perf_counter() - began)
            server.wait_for(lambda: server.log.count("node_seconds") > lines, "its line in the log")
            steps_ms = 1000 * sum(json.loads(server.log.splitlines()[-1])["node_seconds"].values())
            began = time.perf_counter()
            empty.infer(observation)
            return [in_server_ms - steps_ms, in_all_ms - steps_ms, 1000 * (time.perf_counter() - began)]

        rows = []
        for name, pictures in CAMERAS.items():
            in_server, in_all, least = np.median([one_round_ms(STATE | pictures) for _ in range(ROUNDS)], 0)
            rows += [
                Row(f"{name}: in the server, against a limit", BUDGET_MS, in_server, "ms", 1),
                Row(f"{name}: at the client, against an empty server", least, in_all, "ms"),
                Row(f"{name}: the difference, against a limit", BUDGET_MS, in_all - least, "ms", 1),
            ]
        return rows


if __name__ == "__main__":
    main(run, __doc__)
