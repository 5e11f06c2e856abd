"""Video-to-video, sound, actions and distilled checkpoints, through real servers."""

import json
import os
import signal
import wave

import numpy as np
import pytest

from test.support import clips, cosmos3, modes
from test.support.job_model import wait_for_job
from test.support.modes import ACTIONS, DISTILLED, MODES, PROMPT, SEED
from test.support.server import Server, run_mstar

MESHES = [(1, 1), (3, 2)]  # the last divides neither the heads nor the tokens
QUICK = {"size": "32x32", "num_frames": 5, "num_inference_steps": 1}


class Editable(Server):
    """One start serves for every mesh."""

    def __init__(self, name, folder, **fields):
        self._file, self._name, self._fields = folder / "deployment.json", name, fields
        self._write(*MESHES[0])
        super().__init__(self._file, folder, "--watch-config")

    def _write(self, tp, sp):
        config = cosmos3.deployment(cosmos3.checkpoint(self._name), tp, sp, max_restarts=100, **self._fields)
        self._file.with_suffix(".new").write_text(json.dumps(config))
        self._file.with_suffix(".new").replace(self._file)

    def use(self, tp, sp):
        self._write(tp, sp)
        is_there = lambda health: (health["status"], health["world_size"]) == ("healthy", tp * sp)  # noqa: E731
        self.wait_for(lambda: is_there(self.health()), f"the mesh {tp}x{sp}")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Editable("plain", tmp_path_factory.mktemp("modes")) as server:
        yield server


def create(server, mode, **changes):
    fields = {
        name: value if isinstance(value, str) else json.dumps(value) for name, value in mode.params.items()
    }
    fields |= {"prompt": PROMPT, "seed": SEED, "generate_sound": "audio" in mode.outputs, **changes}
    reply = server.http.post(
        "/v1/videos", data=fields, files=[("input_reference", each) for each in mode.files]
    )
    assert reply.status_code == 200, reply.text
    return f"/v1/videos/{reply.json()['id']}"


def result_of(server, route):
    job = wait_for_job(server, route)
    assert job["status"] == "completed", job
    return job, server.http.get(f"{route}/content").content


@pytest.mark.parametrize("name", MODES)
def test_each_mode_works_as_a_job(server, name):
    job, content = result_of(server, create(server, mode := MODES[name]))
    expected = modes.expected(mode)
    cosmos3.assert_same_pixels(cosmos3.frames_of(content), expected.frames)
    assert ("npy file has no sound" in job.get("notice", "")) == ("audio" in mode.outputs)
    assert ("action" in job) == (expected.actions is not None)
    if action := job.get("action"):
        np.testing.assert_allclose(action.pop("data"), expected.actions, atol=0.005)
        width, domain = (10, 8) if name == "policy" else (9, 1)
        assert action == {
            "shape": [8, width],
            "dtype": "float32",
            "raw_action_dim": width,
            "domain_id": domain,
        }


def test_the_published_request_gets_the_file_itself(server):
    extras = {"use_resolution_template": False, "use_duration_template": False, "guardrails": True}
    form = {"model": "nvidia/Cosmos3-Nano", "prompt": '{"subjects": ["a robot"]}', "negative_prompt": "blur"}
    form |= QUICK | {
        "fps": 24,
        "guidance_scale": 6.0,
        "max_sequence_length": 4096,
        "flow_shift": 10.0,
        "seed": 123,
    }
    form |= {"extra_params": json.dumps(extras), "generate_sound": "true", "sound_duration": 0.5}
    reply = server.http.post(
        "/v1/videos/sync", data=form, files={"input_reference": MODES["policy"].files[0]}
    )
    assert (reply.status_code, reply.headers["content-type"], reply.headers["x-seed"]) == (
        200,
        "video/mp4",
        "123",
    )
    assert "the guardrail is off" in reply.headers["x-notice"]
    assert clips.sound_of(reply.content)[0].shape[1] == pytest.approx(24000, abs=1024)


def test_a_route_that_gives_only_a_file_refuses_a_request_for_actions(server):
    form, files = MODES["policy"].params | {"prompt": PROMPT}, {"input_reference": MODES["policy"].files[0]}
    reply = server.http.post("/v1/videos/sync", data=form, files=files)
    assert reply.status_code == 400 and "/v1/videos/generations" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "extras", "form"),
    [
        (
            "forward dynamics",
            {"action": ACTIONS.tolist(), "domain_name": "umi"},
            {"size": "101x75", "prompt": " "},
        ),
        ("inverse dynamics", {"raw_action_dim": 9, "domain_name": "av"}, {"prompt": "You drive a car."}),
    ],
)
def test_the_requests_of_nvidias_action_notebooks_run(server, name, extras, form):
    extras |= {"action_mode": name.replace(" ", "_"), "action_chunk_size": 8, "image_size": 256}
    extras |= {"view_point": "ego_view", "guardrails": False}
    form |= {"num_frames": 9, "fps": 10, "num_inference_steps": 2, "guidance_scale": 1.0, "flow_shift": 10.0}
    form |= {"seed": 0, "extra_params": json.dumps(extras), "recipe": "nvidia"}
    reply = server.http.post("/v1/videos", data=form, files={"input_reference": MODES[name].files[0]})
    job, content = result_of(server, f"/v1/videos/{reply.raise_for_status().json()['id']}")
    assert content[4:8] == b"ftyp"
    assert job.get("notice", "").startswith("view_point has no weight") == (not form["prompt"].strip())
    assert job.get("action", {}).get("shape") == ([8, 9] if name == "inverse dynamics" else None)


