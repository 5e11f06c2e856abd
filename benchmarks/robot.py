"""What a robot's websocket adds to the model's own steps, on the tiny Cosmos3 as the DROID policy.

The steps' time is that of the nodes, whose first step fits the pictures to the canvas.
"""

import json
import tempfile
import time

import httpx
import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from benchmarks.report import Row, main
from test.support import cosmos3
from test.support.server import Server

ROUNDS, BUDGET_MS = 30, 10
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


def run(device: str) -> list[Row]:
    small = {"request_defaults": {"resolution_tier": 256}, "device": device}
    fields = cosmos3.deployment(cosmos3.checkpoint(), model="cosmos3_droid", **small)
    with tempfile.TemporaryDirectory() as scratch, Server(fields, scratch, "--log-format=json") as server:
        policy = WebsocketClientPolicy("127.0.0.1", httpx.URL(server.url).port)

        def beyond_the_steps_ms(observation: dict[str, object]) -> list[float]:
            lines, began = server.log.count("node_seconds"), time.perf_counter()
            in_server_ms = policy.infer(observation)["server_timing"]["infer_ms"]
            in_all_ms = 1000 * (time.perf_counter() - began)
            server.wait_for(lambda: server.log.count("node_seconds") > lines, "its line in the log")
            steps_ms = 1000 * sum(json.loads(server.log.splitlines()[-1])["node_seconds"].values())
            return [in_server_ms - steps_ms, in_all_ms - steps_ms]

        return [
            Row(f"beyond its steps, {name}, {where}, against a limit", BUDGET_MS, milliseconds, "ms", 1)
            for name, pictures in CAMERAS.items()
            for where, milliseconds in zip(
                ("in the server", "with the client and the socket"),
                np.median([beyond_the_steps_ms(STATE | pictures) for _ in range(ROUNDS)], 0),
                strict=True,
            )
        ]


if __name__ == "__main__":
    main(run, __doc__)
