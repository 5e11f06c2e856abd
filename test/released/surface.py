"""What a release offers, as data. `python -m test.released.surface > test/released/NAME.json` records it."""

import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import tempfile
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

from test.support.server import ROOT, Server

HERE = Path(__file__).parent
PACKAGES = ["mstar.config", "mstar.mesh", "mstar.distributed", "mstar.models"]


def parameters(function):
    """Each as its name, its kind and the repr of its default. The default is None where there is none."""

    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return "<function>" if inspect.isfunction(parameter.default) else repr(parameter.default)

    return [
        [each.name, each.kind.name, default(each)] for each in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if inspect.isfunction(value):
        return {"parameters": parameters(value)}
    if not inspect.isclass(value):
        return {}
    ours = [base for base in value.__mro__ if base.__module__.startswith("mstar.")]
    names = {name for base in ours for name in vars(base) if not name.startswith(("_", "model_config"))}
    has_constructor = any({"__init__", "__new__"} & vars(base).keys() for base in ours)
    fields = getattr(value, "model_fields", None) or [
        field.name for field in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
    ]
    return {
        **({"parameters": parameters(value)} if has_constructor else {}),
        "members": {
            name: {"parameters": parameters(member)} if inspect.isroutine(member) and callable(member) else {}
            for name in sorted(names)
            for member in [getattr(value, name)]
        },
        "fields": list(fields),
    }


def python_names():
    names = {}
    for package in map(importlib.import_module, PACKAGES):
        names |= {f"{package.__name__}:{name}": getattr(package, name) for name in package.__all__}
    for found in pkgutil.iter_modules(importlib.import_module("mstar.layers").__path__, "mstar.layers."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if getattr(value, "__module__", None) == found.name or (name.isupper() and len(name) > 1):
                names[f"{found.name}:{name}"] = value
    return {name: describe(value) for name, value in names.items() if ":_" not in name}


def flags():
    from mstar.cli import app

    return {
        name: {flag: repr(option.default) for option in command.params for flag in option.opts}
        for name, command in typer.main.get_command(app).commands.items()
    }


def bundled_configs():
    from mstar.config import bundled_configs, load_config

    return {
        name: load_config(path).model_dump(mode="json", exclude_unset=True)
        for name, path in bundled_configs().items()
    }


def example_server(folder):
    """Serves the copy of the example that is kept here, as it was released."""
    env = {"PYTHONPATH": f"{HERE}{os.pathsep}{ROOT}"}
    return Server(HERE / "examples/embedder/tp2_sp2.yaml", folder, env=env)


def served(server):
    """The routes, the metrics with their labels, and the keys of `/status`."""
    server.http.post("/v1/completions", json={"prompt": "so that every metric has a sample"})
    paths = server.http.get("/openapi.json").json()["paths"]
    status = server.status()
    return {
        "routes": sorted(f"{method.upper()} {path}" for path in paths for method in paths[path]),
        "metrics": sorted(
            {
                f"{family.type} {sample.name} {sorted(sample.labels)}"
                for family in text_string_to_metric_families(server.http.get("/metrics").text)
                for sample in family.samples
            }
        ),
        "status": sorted(
            [
                *status,
                *(f"{part}.{key}" for part in ("ranks", "groups", "instances") for key in status[part][0]),
            ]
        ),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, example_server(folder) as server:
        surface = {"python": python_names(), "flags": flags(), "configs": bundled_configs(), **served(server)}
    # An entry to a line, so that it can be read and searched.
    sections = []
    for section, entries in surface.items():
        is_dict = isinstance(entries, dict)
        lines = [json.dumps({key: entries[key]})[1:-1] if is_dict else json.dumps(key) for key in entries]
        sections.append(
            f'"{section}": ' + ("{{\n  {}\n}}" if is_dict else "[\n  {}\n]").format(",\n  ".join(lines))
        )
    print("{\n" + ",\n".join(sections) + "\n}")
