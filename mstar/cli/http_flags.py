"""The flags of `serve` that say who may call the HTTP server, and fit it to gateways and browsers."""

import json
import os
import re
from typing import Annotated

import typer

from mstar.config import ConfigError

ApiKey = Annotated[str | None, typer.Option(help="Require this bearer key. Also MSTAR_API_KEY.")]
NoAuth = Annotated[bool, typer.Option("--no-auth", help="Allow a --host beyond loopback with no API key.")]
AllowedHosts = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME,...", help="With no API key: this server's names besides localhost, or *."),
]
RootPath = Annotated[str, typer.Option(metavar="/PREFIX", help="The path under which a proxy serves this.")]
AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option(metavar="ORIGIN,...", help="The sites whose pages may call this server, or *."),
]
ServedModelName = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="What clients call the model; another name gets a 404. Repeatable."),
]
KeepAlive = Annotated[int, typer.Option(min=1, help="Seconds for which an idle connection stays open.")]


def read_api_key(given: str | None) -> str | None:
    key = os.environ.get("MSTAR_API_KEY") if given is None else given
    if key is not None and not (key := key.strip()):
        raise ConfigError("the API key (--api-key or MSTAR_API_KEY) is empty: give one, or leave it unset")
    return key


def read_root_path(given: str) -> str:
    if not re.fullmatch(r"[\w.~/@:+=,-]*", given, re.ASCII) or "//" in given:
        raise ConfigError(f"--root-path: {given!r} is not a plain path, such as /mstar")
    return f"/{given.strip('/')}".rstrip("/")


def read_model_names(given: list[str] | None) -> tuple[str, ...]:
    for name in given or ():
        if not name or name != name.strip() or not name.isprintable():
            raise ConfigError(f"--served-model-name: {name!r} is not a name that a client could send")
    return tuple(dict.fromkeys(given or ()))


def read_origins(given: list[str] | None) -> tuple[str, ...]:
    origins = [each.removesuffix("/") for each in _listed(given)]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin):
            raise ConfigError(
                f"--allowed-origins: {origin!r} is not * or an origin, such as https://example.com"
            )
    return tuple(origins)


def read_hosts(given: list[str] | None) -> tuple[str, ...]:
    names = [each.removesuffix(".") for each in _listed(given)]
    for name in names:
        if not re.fullmatch(r"\*|[\w-]+(\.[\w-]+)*", name, re.ASCII):
            raise ConfigError(
                f"--allowed-hosts: {name!r} is not * or a name with no scheme or port, such as example.com"
            )
    return tuple(names)


def _listed(given: list[str] | None) -> list[str]:
    """Each is a list with commas, or one in JSON as vLLM takes it."""
    items = []
    for text in given or ():
        try:
            listed = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
        except ValueError:
            listed = [text]
        items += [str(each).strip().lower() for each in listed]
    return items
