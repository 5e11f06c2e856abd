"""Programs that follow a release's docs keep working. The records hold what those docs show."""

import importlib
import inspect
import json

import pytest

from test.released import surface

RELEASED = json.loads((surface.HERE / "c55dbbc.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_calls(released, present):
    """How a call that fitted the `released` parameters could fail, or mean something else."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(present)}
    for place, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
        elif kind in POSITIONAL and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default is not None and now[name][2] != default:
            yield f"{name} has another default"
    for name, kind, default in present:
        if default is None and not kind.startswith("VAR_") and name not in [each[0] for each in released]:
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, c=2, *, d=3: None, []),
        (lambda a: None, ["b is gone"]),
        (lambda a, *, b=1: None, ["b has moved"]),
        (lambda a, b=2: None, ["b has another default"]),
        (lambda a, b=1, *, c: None, ["c is new and required"]),
    ],
)
def test_the_comparison_finds_each_kind_of_break(function, broken):
    released = surface.parameters(lambda a, b=1: None)
    assert list(broken_calls(released, surface.parameters(function))) == broken


@pytest.mark.parametrize("path", RELEASED["python"])
def test_names_and_signatures(path):
    module, name = path.split(":")
    value, released = getattr(importlib.import_module(module), name), RELEASED["python"][path]
    pairs = [(name, value, released)]
    pairs += [(member, getattr(value, member), was) for member, was in released.get("members", {}).items()]
    for label, present, was in pairs:
        if "parameters" in was:
            assert not list(broken_calls(was["parameters"], surface.parameters(present))), label
    if released.get("fields"):
        assert set(released["fields"]) <= inspect.signature(value).parameters.keys()


def test_flags_and_their_defaults():
    present = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert flags.items() <= present[command].items(), command


def test_bundled_configs_keep_their_meaning():
    present = surface.bundled_configs()
    for name, released in RELEASED["configs"].items():
        if name.startswith("cosmos3_tiny"):  # they have come to take longer prompts
            released = released | {"max_seq_len": 16384}
        assert present[name] == released


def test_routes_metrics_and_the_example_model(tmp_path):
    with surface.example_server(tmp_path) as server:
        for kind, present in surface.served(server).items():
            assert not set(RELEASED[kind]) - set(present), kind
        text = server.http.post("/v1/completions", json={"prompt": "one"}).json()["choices"][0]["text"]
    assert json.loads(text) == pytest.approx([-23.3213, -42.5201, -20.9775, -9.5216], abs=1e-3)
