"""Files as people save them give the config of the clean file."""

import json
import operator
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from pydantic import ValidationError
from ruamel.yaml import YAML

from mstar.config import (
    ConfigError,
    DeploymentConfig,
    Limits,
    NodeGroup,
    Results,
    bundled_configs,
    config_schema,
    load_config,
)

CLEAN = """\
model: cosmos3
device: cuda
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    tp_size: 2
    sp_size: 2
  - node_names: [vae_encoder, vae_decoder]
    ranks: [0]
"""
DATA = YAML(typ="safe").load(CLEAN)
EXPECTED = DeploymentConfig(**DATA)


@pytest.fixture(autouse=True)
def no_timeout_from_outside(monkeypatch):
    monkeypatch.delenv("MSTAR_DIST_TIMEOUT_S", raising=False)


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, **fields):
        file = tmp_path / "deploy.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(file, overrides, **fields)

    return load


def test_the_clean_file(load):
    config = load(CLEAN)
    assert (config.model, config.device, config.world_size) == ("cosmos3", "cuda", 4)
    assert [(each.node_names, each.ranks, each.tp_size, each.sp_size) for each in config.node_groups] == [
        (["dit"], [0, 1, 2, 3], 2, 2),
        (["vae_encoder", "vae_decoder"], [0], 1, 1),
    ]
    assert config.notices() == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encodings_and_line_ends(load, encoding, line_end):
    assert load(f"# café\n{CLEAN}".replace("\n", line_end).encode(encoding)) == EXPECTED


@pytest.mark.parametrize("options", [{"indent": "\t"}, {"separators": (",", ":")}])
def test_json(load, options):
    data = {"$schema": "mstar.json", "_comment": "ours", **DATA, "model_kwargs": {"mark": "\U0001f600 a/b"}}
    config = load(json.dumps(data, **options).replace("/", "\\/"))
    assert config.node_groups == EXPECTED.node_groups
    assert config.model_kwargs == {"mark": "\U0001f600 a/b"}


SPELLINGS = [
    ("[0, 1, 2, 3]", "0-3"),
    ("[0, 1, 2, 3]", "0 \N{EN DASH} 3"),
    ("[0, 1, 2, 3]", '"0,1,2,3"'),
    ("[0, 1, 2, 3]", "0 1 2 3"),
    ("[0, 1, 2, 3]", "[0-1, '2', 3.0]"),
    ("ranks: [0]", "ranks: 0"),
    ("[dit]", "dit"),
    ("[vae_encoder, vae_decoder]", "vae_encoder, vae_decoder"),
    ("tp_size: 2", 'tp_size: "2"'),
    ("tp_size: 2", "tp_size: 02"),
    ("tp_size: 2", "tp_size: !!int 2\n    graph_walks: []"),
    ("ranks: [0]", "ranks: [0]\n    tp_size:\n    graph_walks:"),
    ("cuda", "CUDA"),
    ("cuda", "cuda\ncheckpoint: ''\nlimits:\nresults: {folder: }\nmodel_kwargs: ~\ndtype:\nkv_cache: {}"),
    ("cuda", "cuda\nrequest_defaults: {size: }\nshared_memory: 'Yes'\nmax_seq_len: 8_192"),
    ("cuda", "cuda\ndist_timeout_s: 6e2\ngroup_strategy: Auto"),
    ("model:", "%YAML 1.1\n---\nx-owner: us\nmodel:"),
    ("ranks: [0]\n", "ranks: [0]\n...\n"),
]


@pytest.mark.parametrize(("clean", "written"), SPELLINGS)
def test_a_spelling_is_read_and_passes_the_json_schema(load, clean, written):
    text = CLEAN.replace(clean, written)
    assert text != CLEAN
    assert load(text).model_dump() == EXPECTED.model_dump()
    data = YAML(typ="safe", pure=True).load(text)
    assert DeploymentConfig.model_validate(data).model_dump() == EXPECTED.model_dump()
    jsonschema.Draft202012Validator(config_schema()).validate(data)


@pytest.mark.parametrize(
    "change",
    [{"modle": "x"}, {"device": "gpu"}, {"max_restarts": True}, {"node_groups": []}, {"model": None}]
    + [{"node_groups": [{"node_names": "a", "ranks": ranks}]} for ranks in ([-1], [0, 0], "all", [])],
)
def test_the_json_schema_refuses(change):
    schema = config_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid(DATA | change)


def test_tabs_that_do_not_indent_and_an_empty_last_document(load):
    text = CLEAN.replace(": ", ":\t").replace("\n", "\t# why\n\t\n") + "checkpoint:\t\n---\n"
    assert load(text) == EXPECTED
    assert load(CLEAN + "model_kwargs: {a: 'x\ty'}").model_kwargs == {"a": "x\ty"}


def test_anchors_and_merge_keys(load):
    text = """
    square: &square {tp_size: 2, sp_size: 2, ranks: [9]}
    x-wide: &wide {tp_size: 4, node_names: dit}
    model: cosmos3
    device: cuda
    node_groups:
      - ranks: 0-3
        <<: [*square, *wide]
      - {node_names: [vae_encoder, vae_decoder], ranks: [0]}
    """
    assert load(text) == EXPECTED


def test_free_values_keep_their_meaning(load):
    text = "model_kwargs: {a: no, b: 'no', c: 16:9, d: 2026-01-02, n: 1e-3, on: '010', f: !!str 1, g: 0x10}"
    assert load(CLEAN + text).model_kwargs == {
        "a": False,
        "b": "no",
        "c": "16:9",
        "d": "2026-01-02",
        "n": 0.001,
        "on": "010",
        "f": "1",
        "g": 16,
    }


