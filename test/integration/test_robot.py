"""The robots' websocket, driven by OpenPI's own client."""

import httpx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from mstar.client import MStarClient
from test.support import cosmos3
from test.support.server import Server

KEY, JOINTS = "robot-key", np.linspace(-1, 1, 7)
SEEN = {
    "prompt": "open the drawer",
    "observation/joint_position": JOINTS,
    "observation/gripper_position": np.float32(0.25),
    "seed": 1,
}
ONE_CAMERA = SEEN | {"observation/image": np.asarray(cosmos3.photo(640, 540))}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    small = {"request_defaults": {"resolution_tier": 256}, "limits": {"max_body_bytes": 4_000_000}}
    fields = cosmos3.deployment(cosmos3.checkpoint(), sp=2, model="cosmos3_droid", **small)
    with Server(fields, tmp_path_factory.mktemp("robot"), api_key=KEY) as running:
        yield running


@pytest.fixture
def policy(server):
    client = WebsocketClientPolicy("127.0.0.1", httpx.URL(server.url).port, KEY)
    yield client
    client._ws.close()


def by_http(server, pixels):
    with MStarClient(server.url, api_key=KEY) as client:
        state = {"robot_state": [*JOINTS, 0.25], "seed": 1}
        return client.generate(SEEN["prompt"], images=pixels, output_modalities="action", **state).actions


def test_one_camera_and_three_give_the_actions_of_http(server, policy):
    assert policy.get_server_metadata()["model"] == "cosmos3_droid"
    reply = policy.infer(ONE_CAMERA | {"unread": {"depth": np.zeros((9, 9))}})
    assert (reply["action"].shape, reply["action"].dtype) == ((32, 8), np.float32)
    assert reply["server_timing"]["infer_ms"] > 0
    assert reply["action"].tolist() == by_http(server, ONE_CAMERA["observation/image"])

    wrist, left, right = (
        np.asarray(cosmos3.photo(640, 360).rotate(turn, Image.Resampling.BILINEAR)) for turn in (0, 90, 180)
    )
    halves = [
        F.avg_pool2d(torch.tensor(each).movedim(2, 0).float(), 2).movedim(0, 2).byte()
        for each in (left, right)
    ]
    names = [f"observation/{each}_left" for each in ("wrist_image", "exterior_image_1", "exterior_image_2")]
    history = {
        "observation/joint_position": np.stack([JOINTS + 1, JOINTS]),
        "observation/gripper_position": [[0], [0.25]],
    }
    three = policy.infer(SEEN | history | dict(zip(names, (wrist, left, right), strict=True)))["action"]
    assert (
        three.tolist()
        == by_http(server, np.concatenate([wrist, np.concatenate(halves, 1)]))
        != reply["action"].tolist()
    )


def test_a_killed_rank_delays_one_reply_and_keeps_the_connection(server, policy):
    before = policy.infer(ONE_CAMERA)["action"]
    for wait_for_the_fault in False, True:
        generation = server.health()["generation"]
        server.rank(1).kill()
        if wait_for_the_fault:
            server.wait_for(
                lambda was=generation: (
                    (now := server.health())["status"] != "healthy" or now["generation"] > was
                ),
                "the fault",
            )
        assert np.array_equal(policy.infer(ONE_CAMERA)["action"], before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation/image": np.zeros((3, 540, 640), np.uint8)}, r"observation/image: .*\(3, 540, 640\)"),
        ({"observation/image": np.full((54, 64, 3), 0.5)}, "levels from 0 to 255"),
        ({"observation/joint_position": np.zeros(6)}, "joint_position: it must be 7 numbers"),
        ({"observation/joint_position": np.full(7, 90)}, "radians"),
        ({"observation/joint_position": [[0.0] * 7] * 5000}, "short list"),
        ({"prompt": 3}, "prompt: it must be"),
    ],
)
def test_a_bad_observation_gets_its_cause_and_a_close(policy, change, message):
    with pytest.raises(RuntimeError, match=message):
        policy.infer(ONE_CAMERA | change)
    with pytest.raises(ConnectionClosedError, match="1011"):
        policy._ws.recv(10)


def test_it_has_the_checks_of_http(server, policy):
    with pytest.raises(ConnectionClosedError):
        policy.infer(ONE_CAMERA | {"more": np.zeros(4_000_000, np.uint8)})
    for path in "/", "/v1/realtime/robot/openpi":
        url = server.url.replace("http", "ws") + path
        with pytest.raises(InvalidStatus, match="401"):
            connect(url, additional_headers={"Authorization": "Api-Key wrong"}, proxy=None)
        with connect(url, additional_headers={"Authorization": f"Bearer {KEY}"}, proxy=None) as socket:
            assert b"cosmos3_droid" in socket.recv(10)
    assert "Traceback" not in server.log
