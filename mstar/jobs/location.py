"""Where the job store is."""

import os
import socket
from pathlib import Path

import platformdirs

from mstar.config import ConfigError, Results
from mstar.config.files import expand_home
from mstar.jobs.folder import ROOT
from mstar.jobs.permissions import make_folder, shut_out_others

FOLDER_VARIABLE = "MSTAR_RESULTS_FOLDER"
URL_VARIABLE = "MSTAR_DATABASE_URL"


def locate_store(results: Results, port: int) -> tuple[Path, str | None]:
    """The store's root, which this makes, and the URL of its database if that is elsewhere."""
    folder = results.folder or os.environ.get(FOLDER_VARIABLE, "").strip()
    url = results.database or os.environ.get(URL_VARIABLE, "").strip() or None
    if url and not folder:
        setting = "results.database" if results.database else URL_VARIABLE
        raise ConfigError(f"{setting}: a database needs results.folder too, for the jobs' files")
    parent = expand_home(folder, "results.folder") if folder else _default_folder(port)
    root = parent.absolute() / ROOT
    cure = "name a folder that this user can write, where video jobs are to be kept"
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        make_folder(root)
        shut_out_others(root)
    except OSError as error:
        raise ConfigError(f"results.folder: cannot write in {parent}: {error.strerror}; {cure}") from None
    if not os.access(root, os.W_OK | os.X_OK):
        raise ConfigError(f"results.folder: cannot write in {root}; {cure}")
    return root, url


def _default_folder(port: int) -> Path:
    """The same command finds it again, and no server on another port or host shares it by chance."""
    try:
        state = platformdirs.user_state_path("mstar")
    except RuntimeError:
        raise ConfigError("results.folder: this user has no home, so name a folder for video jobs") from None
    return expand_home(state, "results.folder") / f"{socket.gethostname()}-{port}"