def test_a_nan_in_a_body_is_named(server):
    body = json.dumps({"prompt": "x", "action": [[0.5, float("nan")]]})
    reply = server.http.post("/v1/videos", content=body)
    assert reply.status_code == 400 and "action has NaN" in reply.json()["error"]["message"]


def test_the_client_covers_the_modes(server, tmp_path):
    def generate(name, mode, *flags):
        (source := tmp_path / "source").write_bytes(b"".join(mode.files))
        flags += (f"--{mode.source}", source) if mode.source else ()
        done = run_mstar(
            "generate",
            PROMPT,
            "-o",
            tmp_path / name,
            "--url",
            server.url,
            "--seed",
            SEED,
            "--steps",
            4,
            *flags,
        )
        assert done.returncode == 0, done.stderr
        return tmp_path / name, modes.expected(mode)

    size, robot = ("--size", "80x48"), ("--chunk", 8, "--param", "resolution_tier=256", "--domain")
    flags = "--frames", 13, "--keep", "last", "--condition-frames", "0,2"
    file, expected = generate("a.npy", MODES["from the end, with a gap"], *size, *flags)
    cosmos3.assert_same_pixels(np.load(file), expected.frames)
    file, expected = generate("a.wav", MODES["sound"], *size, "--frames", 9)
    with wave.open(str(file)) as sound:
        samples = np.frombuffer(sound.readframes(10**6), "<i2").reshape(-1, 2).T / 2**15
    np.testing.assert_allclose(samples, expected.sound, atol=0.002)
    file, expected = generate(
        "a.json", MODES["policy"], *robot, "droid_lerobot", "--param", "view_point=wrist_view"
    )
    np.testing.assert_allclose(json.loads(file.read_text()), expected.actions, atol=0.005)
    (rows := tmp_path / "rows.json").write_text(json.dumps(ACTIONS.tolist()))
    file, expected = generate("b.npy", MODES["forward dynamics"], *robot, "droid_lerobot", "--actions", rows)
    cosmos3.assert_same_pixels(np.load(file), expected.frames)
    flags = "--action-mode", "inverse_dynamics", "--fps", 10, "--save-actions", rows
    _, expected = generate("b.mp4", MODES["inverse dynamics"], *robot, "av", *flags)
    np.testing.assert_allclose(json.loads(rows.read_text()), expected.actions, atol=0.005)


def test_a_policy_overtakes_long_videos(server):
    long = {"size": "256x256", "num_frames": 33, "num_inference_steps": 200}
    routes = [create(server, MODES["video-to-video"], **long) for _ in range(3)]
    server.wait_for(lambda: server.http.get(routes[0]).json()["progress"], "the first video to begin")
    modes.assert_matches(modes.ask(server, MODES["policy"]), MODES["policy"])
    assert [server.http.get(each).json()["completed_at"] for each in routes] == [None] * 3
    for route in routes:
        server.http.delete(route)


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_each_mode_matches_diffusers(server, mesh, subtests):
    server.use(*mesh)
    for name, mode in MODES.items():
        with subtests.test(name):
            modes.assert_matches(modes.ask(server, mode), mode)


def test_all_three_streams_outlive_a_killed_rank(server):
    server.use(*MESHES[-1])
    fields = {"num_inference_steps": 40, "generate_sound": True, "output_format": "mp4"}
    calm, undisturbed = result_of(server, create(server, MODES["policy"], **fields))
    route = create(server, MODES["policy"], **fields)
    server.wait_for(lambda: server.http.get(route).json()["progress"] >= 10, "some steps")
    os.kill(server.pids()[-1], signal.SIGKILL)
    job, content = result_of(server, route)
    assert (job["restarts"], job["action"]) == (1, calm["action"])
    np.testing.assert_equal(clips.sound_of(content), clips.sound_of(undisturbed))


def test_a_distilled_checkpoint_matches_the_modular_pipeline(tmp_path, subtests):
    with Editable("distilled", tmp_path) as server:
        for mesh in MESHES:
            server.use(*mesh)
            for name, mode in DISTILLED.items():
                with subtests.test(f"{name} on {mesh}"):
                    modes.assert_matches(modes.ask(server, mode), mode)
        _, content = result_of(server, create(server, mode))
        cosmos3.assert_same_pixels(cosmos3.frames_of(content), modes.expected(mode).frames)
