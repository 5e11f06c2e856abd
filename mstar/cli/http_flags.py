"""The flags of `serve` that fit the HTTP server to gateways and browsers."""

import json
import re
from typing import Annotated

import typer

from mstar.config import ConfigError

RootPath = Annotated[str, typer.Option(metavar="/PREFIX", help="The path under which a proxy serves this.")]
AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option(metavar="ORIGIN,...", help="The sites whose pages may call this server, or *."),
]
KeepAlive = Annotated[int, typer.Option(min=1, help="Seconds for which an idle connection stays open.")]


def read_root_path(given: str) -> str:
    if not re.fullmatch(r"[\w.~/@:+=,-]*", given, re.ASCII) or "//" in given:
        raise ConfigError(f"--root-path: {given!r} is not a plain path, such as /mstar")
    return f"/{given.strip('/')}".rstrip("/")


def read_origins(given: list[str] | None) -> tuple[str, ...]:
    """Each is a list with commas, or one in JSON as vLLM takes it."""
    origins = []
    for text in given or ():
        try:
            listed = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
        except ValueError:
            listed = [text]
        origins += [str(each).strip().removesuffix("/").lower() for each in listed]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin):
            raise ConfigError(
                f"--allowed-origins: {origin!r} is not * or an origin, such as https://example.com"
            )
    return tuple(origins)
