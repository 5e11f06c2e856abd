"""`python docs/reference.py` writes docs/reference.md from the CLI and the schemas."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel

from mstar.cli import app
from mstar.config.schema import Adapter, DeploymentConfig, Limits, NodeGroup, Results
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.diffusion.request import DiffusionRequest
from mstar.models.llama.params import DESCRIPTIONS
from mstar.models.wan.request import WanRequest

FILE = Path(__file__).with_suffix(".md")
SECTIONS = {
    "Top-level keys": DeploymentConfig,
    "node_groups": NodeGroup,
    "adapters": Adapter,
    "limits": Limits,
    "results": Results,
}


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [head := list(head), ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def default_of(value: object) -> str:
    is_plain = isinstance(value, str | int | float) and value != ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`" if is_plain else ""


def commands() -> Iterator[str]:
    """A flag that several commands share is described at the first of them."""
    described = set()
    for name, command in typer.main.get_command(app).commands.items():
        rows, shared = [], []
        for each in (each for each in command.params if not each.hidden):
            is_option = each.param_type_name == "option"
            flag = ", ".join(
                f"`{spelling}`" for spelling in (each.opts if is_option else [each.name.upper()])
            )
            text = (each.help or "") + (f" One of {each.metavar}." if "|" in (each.metavar or "") else "")
            text += f" Also `{each.envvar}`." if each.envvar else ""
            if (flag, text) in described:
                shared.append(flag)
            else:
                rows.append([flag, default_of(None if each.default is False else each.default), text.strip()])
            described.add((flag, text))
        yield from (f"### mstar {name}", command.help)
        yield from [table(["argument", "default", "meaning"], rows)] * bool(rows)
        yield from [f"It also takes {', '.join(shared)}."] * bool(shared)


def keys(section: type[BaseModel]) -> str:
    rows = (
        [f"`{name}`", "required" if each.is_required() else default_of(each.default), each.description or ""]
        for name, each in section.model_fields.items()
    )
    return table(["key", "default", "meaning"], rows)


def fields(descriptions: Mapping[str, Any], but: Mapping[str, Any] = {}) -> str:
    return table(
        ["field", "meaning"], ([f"`{name}`", text] for name, text in descriptions.items() if name not in but)
    )


def page() -> str:
    common = DiffusionRequest.descriptions
    parts = [
        "# Reference",
        "<!-- docs/reference.py writes this page. -->",
        "Here are the [commands](#commands), the keys of a [deployment file](#deployment-file) and the "
        "[fields of a request](#request-fields).",
        "## Commands",
        "A command exits with 2 for a bad file or bad arguments, and with 1 for a failure at run time.",
        *commands(),
        "## Deployment file",
        "[Write a deployment file](configuration.md) has the syntax, and `mstar schema` prints these keys.",
        *(part for title, section in SECTIONS.items() for part in (f"### {title}", keys(section))),
        "## Request fields",
        "Any request takes a `seed`, where -1 picks one, and a `priority`, where the lower goes first. "
        "The defaults depend on the [model](models.md) and the deployment, "
        "and `GET /v1/schema` gives those in force.",
        "### Images and videos",
        fields(common),
        "### Cosmos3's own",
        fields(Cosmos3Request.descriptions, common),
        "### Wan's own",
        fields(WanRequest.descriptions, common),
        "### Text",
        fields(DESCRIPTIONS),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    FILE.write_text(page())
