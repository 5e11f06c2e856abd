"""Finding, nameing, building and downloading checkpoints."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest

from mstar.checkpoint.cache import build_once, cache_folder
from mstar.checkpoint.locate import Checkpoint, locate
from mstar.config import ConfigError
from test.support.hub import COMMIT, OLD_COMMIT, REPO, serving
from test.support.ranks import run_ranks


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    (folder / "part").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "part/weights.safetensors").write_bytes(bytes(range(256)) * 2000)
    (folder / "other.safetensors").write_bytes(b"never wanted")
    return folder


def test_a_folder_is_taken_as_it_is(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert locate("model/part", []) == Checkpoint(str(folder / "part"))  # though it reads like a hub id


@pytest.mark.parametrize("source", ["/no/such/folder", "./missing", "model/config.json", "nano"])
def test_what_is_neither_a_folder_nor_a_hub_id_is_refused(folder, monkeypatch, source):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(ConfigError, match=r"^checkpoint: .* neither a folder nor a hub id"):
        locate(source, [])


def test_a_folder_may_have_an_at_sign_in_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/name@v1").mkdir(parents=True)
    assert locate("owner/name@v1", []) == Checkpoint(str(tmp_path / "owner/name@v1"))


@pytest.mark.parametrize("revision", ["", "two words", "a/../../b", "/etc", "main~1"])
def test_what_cannot_be_a_revision_is_refused(revision):
    with pytest.raises(ConfigError, match="is not a branch, a tag or a commit"):
        locate(f"owner/name@{revision}", [], offline=True)


def test_the_digest_follows_the_content_and_not_the_place(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    original = Checkpoint(str(folder)).digest(["*.json"])
    assert Checkpoint(str(copy)).digest(["*.json"]) == original
    with (copy / "part/weights.safetensors").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    assert Checkpoint(str(copy)).digest(["*.json"]) != original


def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("MSTAR_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "mstar"
    monkeypatch.setenv("MSTAR_CACHE_DIR", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"


def race_to_build(rank, folder, world_size):
    from test.support.server import wait_until

    def build(partial):
        # Every rank has found the folder missing before the builder goes on.
        wait_until(lambda: len(list(folder.parent.glob("racing-*"))) == world_size, "the other ranks")
        assert not folder.exists()
        partial.mkdir()
        (partial / f"by-{rank}").touch()
        (folder.parent / f"built-{rank}").touch()

    assert not folder.exists()
    (folder.parent / f"racing-{rank}").touch()
    build_once(folder, build)
    return [file.name for file in folder.iterdir()]


def test_of_several_processes_one_builds(tmp_path):
    seen = run_ranks(3, race_to_build, tmp_path / "built", 3)
    assert len(seen[0]) == 1 and seen == [seen[0]] * 3
    assert len(list(tmp_path.glob("built-*"))) == 1


def test_a_build_that_broke_off_leaves_nothing_to_be_mistaken_for_a_checkpoint(tmp_path):
    def break_off(partial):
        (partial / "half").mkdir(parents=True)
        raise OSError("no space")

    with pytest.raises(ConfigError, match="MSTAR_CACHE_DIR"):
        build_once(tmp_path / "built", break_off)
    assert not (tmp_path / "built").exists()
    build_once(tmp_path / "built", lambda partial: partial.mkdir())
    assert not list((tmp_path / "built").iterdir())


FETCH = f"""
import json, pathlib
from mstar.config import ConfigError
from mstar.checkpoint.locate import download, locate

def refusal(*args, **options):
    try:
        locate(*args, **options)
    except ConfigError as error:
        return str(error)

facts = dict(uncached=refusal({REPO!r}, ["*.json"], offline=True), unknown=refusal("no/such", ["*.json"]))
checkpoint = locate({REPO!r}, ["*.json"])
facts["first"] = [file.name for file in pathlib.Path(checkpoint.folder).rglob("*")]
facts["reports"] = []
for _ in range(2):
    download(checkpoint, ["part/*.safetensors"], lambda *report: facts["reports"].append(report))
assert locate({REPO!r}, ["*.json"], offline=True) == checkpoint
print(json.dumps(facts | dict(name=checkpoint.name)))
"""


def test_a_hub_checkpoint_comes_small_files_first_and_once(folder, tmp_path):
    with serving(
        folder
    ) as hub:  # in a process of its own, since the hub's client reads its settings at import
        environment = os.environ | hub.environment(tmp_path / "cache")
        done = subprocess.run(
            [sys.executable, "-c", FETCH], env=environment, capture_output=True, timeout=120
        )
    assert done.returncode == 0, done.stderr.decode()
    facts = json.loads(done.stdout)
    assert facts["uncached"].startswith("checkpoint: ") and "'no/such'" in facts["unknown"]
    assert facts["first"] == ["config.json"]
    assert (hub.downloads["part/weights.safetensors"], hub.downloads["other.safetensors"]) == (1, 0)
    assert facts["reports"] == sorted(facts["reports"]) and facts["reports"][-1] == [512_000, 512_000]
    assert facts["name"] == f"{REPO}@{COMMIT}"


def test_a_folder_has_another_digest_only_if_a_file_that_is_read_has_changed(tmp_path):
    def digest_with(name, content):
        (tmp_path / name).write_text(content)
        return Checkpoint(str(tmp_path)).digest(["config.json"])

    assert digest_with("model.bin", "a") != digest_with("model.bin", "b")
    first = digest_with("model.safetensors", "a")
    assert first == digest_with("eval_results.json", "{}") == digest_with("optimizer.pt", "a")
    assert first != digest_with("config.json", "{}")


def test_a_hub_commit_has_another_digest_only_if_a_file_that_is_read_has_changed(folder, tmp_path):
    def digest(**files):
        script = f"from mstar.checkpoint.locate import locate; print(locate({REPO!r}, []).digest(['*.json']))"
        with serving(folder) as hub:
            hub.files |= files
            environment = os.environ | hub.environment(tmp_path / f"cache{next(caches)}")
            return subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120)

    caches = itertools.count()
    assert digest() == digest(**{"README.md": b"new"}) != digest(**{"part/weights.safetensors": b"new"})


PIN = """
import json, sys
from mstar.config import ConfigError
from mstar.checkpoint.locate import download, locate

def name(source):
    try:
        checkpoint = locate(source, ["*.json"])
    except ConfigError as error:
        return str(error)
    download(checkpoint, ["part/*.safetensors"], lambda *_: None)
    assert locate(source, ["*.json"], offline=True) == checkpoint
    return checkpoint.name

print(json.dumps(list(map(name, sys.argv[1:]))))
"""


def test_a_revision_pins_the_small_files_the_weights_and_the_name(folder, tmp_path):
    known, unknown = ["v1.0", "refs/pr/1", OLD_COMMIT], ["v9", "f" * 40]
    with serving(folder) as hub:
        done = subprocess.run(
            [sys.executable, "-c", PIN, *(f"{REPO}@{revision}" for revision in known + unknown)],
            env=os.environ | hub.environment(tmp_path / "cache"),
            capture_output=True,
            timeout=120,
        )
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == [f"{REPO}@{OLD_COMMIT}"] * len(known) + [
        f"checkpoint: {REPO} has no branch, tag or commit {revision!r}" for revision in unknown
    ]
    (weights,) = (tmp_path / "cache").rglob("weights.safetensors")
    assert OLD_COMMIT in weights.parts
