"""A wheel is all that a user needs: nothing is read from the checkout."""

import base64
import io
import site
import subprocess
import sys
import venv
import zipfile

import pytest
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