def test_the_order_of_ranks_is_kept():
    assert NodeGroup(node_names="dit", ranks="3, 0-2").ranks == [3, 0, 1, 2]
    with pytest.raises(ValidationError, match="not a rank"):
        NodeGroup(node_names="dit", ranks={0, 1})


def test_overrides_then_flags(load):
    config = load(
        CLEAN,
        "limits.max_n=2",
        "node_groups.0.tp_size=4",
        "node_groups[0].sp_size=",
        "node_groups.2={node_names: extra, ranks: [1, 2]}",
        "request_defaults.negative_prompt=bad: blur #1",
        "device=xpu",
        device="CPU",
        checkpoint=None,
    )
    assert (config.limits.max_n, config.limits.max_steps) == (2, 200)
    assert [(each.tp_size, each.sp_size) for each in config.node_groups] == [(4, 1), (1, 1), (1, 1)]
    assert config.node_groups[2].ranks == [1, 2]
    assert config.request_defaults == {"negative_prompt": "bad: blur #1"}
    assert (config.device, config.checkpoint) == ("cpu", None)


def test_an_override_does_not_reach_through_an_alias(load):
    config = load(CLEAN + "model_kwargs: &both {a: 1}\nrequest_defaults: *both", "model_kwargs.a=2")
    assert (config.model_kwargs, config.request_defaults) == ({"a": 2}, {"a": 1})


def test_one_entry_needs_no_list(load):
    config = load("model: m\nnode_groups: {node_names: a, ranks: 0-1}", "node_groups.0.tp_size=2")
    assert config.node_groups == [NodeGroup(node_names=["a"], ranks=[0, 1], tp_size=2)]


def test_the_environment_overrides_the_timeout(load, monkeypatch):
    monkeypatch.setenv("MSTAR_DIST_TIMEOUT_S", "20")
    assert load(CLEAN + "dist_timeout_s: 5").dist_timeout_s == 20
    assert DeploymentConfig(**DATA).step_deadline_s == 16


def test_bundled_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cosmos3_tiny_tp2").mkdir()
    assert load_config("cosmos3_tiny_tp2").world_size == load_config("cosmos3_tiny_tp2.yaml").world_size == 2
    (tmp_path / "cosmos3_tiny_tp2.yaml").write_text(CLEAN)
    assert load_config("cosmos3_tiny_tp2.yaml") == EXPECTED


def test_a_pipe():
    read, write = os.pipe()
    with os.fdopen(read), os.fdopen(write, "w") as pipe:
        pipe.write(CLEAN)
        pipe.close()
        assert load_config(f"/dev/fd/{read}") == EXPECTED


@pytest.mark.parametrize("name", bundled_configs())
def test_bundled_configs_reach_a_worker_unchanged(name):
    config = load_config(name)
    assert DeploymentConfig.model_validate_json(config.model_dump_json()) == config


MSTAR_FILE = """
model: "bagel"
kv_cache: {max_num_pages: 2048}
sharding_config: {groups: [{tp_size: 2}]}
autocast_dtype: fp16
node_groups:
  - {node_names: [LLM], ranks: [0, 1], tp_size: 2, graph_walks: [prefill]}
  - {node_names: [LLM], ranks: [0, 1], graph_walks: decode}
"""


def test_keys_of_mstar_are_accepted_and_named_once(load):
    config = load(MSTAR_FILE)
    assert [each.graph_walks for each in config.node_groups] == [["prefill"], ["decode"]]
    assert config.notices() == ["M*'s kv_cache and sharding_config have no effect here"]
    assert DeploymentConfig.model_validate_json(config.model_dump_json()) == config


def test_autocast_dtype_sets_the_precision_unless_dtype_does(load):
    assert load(MSTAR_FILE).dtype_on("cuda") == "float16"
    overridden = load(MSTAR_FILE, "dtype=float32")
    assert overridden.dtype == "float32" and "wins over M*'s autocast_dtype" in overridden.notices()[-1]
    with pytest.raises(ConfigError, match="autocast_dtype: 'fp8' is not one of"):
        load(MSTAR_FILE, "autocast_dtype=fp8")


@pytest.mark.parametrize(
    ("spelt", "size"),
    [("10GB", 10**10), ("1.5 GiB", 3 * 2**29), ("512Mi", 2**29), ("64k", 64_000), ("9B", 9), ("1e3", 1000)],
)
def test_a_size_in_bytes_may_have_a_unit(load, spelt, size):
    keys = "results.max_bytes", "limits.max_body_bytes", "limits.max_total_body_bytes"
    config = load(CLEAN, *(f"{key}={spelt}" for key in keys))
    assert operator.attrgetter(*keys)(config) == (size,) * 3


@pytest.mark.parametrize("spelt", ["0GB", "-1", "1.5", "1e999GB", "10 GBit", "auto", "true"])
def test_what_is_no_size_is_refused(load, spelt):
    with pytest.raises(ConfigError, match=r"results\.max_bytes: .*(size|unit)"):
        load(CLEAN, f"results.max_bytes={spelt}")


def test_a_step_timeout_that_is_cut_is_noticed(load):
    assert load(CLEAN + "dist_timeout_s: 10").notices() == []
    assert "1000 is cut to 480" in load(CLEAN + "step_timeout_s: 1000").notices()[0]


def test_importing_the_config_stays_light():
    code = "import sys, mstar.config; print(*{'torch', 'numpy', 'fastapi', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_docs_give_every_field_its_default():
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    for section in DeploymentConfig, Limits, Results:
        for name, field in section.model_fields.items():
            default = f" `{field.default}` |" if type(field.default) is int else ""
            assert f"| `{name}` |{default}" in page
