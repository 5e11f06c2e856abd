"""Any deployment file is taken or refused, at a cost in proportion to its size."""

import itertools
import json
import string
import time
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mstar.config import ConfigError, DeploymentConfig, load_config
from mstar.config.rules import Entry, mesh_faults
from mstar.config.schema import Limits, NodeGroup, Results
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.llama.params import Params as LlamaParams
from mstar.models.registry import load_model, model_class, placement_faults

SEEDED = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
NODES = {"llama": ["LLM"], "cosmos3": ["dit", "vae_decoder"]}
GOOD = "model: llama\nnode_groups: [{node_names: [LLM], ranks: [0]}]\n"
# Several times what any case needs.
MOST_CPU_S = 10
MOST_BYTES = 20e6


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "d.yaml"


def load(file, text, overrides=()):
    """As `mstar serve` does before it starts anything. Any error but `ConfigError` fails the test."""
    file.write_bytes(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))
    started = time.process_time()
    try:
        config = load_config(file, overrides, check=lambda c: placement_faults(c, model_class(c.model)))
        assert DeploymentConfig.model_validate_json(config.model_dump_json()) == config
        return config.notices() + load_model(config).notices()
    except ConfigError as error:
        assert 0 < len(str(error)) < 60_000
        return str(error)
    finally:
        assert time.process_time() - started < MOST_CPU_S


WORDS = ["", " ", "auto", "0-3", "0-999999999", "3-0", "1e999", "80GB", "64x64", "0x0", "9" * 5000, "~x/y"]
NUMBERS = [0, 1, -1, 2, 4096, 2**63, 10**40, 0.5, -0.0, 1e308, 1e-320]
SCALARS = st.none() | st.booleans() | st.sampled_from(WORDS) | st.sampled_from(NUMBERS) | st.text(max_size=4)
VALUES = SCALARS | st.lists(SCALARS | st.lists(SCALARS, max_size=2), max_size=3)
VALUES |= st.dictionaries(st.sampled_from(["size", "seed", "fps", "role", ""]), VALUES, max_size=2)
OPTIONS = ["kv_cache_tokens", "prefill_tokens", "enable_guardrail", "guardrail_checker", "enable_sound"]
KEYS = st.one_of(
    st.sampled_from([f"{section}{key}" for key in keys])
    for section, keys in [
        ("", DeploymentConfig.model_fields),
        ("node_groups.0.", NodeGroup.model_fields),
        ("limits.", Limits.model_fields),
        ("results.", Results.model_fields),
        ("model_kwargs.", OPTIONS),
        ("request_defaults.", [*LlamaParams.model_fields, "seed"]),
        ("request_defaults.", [*Cosmos3Request.model_fields, "image", "video"]),
    ]
)


@settings(SEEDED, max_examples=300)
@given(st.sampled_from(list(NODES)), st.dictionaries(KEYS, VALUES, min_size=1, max_size=2))
def test_any_value_in_any_field(file, model, changes):
    text = json.dumps({"model": model, "node_groups": [{"node_names": NODES[model], "ranks": [0]}]})
    load(file, text, [f"{key}={json.dumps(value)}" for key, value in changes.items()])


SYNTAX = [*"[]{},:-?#&*!|>%'\"\\\t\n @", ": ", "- ", "&a ", "*a ", "<<: ", "---\n", "a: 1\n", "://:", "0-1,"]
PIECES = st.lists(st.sampled_from(SYNTAX), min_size=1, max_size=3).map("".join)
PLACES = ["", GOOD, f"{GOOD}kv_cache: ", f"{GOOD}device: '", "model: llama\nnode_groups:\n- ranks: "]


@settings(SEEDED, max_examples=100)
@given(st.sampled_from(PLACES), PIECES, st.sampled_from([1, 40, 1500]), PIECES)
def test_any_syntax_repeated(file, place, piece, times, ending):
    load(file, place + piece * times + ending)


@settings(SEEDED, max_examples=50)
@given(st.sampled_from(["utf-8", "utf-16", "utf-32-be"]), st.integers(0, 70), st.binary(max_size=8))
def test_any_bytes(file, encoding, at, noise):
    data = GOOD.encode(encoding)
    load(file, data[:at] + noise + data[at:])


NAMES = ",".join(map("".join, itertools.islice(itertools.product(string.ascii_lowercase, repeat=2), 64)))
MISSPELT = ", ".join(f"node_name{at}: 1" for at in range(20))
LONG = "x" * 100_000
COSTLY = {
    "clashes": f"model: llama\nx-e: &e {{node_names: '{NAMES}', ranks: 0-15}}\nnode_groups: [{'*e,' * 300}]",
    "misspelt keys": f"model: llama\nx-e: &e {{{MISSPELT}}}\nnode_groups: [{'*e,' * 200}]",
    "a huge range": GOOD.replace("[0]", "0-999999999"),
    "a huge block": GOOD.replace("[0]", "0, tp_size: 1e18, sp_size: 1e18"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_small_file_takes_little_memory(file, name):
    tracemalloc.start()
    try:
        assert load(file, COSTLY[name]).startswith(f"{file}:")
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()


def test_many_entries_of_many_nodes_are_not_compared_in_pairs():
    entries = [
        Entry.of({"node_names": NAMES, "ranks": "0-63", "graph_walks": f"w{at}"}) for at in range(1024)
    ]
    started = time.process_time()
    assert not list(mesh_faults(entries))
    assert time.process_time() - started < MOST_CPU_S / 5


@pytest.mark.parametrize(
    "text",
    [f"a: *{LONG}", f"a: !{LONG} 1", GOOD.replace("LLM", LONG), f"{GOOD}device: '{'://:' * 100_000}'"],
    ids=["alias", "tag", "node", "almost a URL"],
)
def test_a_refusal_quotes_a_bounded_part(file, text):
    assert len(load(file, text)) < 2000


ENTRIES = st.builds(
    lambda names, ranks, walks: Entry.of({"node_names": names, "ranks": ranks, "graph_walks": walks}),
    st.lists(st.sampled_from("ab"), min_size=1, unique=True),
    st.lists(st.integers(0, 3), min_size=1, max_size=2),
    st.lists(st.sampled_from("xyz"), max_size=2, unique=True),
)


@settings(SEEDED, max_examples=100)
@given(st.lists(ENTRIES, max_size=5))
def test_two_meshes_are_found_as_a_comparison_of_all_pairs_finds_them(entries):
    def clash(one, other):
        walks = set(one.graph_walks or "xyz") & set(other.graph_walks or "xyz")
        return walks and set(one.ranks) & set(other.ranks)

    expected = [
        (at, node, others[0])
        for at, entry in enumerate(entries)
        for node in entry.node_names
        if (others := [i for i in range(at) if node in entries[i].node_names and clash(entry, entries[i])])
    ]
    faults = [fault for fault in mesh_faults(entries) if "two meshes" in fault.message]
    assert [(fault.path[0], fault.message[0], fault.involves[-1][0]) for fault in faults] == expected
