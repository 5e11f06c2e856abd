"""A wheel is all that a user needs: nothing is read from the checkout."""

import base64
import io
import re
import shlex
import site
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement
from PIL import Image

from test.support.server import ROOT, Server, environment

OUTSIDE = {"PYTHONPATH": ""}


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, env=environment(OUTSIDE), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    """The bin folder of a new environment that holds the wheel, and borrows torch and the rest from ours."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        wheel,
        cwd=folder,
    )
    # Python does not read the .pth files of a folder that is added so, and the editable install is one.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert run(python, "-c", "import mstar; print(mstar.__file__)", cwd=folder).startswith(str(packages))
    return folder / "bin"


def test_the_wheel_carries_the_configs_the_page_and_the_types(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    configs = {f"mstar/configs/{path.name}" for path in (ROOT / "configs").glob("*.yaml")}
    assert "mstar/configs/cosmos3_tiny_tp2_sp2.yaml" in configs
    assert configs | {"mstar/server/web/page.html", "mstar/py.typed"} <= names
    assert all(name.startswith(("mstar/", "mstar-")) for name in names)


def test_the_launcher_of_mstar_is_installed(scripts, tmp_path):
    assert "--config" in run(scripts / "mstar-serve", "--help", cwd=tmp_path)


def test_the_installed_server_becomes_healthy_and_answers(scripts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server("cosmos3_tiny_tp2_sp2", tmp_path, env=OUTSIDE, command=[scripts / "mstar"]) as server:
        assert server.health()["ranks_ready"] == 4
        assert "<html" in server.http.get("/").text
        reply = server.http.post("/v1/images/generations", json={"prompt": "a fox", "size": "64x48"})
        assert reply.status_code == 200, reply.text
        with Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"]))) as image:
            assert (image.format, image.size) == ("PNG", (64, 48))


EMBEDDER = """
import importlib.util, multiprocessing, os, sys
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from mstar.config import DeploymentConfig, NodeGroup
from mstar.distributed import GlobalParallelConfig

assert not importlib.util.find_spec("numpy")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

def main(rank):
    mesh = NodeGroup(node_names=["dit"], ranks=[1, 0], tp_size=2)
    config = DeploymentConfig(model="mine", node_groups=[mesh], dist_timeout_s=60)
    view = GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]
    view.init_dist(f"file://{os.getcwd()}/store", "cpu")
    sharded = distribute_tensor(torch.arange(3), view.device_mesh("dit")["tp"], [Shard(0)])
    assert sharded.full_tensor().tolist() == [0, 1, 2]
    view.barrier_all()
    view.destroy()

other = multiprocessing.get_context("fork").Process(target=main, args=[1], daemon=True)
other.start()
main(0)
other.join(60)
sys.exit(other.exitcode != 0)
"""


def with_dependencies(requirements, extras=()):
    """The installed distributions that pip would take for `requirements`, by name."""
    found = {}
    for each in map(Requirement, requirements):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            installed = distribution(each.name)
            found |= {installed.name: installed, **with_dependencies(installed.requires or [], each.extras)}
    return found


def test_the_light_install_of_the_docs_runs_a_mesh(wheel, tmp_path):
    docs = (ROOT / "docs/embedding.md").read_text()
    named = re.search(r"^pip install (.*)\npip install --no-deps ", docs, re.MULTILINE)[1]
    needed = with_dependencies(shlex.split(named))
    assert f"{len(needed.keys() - with_dependencies(['torch']))} packages beyond torch" in docs

    packages = tmp_path / "packages"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(packages)
    tops = {file.parts[0]: each for each in needed.values() for file in each.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        (packages / top).symlink_to(tops[top].locate_file(top))
    run(sys.executable, "-S", "-c", EMBEDDER, cwd=packages)  # -S: with no other package
