"""From a path or a bundled name to text."""

import json
import os
from pathlib import Path

from mstar.config.errors import ConfigError, closest

MAX_BYTES = 2**20


def bundled_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_file(path: str | Path) -> str:
    """The text of a file, or else of the bundled config of that name, with plain line ends.

    Bytes that are no text become U+FFFD, which does no harm in a comment and is refused in a value.
    """
    try:
        with find_file(str(path)).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
    # YAML and JSON tell UTF-8, UTF-16 and UTF-32 apart in the same way, with or without a BOM.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def expand_home(path: str | Path, setting: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ConfigError(
            f"{setting}: {Path(path).parts[0]} names no home folder; give the whole path"
        ) from None


def find_file(name: str) -> Path:
    file = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if file.exists() and not file.is_dir():  # a pipe will do
        return file
    bundled = bundled_configs()
    if found := bundled.get(name.removesuffix(".yaml")):
        return found
    if file.is_dir():
        raise ConfigError(
            f"{name}: this is a folder; give a YAML or JSON file, or a name from `mstar configs`"
        )
    near = closest(file.stem, bundled)
    mend = (
        f"did you mean the bundled {near}?"
        if near
        else "`mstar configs` lists the bundled ones, and a hub id is OWNER/NAME"
    )
    raise ConfigError(f"{name}: there is no such file or bundled config; {mend}")
