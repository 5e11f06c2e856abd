"""Clients against one real server: the openai package, M*'s form route, and our own two."""

import base64
import io
import json
import signal
import subprocess
from pathlib import Path

import av
import numpy as np
import openai
import psutil
import pytest

from mstar import MStarClient, MStarError
from test.support.cosmos3 import assert_same_pixels, checkpoint, encoded, frames_of, photo, reference
from test.support.ranks import held_port
from test.support.server import MSTAR, Server, environment, run_mstar

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")

KEY = "a-key-for-tests"
DEFAULTS = {"size": "128x96", "num_inference_steps": 4}  # of the tiny configs
LONG = {"size": "256x256", "num_frames": 65, "num_inference_steps": 200}  # far longer than its test


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The tiny model from an empty cache, with a guardrail that blacks out a corner."""
    folder = tmp_path_factory.mktemp("server")
    flags = "--set", "model_kwargs.guardrail_checker=test.support.cosmos3:Checker"
    env = {"MSTAR_CACHE_DIR": str(folder / "cache")}
    with Server("cosmos3_tiny_tp2", folder, *flags, env=env, api_key=KEY, command=MSTAR) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def expected(prompt, **fields):
    frames = reference(checkpoint(), prompt, recipe="nvidia", **DEFAULTS | fields)
    frames[:, :8, :8] = 0
    return frames


def played(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def generate(server, *arguments):
    return run_mstar("generate", *arguments, "--url", server.url, env={"MSTAR_API_KEY": KEY})


def test_the_log_says_that_the_pictures_are_noise(server):
    assert "pictures are noise" in server.log


def test_openai_lists_the_model_and_generates_images(client):
    [model] = client.models.list()
    images = client.images.generate(
        model=model.id, prompt="a fox", n=2, size="64x48", response_format="b64_json", extra_body={"seed": 5}
    )
    assert [image.seed for image in images.data] == [5, 6]
    ours = frames_of(base64.b64decode(images.data[1].b64_json))
    assert_same_pixels(ours, expected("a fox", seed=6, size="64x48"))


@pytest.mark.parametrize(
    ("arguments", "param", "code"),
    [
        ({"prompt": "a fox", "size": "100x100"}, "size", None),
        ({"prompt": "a fox", "style": "vivid"}, "style", "unsupported_parameter"),
        ({"prompt": "a fox", "extra_body": {"guidance": 3}}, "guidance", "unknown_parameter"),
        ({"prompt": "a forbidden fox"}, "prompt", "content_policy_violation"),
    ],
)
def test_openai_gets_a_bad_request_by_name(server, client, arguments, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        client.images.generate(**arguments)
    assert caught.value.param == param and code in (None, caught.value.code)
    assert (server.health()["status"], server.health()["generation"]) == ("healthy", 0)


def test_openai_makes_fetches_lists_and_deletes_a_video(client):
    video = client.videos.create_and_poll(prompt="a fox", seconds="4", size="64x64", poll_interval_ms=20)
    assert (video.status, video.progress, video.seconds, video.size) == ("completed", 100, "4", "64x64")
    assert played(client.videos.download_content(video.id).read()).shape == (97, 64, 64, 3)
    assert video.id in [each.id for each in client.videos.list()]
    assert client.videos.delete(video.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(video.id)


def test_openai_uploads_a_first_frame(client):
    upload = "photo.png", encoded(photo()), "image/png"
    fields = {"seed": 4, "output_format": "npy", "num_frames": 5}
    video = client.videos.create_and_poll(
        prompt="a fox", input_reference=upload, extra_body=fields, poll_interval_ms=20
    )
    ours = frames_of(client.videos.download_content(video.id).read())
    assert_same_pixels(ours, expected("a fox", seed=4, num_frames=5, image=photo()))


def test_a_job_whose_frames_are_blocked_fails_and_gives_nothing(client):
    video = client.videos.create_and_poll(prompt="a fox", size="48x48", poll_interval_ms=20)
    assert (video.status, video.error.code) == ("failed", "content_policy_violation")
    with pytest.raises(openai.APIStatusError):
        client.videos.download_content(video.id)


def test_m_stars_form_route_streams_a_video_from_an_image(server):
    kwargs = {
        "seed": 8,
        "width": 80,
        "height": 64,
        "num_frames": 5,
        "output_format": "npy",
        "use_system_prompt": False,
    }
    form = {"text": "a fox", "input_modalities": "image,text", "output_modalities": "video"}
    reply = server.http.post(
        "/generate",
        data=form | {"model_kwargs": json.dumps(kwargs)},
        files={"files": ("a.png", encoded(photo()))},
    )
    [line] = map(json.loads, reply.text.splitlines())
    assert (line["modality"], line["metadata"]["size"], line["metadata"]["fps"]) == ("video", "80x64", 24)
    theirs = expected("a fox", seed=8, size="80x64", num_frames=5, use_system_prompt=False, image=photo())
    assert_same_pixels(frames_of(base64.b64decode(line["data"])), theirs)


def test_m_stars_form_route_answers_once_with_an_image(server):
    form = {"text": "a fox", "output_modalities": "image", "streaming": "false"}
    [image] = server.http.post("/generate", data=form).json()["outputs"]["image"]
    theirs = expected("a fox", seed=image["metadata"]["seed"])
    assert_same_pixels(frames_of(base64.b64decode(image["data"])), theirs)


def test_the_python_client_gets_images_and_videos(server, tmp_path):
    (first := tmp_path / "first.png").write_bytes(encoded(photo()))
    clip = {"seed": 4, "output_format": "npy", "num_frames": 5}
    with MStarClient(server.url, api_key=KEY) as ours:
        assert ours.health()
        png = ours.generate_image("a fox", seed=3)
        assert_same_pixels(frames_of(png), expected("a fox", seed=3))
        assert ours.generate(text="a fox", seed=3).images == [png]
        video = ours.generate_video("a fox", image=first, **clip)
        assert_same_pixels(frames_of(video), expected("a fox", seed=4, num_frames=5, image=photo()))
        [chunk] = ours.stream(text="a fox", images=first, output_modalities=("video",), **clip)
        assert chunk.data == video
        with pytest.raises(MStarError) as caught:
            ours.generate_image("a fox", guidance=3)
    assert (caught.value.status, caught.value.code, caught.value.param) == (
        400,
        "unknown_parameter",
        "guidance",
    )


def test_the_command_saves_an_image_and_a_video(server, client, tmp_path):
    jobs = len(client.videos.list().data)
    (tmp_path / "first.jpg").write_bytes(encoded(photo(), "JPEG"))
    done = generate(server, "a fox", "-o", tmp_path / "out.png", "--seed", 3, "--param", "guidance_scale=2")
    assert done.returncode == 0 and "seed 3" in done.stdout, done.stderr
    assert_same_pixels(
        frames_of((tmp_path / "out.png").read_bytes()), expected("a fox", seed=3, guidance_scale=2)
    )
    done = generate(
        server, "a fox", "-o", tmp_path / "out.mp4", "--image", tmp_path / "first.jpg", "--frames", 13
    )
    assert done.returncode == 0, done.stderr
    assert played((tmp_path / "out.mp4").read_bytes()).shape == (13, 96, 128, 3)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["first.jpg", "out.mp4", "out.png"]
    assert len(client.videos.list().data) == jobs


def test_the_command_fails_in_a_sentence_and_keeps_the_old_file(server, tmp_path):
    output = tmp_path / "out.mp4"
    output.write_text("old")
    with held_port() as nobody:
        failures = [
            (generate(server, "a fox", "-o", output, "--frames", 8), 2, "5 or 9"),
            (generate(server, "a forbidden fox", "-o", output), 1, "guardrail"),
            (generate(server, "a fox", "-o", tmp_path / "out.txt"), 2, ".mp4"),
            (generate(server, "a fox", "-o", tmp_path / "no/out.png"), 1, "cannot write"),
            (run_mstar("generate", "a fox", "-o", output, "--url", server.url), 1, "--api-key"),
            (run_mstar("generate", "a fox", "-o", output, "--port", nobody), 1, "mstar serve"),
        ]
    for done, exit_code, words in failures:
        assert done.returncode == exit_code and words in done.stderr and "Traceback" not in done.stderr, done
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_progress_is_real_and_ctrl_c_cancels_the_job(server, client, tmp_path):
    fields = [f"--param={key}={value}" for key, value in LONG.items()]
    command = [*MSTAR, "generate", "a long wait", "-o", tmp_path / "out.mp4", "--url", server.url, *fields]
    with subprocess.Popen(
        command, env=environment({"MSTAR_API_KEY": KEY}), stderr=subprocess.PIPE
    ) as process:
        try:
            assert any(
                line.startswith(b"generating") and line != b"generating 0%\n" for line in process.stderr
            )
            [job] = [job for job in client.videos.list() if job.prompt == "a long wait"]
            assert job.status == "in_progress" and 0 < job.progress < 90
            process.send_signal(signal.SIGINT)
            assert process.wait(60) != 0
        finally:
            process.kill()
    assert job.id not in [each.id for each in client.videos.list()]
    assert not list(tmp_path.iterdir())


def test_the_http_process_has_not_loaded_torch(server, client):
    client.images.generate(prompt="a fox", size="32x32")
    libraries = {Path(mapping.path).name for mapping in psutil.Process(server.process.pid).memory_maps()}
    assert any(name.startswith("tokenizers") for name in libraries)
    assert not any("libtorch" in name for name in libraries)
