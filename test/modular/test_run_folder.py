"""A host's private folder, and users who have no temporary folder or no home."""

import asyncio
import contextlib
import errno
import os
import pwd
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from mstar.checkpoint.cache import cache_folder
from mstar.checkpoint.kept.file_record import FileRecord
from mstar.cluster import run_folder
from mstar.cluster.errors import Fatal
from mstar.cluster.private_folder import PrivateFolder
from mstar.cluster.run_folder import RunFolder
from mstar.config import ConfigError, Results
from mstar.jobs.location import locate_store


@pytest.fixture
def folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        monkeypatch.setattr(run_folder, "CHECK_S", 0.01)
        monkeypatch.setattr(run_folder, "SETTLE_S", 0)
        folder = RunFolder()
        yield folder
        folder.remove()


def keep_whole(folder, until):
    async def run():
        async with asyncio.timeout(30):
            keeper = asyncio.create_task(folder.keep_whole())
            while not keeper.done() and not until():
                await asyncio.wait([keeper], timeout=0.01)
            keeper.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await keeper

    asyncio.run(run())


def test_a_folder_that_is_made_again_is_locked_and_keeps_the_record_of_loaded_files(folder):
    record = FileRecord(folder.file_record.fileno())
    record.add("model.safetensors")
    folder.prepare_for([3])
    shutil.rmtree(folder.paths.folder)
    keep_whole(folder, until=folder.paths.files_of(3).is_dir)
    PrivateFolder.in_temporary_folder().remove()  # which sweeps those that nobody holds
    assert folder.paths.outputs.is_dir() and (folder.paths.folder / ".owned").exists()
    assert record.read() == {"model.safetensors": None}


@pytest.mark.parametrize("take", [Path.touch, lambda path: path.symlink_to(path.parent / "other")])
def test_the_server_fails_if_something_else_has_taken_the_folders_name(folder, take):
    (other := folder.paths.folder.with_name("other")).mkdir()
    shutil.rmtree(folder.paths.folder)
    take(folder.paths.folder)
    with pytest.raises(Fatal, match=r"cannot be used.*TMPDIR"):
        keep_whole(folder, until=lambda: False)
    assert not list(other.iterdir())


def test_the_server_fails_if_the_folder_has_become_read_only(folder):
    with (
        mock.patch.object(os, "access", return_value=False),
        mock.patch.object(tempfile, "TemporaryFile", side_effect=OSError(errno.EROFS, "Read-only")),
        pytest.raises(Fatal, match=r"Read-only.*TMPDIR"),
    ):
        keep_whole(folder, until=lambda: False)


def test_with_no_temporary_folder_the_error_names_tmpdir(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [str(tmp_path / "absent")])
    with pytest.raises(ConfigError, match="set TMPDIR to a writable folder"):
        RunFolder()


def test_with_no_home_each_error_names_its_setting(monkeypatch, tmp_path):
    for name in ("HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "MSTAR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(ConfigError, match=r"no home folder.*MSTAR_CACHE_DIR"):
        cache_folder()
    with pytest.raises(ConfigError, match=r"results\.folder: ~ names no home folder"):
        locate_store(Results(folder="~/jobs"), 8000)
    with pytest.raises(ConfigError, match=r"results\.folder"):
        locate_store(Results(), 8000)
    monkeypatch.setenv("MSTAR_CACHE_DIR", str(tmp_path))
    assert cache_folder() == tmp_path
