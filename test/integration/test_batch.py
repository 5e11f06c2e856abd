"""`mstar batch`, `mstar.launch` and priorities, on real servers."""

import json
import random
import subprocess

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import mstar
from test.support import job_model
from test.support.job_model import create, wait_for_job
from test.support.server import MSTAR, Server, config_path, environment, is_gone, run_mstar, wait_until


def write_rows(file, rows):
    file.write_text("".join(json.dumps({"prompt": "x", **row}) + "\n" for row in rows))
    return file


def manifest_of(folder):
    file = folder / "manifest.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def start(*arguments):
    return subprocess.Popen(
        [*MSTAR, "batch", *map(str, arguments)], env=environment(), stderr=subprocess.DEVNULL
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with Server(job_model.deployment(folder / "store", max_concurrent_requests=1), folder) as running:
        yield running


def test_killed_at_any_moment_it_makes_each_row_once(server, tmp_path):
    rows, out, chance = [{"steps": 5}] * 24, tmp_path / "out", random.Random(0)  # with no seeds and no ids
    arguments = write_rows(tmp_path / "rows.jsonl", rows), "-o", out, "--url", server.url
    before = server.metric("mstar_step_seconds_count") or 0
    for _ in range(4):
        with start(*arguments) as run:
            goal = len(manifest_of(out)) + chance.randint(1, 3)
            wait_until(lambda goal=goal: len(manifest_of(out)) >= goal, "more rows")
            run.kill()
    assert run_mstar("batch", *arguments).returncode == 0
    made = manifest_of(out)
    assert sorted(each["id"] for each in made) == [f"{number:05}" for number in range(1, 25)]
    assert len({json.loads((out / each["file"]).read_text())["seed"] for each in made}) == 24
    assert server.metric("mstar_step_seconds_count") - before == 24 * 5
    assert server.http.get("/v1/videos").json()["data"] == [] and len(list(out.iterdir())) == 24 + 2


def test_a_failed_row_stops_no_other_and_an_edited_one_is_made_anew(server, tmp_path):
    def run(*rows):
        return run_mstar(
            "batch", write_rows(tmp_path / "rows.jsonl", rows), "-o", tmp_path, "--url", server.url
        )

    done = run({"id": "a"}, {"id": "b", "steps": "many"}, {"id": "c"})
    assert done.returncode == 1 and "rows.jsonl, line 2: the model's flow raised" in done.stderr
    first = (tmp_path / "a.mp4").read_text()
    done = run({"id": "a"}, {"id": "b"}, {"id": "c", "steps": 2})
    assert (done.returncode, done.stdout) == (0, f"3 of 3 rows are in {tmp_path}, 2 of them new\n")
    assert (tmp_path / "a.mp4").read_text() == first and '"steps": 2' in (tmp_path / "c.mp4").read_text()
    assert sorted(each["id"] for each in manifest_of(tmp_path)) == ["a", "b", "c"]
    done = run(
        {"id": "d"},
        {"seed": "x"},
        {"id": "../e"},
        {"seed": "y"},
        {"id": "f", "image": "a.mp4"},
        {"id": "a", "steps": 1},
    )
    assert done.returncode == 2 and not (tmp_path / "d.mp4").exists()
    for said in (
        "lines 2, 4: seed must be",
        "line 3: id:",
        "line 6: its result would replace",
        "4 of the 6 rows",
    ):
        assert said in done.stderr


def test_a_draft_overtakes_a_backlog_which_keeps_its_progress(server):
    backlog = [create(server, steps=steps, priority=10) for steps in (2000, 1)]
    server.wait_for(lambda: server.http.get(backlog[0]).json()["progress"], "the backlog to begin")
    draft = create(server)
    assert wait_for_job(server, draft)["status"] == "completed"
    assert server.http.post("/v1/videos/generations", json={"prompt": "x", "priority": 9}).status_code == 200
    states = [server.http.get(each).json() for each in backlog]
    assert [(each["status"], each["priority"]) for each in states] == [("in_progress", 10), ("queued", 10)]
    assert job_model.answer(server, backlog[0])["resumed_at"] >= 20  # it gave up the one place
    for route in *backlog, draft:
        server.http.delete(route)


def test_a_websocket_with_no_key_refuses_other_sites_and_says_that_the_model_is_no_policy(server):
    url = server.url.replace("http", "ws")
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, origin="https://other.example", proxy=None)
    with connect(url, proxy=None) as socket:
        socket.recv(10)
        socket.send(b"\x80")
        assert "is no robot's policy" in socket.recv(10)


@pytest.mark.parametrize(("change", "resumed_at"), [([], 2), (["--set=model_kwargs.style=ink"], 0)])
def test_with_config_its_server_ends_with_it_and_the_next_goes_on(tmp_path, change, resumed_at):
    fields = {name: value for name, value in job_model.deployment(tmp_path).items() if name != "results"}
    rows = write_rows(tmp_path / "rows.jsonl", [{}, {"stop_at": 2, "until": str(tmp_path / "go")}])
    arguments = rows, "-o", (out := tmp_path / "out"), "--config", config_path(fields, tmp_path)
    with start(*arguments) as run:
        wait_until(lambda: manifest_of(out) and list(out.rglob("*.snapshot")), "the second row to begin")
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    wait_until(lambda: all(map(is_gone, descendants)), "the server to end")
    (tmp_path / "go").touch()
    assert run_mstar("batch", *arguments, *change).returncode == 0
    made = [json.loads((out / each["file"]).read_text()) for each in manifest_of(out)]
    assert [each["resumed_at"] for each in made] == [0, resumed_at]


def test_a_launch_that_fails_says_why():
    with (
        pytest.raises(mstar.MStarError, match=r"(?s)exited with 2.*cosmos3_tiny"),
        mstar.launch("cosmos3_tini"),
    ):
        pass
